import json

import pytest

from tests.xfer.formats.notices.texts import CNM, GNU, PDR, B
from xfer.formats import notices

STAMP = "TIME_STAMP = 1970-01-01T00:01:00Z;\n"


@pytest.fixture
def answer(drop, read):
    def answer(text, name, failure=""):
        notice = read(text, name)
        reply = notices.reply(notice, notices.check(bytes(drop), notice), 0, 60, failure)
        assert notices.is_reply(reply.name) and not notices.is_reply(notice.name)
        echo = read(reply.text)
        assert echo.refusal and notices.reply(echo, [], 0, 0) is None
        return reply.name.decode(), reply.text.decode()

    return answer


def test_a_list_has_no_reply(read):
    assert notices.reply(read(GNU), [], 0, 0) is None


def test_a_pan_calls_no_file_successful_unless_all_are(drop, answer):
    short = 'MESSAGE_TYPE = SHORTPAN;\nDISPOSITION = "{}";\n' + STAMP
    assert answer(PDR, "N.PDR") == ("N.PAN", short.format("SUCCESSFUL"))
    assert answer(PDR, "n.pdr", "DUPLICATE") == ("n.pan", short.format("DUPLICATE"))
    (drop / "a.fits").unlink()
    assert answer(PDR, "N.PDR")[1] == (
        "MESSAGE_TYPE = LONGPAN;\nNO_OF_FILES = 2;\n"
        "FILE_DIRECTORY = /out;\nFILE_NAME = a.fits;\n"
        f'DISPOSITION = "ALL FILE GROUPS/FILES NOT FOUND";\n{STAMP}'
        'FILE_DIRECTORY = /out;\nFILE_NAME = "sub/b (1).fits";\n'
        f'DISPOSITION = "ASSOCIATED FILE FAILURE";\n{STAMP}'
    )


@pytest.mark.parametrize(
    ("old", "new", "disposition"),
    [
        ("COUNT = 2", "COUNT = 3", "INVALID FILE COUNT"),
        ("SIZE = 9;", "SIZE = 9", "INVALID PVL STATEMENT"),
        ("SIZE = 9;", "SIZE = 9; FILE_SIZE = 8;", "INVALID PVL STATEMENT"),
        ("END_OBJECT;", "END_OBJECT = FILE_SPEC;", "INVALID PVL STATEMENT"),
        ("'RAW'", "''", "INVALID DATA TYPE"),
        ('"/out"', '""', "INVALID DIRECTORY"),
        ("sub/b (1).fits", "N.PAN", "INVALID FILE ID"),
        ("SIZE = 9", "SIZE = -9", "INVALID FILE SIZE"),
        ("BROWSE", "OTHER", "INVALID FILE TYPE"),
        ("MD5", "ADLER32", "UNSUPPORTED CHECKSUM TYPE"),
        ("FILE_CKSUM_TYPE = MD5;", "", "MISSING FILE_CKSUM_TYPE PARAMETER"),
        (f"FILE_CKSUM_VALUE = {B};", "", "MISSING FILE_CKSUM_VALUE PARAMETER"),
        ("MD5", "CKSUM", "INVALID FILE_CKSUM_VALUE"),
    ],
)
def test_a_pdrd_gives_the_disposition_that_fits(answer, old, new, disposition):
    name, text = answer(PDR.replace(old, new), "N.PDR")
    start = 'LONGPDRD;\nNO_FILE_GRPS = 2;\nDATA_TYPE = 006;\nDISPOSITION = "SUCCESSFUL";'
    if disposition.endswith(("COUNT", "STATEMENT")):
        start = "SHORTPDRD;"
    assert name == "N.PDRD" and text.startswith(f"MESSAGE_TYPE = {start}\n")
    assert text.endswith(f'DISPOSITION = "{disposition}";\n')


def test_a_name_cannot_add_a_statement_to_a_pan(answer):
    _, text = answer(PDR.replace("a.fits", """'x";\nDISPOSITION = "SUCCESSFUL'"""), "N.PDR")
    assert text.splitlines()[3] == r"""FILE_NAME = 'x";\nDISPOSITION = "SUCCESSFUL';"""


def test_a_cnm_response_repeats_the_message_and_gives_the_outcome(drop, answer):
    name, text = answer(CNM, "n.json")
    assert name == "n.response.json"
    assert json.loads(text) == {
        "version": "1.6.0",
        "provider": "p",
        "collection": {"name": "obs", "version": "006"},
        "identifier": "id-1",
        "submissionTime": "2020-07-28T04:48:22Z",
        "receivedTime": "1970-01-01T00:00:00.000000Z",
        "processCompleteTime": "1970-01-01T00:01:00.000000Z",
        "response": {"status": "SUCCESS"},
    }
    for text, failure, code in [
        (CNM, "a duplicate", "PROCESSING_ERROR"),
        (CNM.replace("a.fits", r"\"gone"), "", "TRANSFER_ERROR"),
        (CNM.replace('"size": 3', '"size": 2'), "", "VALIDATION_ERROR"),
        (CNM.replace("product", "other"), "", "VALIDATION_ERROR"),
    ]:
        message = json.loads(answer(text, "n.json", failure)[1])
        assert message["identifier"] == "id-1"
        assert (message["response"]["status"], message["response"]["errorCode"]) == (
            "FAILURE",
            code,
        )
