"""Records from FITS files. Only this package needs astropy."""
