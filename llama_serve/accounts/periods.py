"""The calendar of a quota that renews: days and months in UTC."""

from datetime import UTC, datetime, timedelta
from typing import Literal

Period = Literal["day", "month"]


def start_of(period: Period, time: datetime) -> datetime:
    midnight = time.astimezone(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    return midnight if period == "day" else midnight.replace(day=1)


def end_of(period: Period, time: datetime) -> datetime:
    return start_of(period, start_of(period, time) + timedelta(days=1 if period == "day" else 31))
