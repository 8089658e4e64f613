"""Series that several tests use."""

IMG = """\
Seriesname: obs.img
Description: "Images, by the minute"
Unitsize: 90
PrimeKeys: T_REC, CAMERA
DBIndex: QUALITY
Keyword: T_REC, time, ts_eq, record, DRMS_MISSING_VALUE, 0, TAI, "When"
Keyword: T_REC_epoch, time, constant, record, 2020.01.01_TAI, 0, TAI, ""
Keyword: T_REC_step, double, constant, record, 60, %f, secs, ""
Keyword: CAMERA, int, variable, record, 1, %d, none, ""
Keyword: QUALITY, int, variable, record, 0, 0x%08x, none, ""
Keyword: EXPTIME, float, variable, record, nan, %.2f, s, ""
Keyword: OBJECT, string, variable, record, "", %s, none, ""
Data: image, vardim, short, 2, *, *, DN, fits, "", 0, 1, "The image"
"""
_ROWS = [("00:00", 1, 0), ("01:00", 1, 0), ("01:00", 2, 0), ("02:00", 1, 4), ("01:10", 1, 8)]
RECORDS = [
    {"T_REC": f"2020.01.01_00:{time}_TAI", "CAMERA": camera, "QUALITY": quality}
    for time, camera, quality in [*_ROWS, ("03:00", 1, 0)]
]


def jsd(name, primes, *keywords, more=""):
    """A keyword is `NAME type`, and perhaps its scope and default."""
    lines = [f"Seriesname: {name}", f"PrimeKeys: {primes}", more]
    for keyword in keywords:
        key, type, *rest = keyword.split()
        scope, default = rest + ["variable", "DRMS_MISSING_VALUE"][len(rest) :]
        format = {"time": "3", "string": "%s", "float": "%f", "double": "%f"}.get(type, "%d")
        lines.append(f'Keyword: {key}, {type}, {scope}, record, {default}, {format}, TAI, ""')
    return "\n".join(lines)


def recnums(catalog, records, n=None):
    return [record.recnum for record in catalog.query(records, [], n)]


def fits(path, cards=(), kind="PrimaryHDU", primary=(), checksum=True):
    import numpy
    from astropy.io import fits

    hdu = getattr(fits, kind)(numpy.arange(4000, dtype="i2").reshape(50, 80))
    hdu.header.update(cards)
    hdus = [hdu] if kind == "PrimaryHDU" else [fits.PrimaryHDU(header=fits.Header(primary)), hdu]
    path.parent.mkdir(parents=True, exist_ok=True)
    fits.HDUList(hdus).writeto(path, checksum=checksum, overwrite=True)
    return path
