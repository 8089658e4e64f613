import pytest

from xfer import UsageError
from xfer.catalog.language import times

WORKED = {
    "1977.01.01_00:00:00_TAI": 0,
    "1977.01.01_00:00:00_UTC": 16,
    "1958.01.01_TAI": -599616000,
    "TAI_EPOCH": -599616000,
    "SDO_EPOCH": -599616000,
    "1993.01.01_TAI": 504921600,
    "MDI_EPOCH": 504921600,
    "tseq_epoch": 504921600,
    "2010.05.01_00:00:00_TAI": 1051747200,
    "2010-05-01T00:00:00Z": 1051747234,
    "2016.12.31_23:59:59_UTC": 1262304035,
    "2016.12.31_23:59:60_UTC": 1262304036,
    "2017.01.01_00:00:00_UTC": 1262304037,
    "2024.02.29_12:30:45.5_UTC": 1488285082.5,
    "-4712.01.01_11:59:28Z": None,
    "1977.01.01_00:00UT": 16,
    "1977.1.1": 16,
    "1977.01.01_01_tai": 3600,
    "1977.01.01_00:00:32.184_TT": 0,
    "1977.01.01_00:00:32.184_TDT": 0,
    "1977.01.01_GPS": 19,
    "2010-04-30 19:30-04:30": 1051747234,
    "2016.12.31_24:00_UTC": 1262304037,
}


def test_worked_times():
    found = {text: times.parse(text) for text in WORKED}
    assert found == pytest.approx(WORKED, abs=1e-9)


def test_times_are_written_to_their_precision_in_their_zone():
    cases = {
        (1488285082.5, 2, "UTC"): "2024.02.29_12:30:45.50_UTC",
        (1488285082.5, 1, "ISO"): "2024-02-29T12:30:45.5Z",
        (1488285082.5, -1, "TAI"): "2024.02.29_12:31_TAI",
        (1488285082.5, -2, "UT"): "2024.02.29_12_UT",
        (1488285082.5, -3, "UT"): "2024.02.29_UT",
        (1262304035.999, 2, "UTC"): "2016.12.31_23:59:60.00_UTC",
        (1262304036.999, 2, "UTC"): "2017.01.01_00:00:00.00_UTC",
        (0, 3, "TT"): "1977.01.01_00:00:32.184_TT",
        (-0.25, 2, "TAI"): "1976.12.31_23:59:59.75_TAI",
    }
    assert {case: times.text(*case) for case in cases} == cases
    for day in ("0001.01.02", "1900.01.01", "1960.01.02", "1966.12.25", "1972.01.01", "9999.12.30"):
        assert times.text(times.parse(day), 3, "UTC") == f"{day}_00:00:00.000_UTC"


@pytest.mark.parametrize(
    "text",
    ["", "2010", "2023.02.29", "2015.12.31_23:59:60", "2016.12.31_23:59:60_TAI", "2010.05.01_PST"],
)
def test_what_is_no_time_is_refused(text):
    with pytest.raises(UsageError, match="is not a time"):
        times.parse(text)


def test_each_half_year_ends_as_erfa_says():
    import erfa

    for year in range(1962, 2025):
        for month, day in ((6, 30), (12, 31)):
            offset = erfa.dat(year, month, day, 86399 / 86400)
            moment = f"{year}.{month:02}.{day}_23:59:59"
            seconds = times.parse(f"{moment}_UTC")
            assert seconds == pytest.approx(times.parse(f"{moment}_TAI") + offset, rel=0, abs=1e-6)
            assert times.text(seconds, 3, "UTC") == f"{moment}.000_UTC"
