import pytest

from hurdlemix.tables.dates import looks_like_dates


@pytest.mark.parametrize(
    "text",
    [
        "2020-01-31",
        "2020-01-31T10:00:00Z",
        "31/01/2020",
        "1/31/20",
        "31.1.2020 9:30",
        "31JAN2020",
        "Jan 31, 2020",
        "9:30 PM",
    ],
)
def test_dates_are_recognised(text):
    assert looks_like_dates([text])


@pytest.mark.parametrize(
    "text", ["R-1", "1.1", "1.2.3", "10-20", "2019/20", "May", "1:2", "2020", "45-13-2020", 20200131]
)
def test_labels_are_not_dates(text):
    assert not looks_like_dates([text])
