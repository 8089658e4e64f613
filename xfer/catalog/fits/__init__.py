"""Make records from FITS files. Only this package imports astropy."""
