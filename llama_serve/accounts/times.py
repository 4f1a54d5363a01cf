"""Times as people write and read them. UTC is meant unless a zone is named."""

from datetime import UTC, datetime


def parse_time(text: str) -> datetime:
    """Read an ISO 8601 date or time, or raise a ValueError that shows the form."""
    try:
        time = datetime.fromisoformat(text)
        return time.replace(tzinfo=time.tzinfo or UTC).astimezone(UTC)
    except (ValueError, OverflowError):
        hint = "write 2027-01-31 or 2027-01-31T09:00+01:00"
        raise ValueError(f"{text!r} is not a time; {hint}") from None


def format_time(time: datetime) -> str:
    return time.strftime("%Y-%m-%dT%H:%MZ")
