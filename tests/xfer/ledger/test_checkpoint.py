import re
from zlib import crc32

from msgspec.inspect import type_info

from xfer.ledger import checkpoint
from xfer.ledger.fold import Ledger


def test_a_ledger_with_other_fields_has_another_checkpoint():
    """An older checkpoint would load with defaults for the new fields, and forget those events.

    If this fails, raise the number in the file's name, and then update both values here.
    """
    fields = re.findall(r"encode_name='(\w+)'", repr(type_info(Ledger)))
    assert (checkpoint._FILE, crc32(" ".join(fields).encode())) == ("ledger.8", 2862071932)
