"""Other people's sample files, which have no licence and so are not part of the project."""

import os
from pathlib import Path

import pytest

NO_SAMPLES = "the sample files are absent. Name their directory in XFER_SAMPLES"


def samples(kind):
    """Their directory, under XFER_SAMPLES or beside the clone. Without it the test is skipped."""
    given = os.environ.get("XFER_SAMPLES")
    found = Path(given or Path(__file__).parents[2] / "shared" / "data") / kind
    if not found.is_dir():
        pytest.skip(NO_SAMPLES)
    return found
