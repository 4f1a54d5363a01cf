"""The arithmetic of rates and renewals, with times that the tests choose."""

from datetime import UTC, datetime

import pytest

from llama_serve.accounts.keys import Key
from llama_serve.accounts.rates import MinuteWindow
from llama_serve.accounts.times import parse_time


def test_the_wait_ends_just_when_the_rate_has_room():
    window = MinuteWindow()
    for amount, now in [(5, 100.5), (5, 110), (20, 130)]:
        window.add(amount, now)
    waits = [window.wait_s(limit, now=140) for limit in (None, 31, 30, 25, 20, 1)]
    assert waits == [0, 0, 20.5, 30, 50, 50]
    assert [window.total(now) for now in (160.4, 160.5, 170, 190)] == [30, 25, 20, 0]


def test_amounts_of_one_second_leave_with_the_last_of_them():
    window = MinuteWindow()
    for now in (7.25, 7.5, 7.75):
        window.add(1, now)
    assert [window.total(now) for now in (67.5, 67.75)] == [3, 0]


def test_a_refund_takes_back_the_newest_tokens_and_leaves_no_credit():
    window = MinuteWindow()
    for amount, now in [(10, 0), (10, 30), (-15, 40)]:
        window.add(amount, now)
    assert [window.total(now) for now in (59, 60)] == [5, 0]
    window.add(-7, 61)
    window.add(3, 62)
    assert window.total(63) == 3


@pytest.mark.parametrize(
    ("renews", "began", "now", "used", "renews_at"),
    [
        ("day", "2027-12-31", "2027-12-31T23:59:59", 9, "2028-01-01"),
        ("day", "2027-12-31", "2028-01-01", 0, "2028-01-02"),
        ("day", "2027-12-30", "2028-01-01T08:00+09:00", 0, "2028-01-01"),
        ("day", "2028-01-01", "2027-12-31T23:59:59", 9, "2028-01-02"),  # Our clock is late.
        ("month", "2028-01-01", "2028-01-31T23:59:59", 9, "2028-02-01"),
        ("month", "2028-01-01", "2028-02-29", 0, "2028-03-01"),
        ("month", "2027-03-01", "2027-12-31", 0, "2028-01-01"),
    ],
)
def test_a_quota_renews_at_midnight_in_utc(renews, began, now, used, renews_at):
    key = Key(1, "", "ann", 10, 9, None, datetime.now(UTC), None)
    key = key._replace(renews=renews, period_start=parse_time(began))
    key = key.renewed(datetime.fromisoformat(now) if "+" in now else parse_time(now))
    assert (key.used, key.renews_at) == (used, parse_time(renews_at))
