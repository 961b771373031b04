"""Reading the time of a logged request, and the bounds that a user puts on it. A time without a zone is in UTC."""

import re
import time
from datetime import UTC, date, datetime
from typing import Any

_DAY = 86_400
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": _DAY, "w": 7 * _DAY}
_EARLIEST, _LATEST = 1e8, 1e11  # in seconds. A larger number counts a smaller unit, and a smaller one is a duration.


def seconds_of(value: Any) -> float | None:
    """Return the seconds since 1970 of an ISO 8601 time, or of a count of seconds or of their decimal fractions."""
    if isinstance(value, date):
        value = value.isoformat()
    try:
        if isinstance(value, str) and not re.fullmatch(r"\s*\d{9,}(\.\d*)?\s*", value):
            moment = datetime.fromisoformat(value.strip().removesuffix(" UTC"))
            return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
        counts = (float(value) / unit for unit in (1, 1e3, 1e6, 1e9))
        return next((seconds for seconds in counts if _EARLIEST <= seconds < _LATEST), None)
    except (TypeError, ValueError, OverflowError):
        return None


def bound(text: str, is_end: bool = False) -> float:
    """Return the moment that a date, a time or an age such as `7d` names. As an end, a date includes its whole day."""
    if age := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw])", text.strip()):
        return time.time() - float(age[1]) * _UNITS[age[2]]
    if (seconds := seconds_of(text)) is None:
        raise ValueError(f"{text!r} is no time. Write a date such as 2026-03-01, a time with it, or an age such as 7d")
    return seconds + _DAY * (is_end and bool(re.fullmatch(r"\d{4}-?\d\d-?\d\d", text.strip())))


def shown(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M UTC")
