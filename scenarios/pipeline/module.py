"""An example module: `module.py SOURCE TARGET` makes a record of TARGET from each of SOURCE.

It is an ordinary program, and is the same whether or not it runs in a pipeline session.
"""

import sys
import tempfile
from pathlib import Path

import xfer.catalog


def image_of(record: xfer.catalog.Record) -> bytes:
    if not (file := record.path("image")):
        sys.exit(f"{record} has no image.")
    return file.read_bytes()


def calibrated(image: bytes, target: str) -> bytes:
    return target.encode() + image[::-1]


def main(source: str, target: str) -> None:
    with xfer.catalog.open() as catalog, tempfile.TemporaryDirectory() as scratch:
        made = []
        for record in catalog.query(f"{source}[]"):
            file = Path(scratch, str(record["FSN"]), "image.dat")
            file.parent.mkdir()
            file.write_bytes(calibrated(image_of(record), target))
            made.append(xfer.catalog.New({"FSN": record["FSN"]}, {"image": file}))
        catalog.add_many(target, made)


if __name__ == "__main__":
    main(*sys.argv[1:])
