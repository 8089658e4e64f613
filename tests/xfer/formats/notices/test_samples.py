"""Notices from NASA and the Library of Congress, which are not part of the project."""

import pytest

from tests.samples import samples
from tests.xfer.formats.notices.texts import faults
from xfer.formats import notices

CNM = "cnm/cumulus_sns_v{}.json".format


def sample(name):
    path = samples("notices") / name
    return path.parent, notices.read(bytes(path.parent), path.name.encode())


def test_valid_records_list_files_that_are_missing():
    for name, count in {
        "pdr/MOD09GQ.PDR": 2,
        "pdr/MOD09GQ-with-MD5-checksum.PDR": 2,
        "pdr/multi-data-type.PDR": 4,
        "pdr/PDN.ID1611071307.PDR": 8,
        CNM("1.0_notification"): 2,
        CNM("1.1_filegroups"): 2,
        CNM("1.4_notification"): 2,
        CNM("1.6_notification_collection_obj"): 2,
    }.items():
        assert list(faults(*sample(name)).values()) == [("missing", True)] * count
    first, second = sample("pdr/MOD09GQ.PDR")[1].files
    assert (first.size, first.checksums) == (17865615, (("cksum", "4208254019"),))
    assert not second.checksums
    assert [file.size for file in sample(CNM("1.0_notification"))[1].files] == [123456, 12345]


def test_invalid_ones_are_refused_for_the_right_cause():
    for name, cause in {
        "pdr/MOD09GQ-without-file-id.PDR": "INVALID FILE ID",
        "pdr/MOD09GQ-without-FILE_CKSUM_TYPE.PDR": "MISSING FILE_CKSUM_TYPE PARAMETER",
        "pdr/MOD09GQ-with-invalid-CKSUM-checksum.PDR": "INVALID FILE_CKSUM_VALUE",
        "pdr/MOD09GQ-with-invalid-file-type.PDR": "INVALID FILE TYPE",
        CNM("1.1_filegroups_multiple"): "twice",
        CNM("1.0_response_success"): "response",
        CNM("1.0_response_failure"): "response",
        CNM("1.5_response_success_product"): "response",
        "bagit/v1.0/invalid/same-filename-listed-twice-with-different-hashes/bagit.txt": "twice",
    }.items():
        assert cause in str(sample(name)[1].refusal)
    with pytest.raises(FileNotFoundError):  # So it is no notice, and nothing moves.
        sample("bagit/v0.97/invalid/missing-bagit.txt/bagit.txt")


def test_bags_get_the_verdicts_of_the_conformance_suite():
    for name, count, at_fault in [
        ("v1.0/valid/basicBag", 1, b""),
        ("v0.97/valid/basic-bag", 2, b""),
        ("v0.97/valid/bag-with-space", 5, b""),
        ("v0.97/warning/made-with-md5sum-tools", 1, b""),
        ("v0.97/invalid/corrupt-data-file", 2, b"data/bare-filename bag-info.txt"),
        ("v0.97/invalid/corrupt-tag-file", 2, b"bagit.txt bag-info.txt manifest-md5.txt"),
        ("v1.0/invalid/notAllManifestsListAllFiles", 2, b"data/missingFromManifest.txt"),
    ]:
        directory, notice = sample(f"bagit/{name}/bagit.txt")
        assert set(faults(directory, notice)) == set(at_fault.split())
        assert sum(file.path.startswith(b"data/") for file in notice.files) == count


def test_lists_pass_beside_their_files():
    for name in ("plain.txt", "gnu-text.md5", "gnu-binary.sha256", "bsd-tag.sha256"):
        _, notice = sample(f"lists/{name}")
        assert len(notice.files) == 8 and not faults(samples("fits"), notice)
