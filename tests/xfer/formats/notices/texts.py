"""Notices for the two files of the `drop` fixture."""

from xfer.formats import notices

PATHS = [b"a.fits", b"sub/b (1).fits"]
A, B = "900150983cd24fb0d6963f7d28e17f72", "25f9e794323b453885f5181f1b624d0b"
PLAIN = "a.fits\nsub/b (1).fits\n"
GNU = f"{A}  a.fits\n{B} *sub/b (1).fits\n"
BSD = f"MD5 (a.fits) = {A}\nMD5 (sub/b (1).fits) = {B}\n"
PDR = f"""ORIGINATING_SYSTEM = SITE_A; /* a; comment */
TOTAL_FILE_COUNT = 2;
OBJECT = FILE_GROUP;
 DATA_TYPE = 006;
 OBJECT = FILE_SPEC;
  DIRECTORY_ID = /out;
  FILE_ID = a.fits;
  FILE_TYPE = SCIENCE;
  FILE_SIZE = 3;
  FILE_CKSUM_TYPE = CKSUM;
  FILE_CKSUM_VALUE = 1219131554;
 END_OBJECT = FILE_SPEC;
 OBJECT = XAR_ENTRY; FILE_ID = other; END_OBJECT;
END_OBJECT = FILE_GROUP;
OBJECT="FILE_GROUP";
 DATA_TYPE = 'RAW';
 OBJECT = FILE_SPEC;
  DIRECTORY_ID = "/out";
  FILE_ID = "sub/b (1).fits";
  FILE_TYPE = BROWSE;
  FILE_SIZE = 9;
  FILE_CKSUM_TYPE = MD5;
  FILE_CKSUM_VALUE = {B};
 END_OBJECT = FILE_SPEC;
END_OBJECT = FILE_GROUP;
"""
CNM = f"""{{"version": "1.6.0", "identifier": "id-1", "provider": "p", "trace": [1],
"collection": {{"name": "obs", "version": "006"}}, "submissionTime": "2020-07-28T04:48:22Z",
"product": {{"name": "night1", "files": [
{{"type": "data", "name": "a.fits", "uri": "s3://bucket/x", "size": 3, "checksum": "{A}"}},
{{"type": "browse", "name": "sub/b (1).fits", "uri": "s3://bucket/y", "size": 9}}]}}}}
"""
KINDS = [(PLAIN, "list"), (GNU, "checksums"), (BSD, "checksums"), (PDR, "pdr"), (CNM, "cnm")]
TEXTS = [text for text, _ in KINDS]


def faults(directory, notice):
    assert notice.refusal is None
    checks = notices.check(bytes(directory), notice)
    return {c.file.path: (c.fault.kind, c.fault.may_yet_come) for c in checks if c.fault}
