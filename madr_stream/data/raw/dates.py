"""Dates and times in text, and time zones."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute as pc

from ..chunk import Array
from ..encoding.encoder import MONTHS
from .words import matches, matches_among

_CLOCK = (
    r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?[ \x{202f}]?(?P<half>[ap]\.?m\.?)?"
    r" ?(?P<utc>z|utc|gmt)?(?:(?P<sign>[-+])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?"
)
_ZONE_NAME = r"(?: [a-z]{2,4}| \([a-z ]+\)|\[[\w/+-]+\])?"  # passed over, since IST and CST each name several
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_NAME = rf"(?P<name>{'|'.join(MONTHS)})(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\.?"
_DATES = (
    r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
    r"(?P<either>\d\d?)[-/.](?P<other>\d\d?)[-/.](?P<year>\d{4})",
    r"(?P<either>\d\d?)/(?P<other>\d\d?)/(?P<year>\d\d)",
    r"(?P<day>\d\d)\.(?P<month>\d\d)\.(?P<year>\d\d)",
    rf"{_DAY}(?:[-/]|\.? ?| of ){_NAME}[-/, ]*(?P<year>\d{{4}}|\d\d)",
    rf"{_NAME}[-/ ]{{1,2}}{_DAY}[-/, ]+(?P<year>\d{{4}}|\d\d)",
    rf"(?P<year>\d{{4}})[-/ ]?{_NAME}[-/ ]?{_DAY}",
    r"(?P<year>\d{4})(?:[年년.] ?)(?P<month>\d\d?)(?:[月월.] ?)(?P<day>\d\d?)[日일.]?",
    r"(?P<day>\d\d?)\. (?P<month>\d\d?)\. (?P<year>\d{4})",
)
_YEAR = r"(?P<year>(?:1[89]|20)\d\d)"
_MONTHS = (
    rf"{_YEAR}[-/m](?P<month>\d\d?)",
    rf"(?P<month>\d\d?)[-/]{_YEAR}",
    rf"{_NAME}[-/, ]*{_YEAR}",
    rf"{_YEAR}[-/ ]?{_NAME}",
)
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_SPELLINGS = [
    *_MONTHS,  # first, or Mar 2024 could be the 20th
    *(rf"{_WEEKDAY}{date}(?:(?:[t:_]|,? +(?:at |- )?){_CLOCK}{_ZONE_NAME})?" for date in _DATES),
    _CLOCK,
    rf"{_WEEKDAY}{_NAME} +{_DAY} {_CLOCK}{_ZONE_NAME} (?P<year>\d{{4}})",  # as Unix writes it
    r"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)[t_ ]"
    r"(?P<hour>\d\d):?(?P<minute>\d\d):?(?P<second>\d\d)?(?P<utc>z)?",
]


def _any_of(spellings: Sequence[str]) -> str:
    return f"(?i)^(?:{re.sub(r'[?]P<[a-z]+>', '?:', '|'.join(spellings))})$"


_ANY, MONTH_ALONE = _any_of(_SPELLINGS), _any_of(_MONTHS)
# Spellings that are not read: 31-03-24, Mar-24, 31 mars 2024, 2024-03-31 10h15.
DATE_LIKE = _any_of(
    [
        r"[0-3]?\d-[0-3]?\d-\d\d(?: .*)?",
        rf"{_NAME}[-/ ']+\d\d?|\d\d?[-/ ]{_NAME}",
        rf"(?:[^\d\s]+ )?[0-3]?\d\.?[-/ ](?:de )?[^\d\s/-]{{3,10}}\.?[-/ ](?:de )?{_YEAR}(?:,? .*)?",
        rf"(?:{_YEAR}[-/._][01]?\d[-/._][0-3]?\d|[0-3]?\d[-/.][0-3]?\d[-/.]{_YEAR})(?:[t_, ].*)?",
    ]
)
# Text gives only offsets. If those change as one of these zones' do, that zone is the column's.
_ZONES = """
    America/New_York America/Chicago America/Denver America/Los_Angeles America/Anchorage America/Halifax
    America/St_Johns America/Mexico_City America/Sao_Paulo America/Santiago Atlantic/Azores Europe/London
    Europe/Berlin Europe/Athens Europe/Moscow Africa/Cairo Africa/Casablanca Asia/Jerusalem Asia/Tehran
    Australia/Adelaide Australia/Sydney Pacific/Auckland
""".split()  # noqa: SIM905


class Dates(NamedTuple):
    """Seconds since 1970 on the clock as written, or NaN, under each reading of 03/04/2024."""

    day_first: Array
    month_first: Array
    offsets: Array  # seconds ahead of UTC, or NaN


def dates_of(words: Any) -> Dates:
    """Parse trimmed words. A time alone is on the first day of 1970, and a month is its first day."""
    dates = Dates(*np.full((3, len(words)), np.nan))
    # Most dates are in ISO 8601, which is read several times as fast as a pattern is matched.
    as_iso = (pc.binary_length(words).to_numpy() == 10) | (pc.find_substring(words, ":").to_numpy() == 13)
    unread = ~as_iso if _read_iso(words, as_iso, dates) else np.ones(len(words), bool)
    dated = matches_among(words, matches_among(words, unread, r"\d\d"), _ANY)
    if not dated.any() or _read_iso(words, dated, dates):
        return dates
    left = np.flatnonzero(dated)
    for spelling in _SPELLINGS:
        found = pc.extract_regex(words.take(left), f"(?i)^{spelling}$")
        matched = found.is_valid().to_numpy(zero_copy_only=False)
        if matched.any():
            for out, values in zip(dates, _read(found.drop_null()), strict=True):
                out[left[matched]] = values
            if not len(left := left[~matched]):
                break
    return dates


def _read_iso(words: Any, which: Array, dates: Dates) -> bool:
    """Fill in these dates, if all are in ISO 8601, and either all in UTC or all without a zone."""
    if not which.any():
        return False
    first = words.slice(int(which.argmax()), 1)
    in_utc = first[0].as_py().endswith(("Z", "+00:00"))
    kind = pa.timestamp("us", "UTC" if in_utc else None)
    try:
        first.cast(kind)  # to fail on all words takes long
        texts = words if which.all() else words.filter(which)
        if in_utc and pc.or_(pc.ends_with(texts, "Z"), pc.ends_with(texts, "+00:00")).false_count:
            return False
        times = texts.cast(kind)
    except pa.ArrowInvalid:
        return False
    dates.day_first[which] = dates.month_first[which] = times.view(pa.int64()).to_numpy() / 1e6
    dates.offsets[which] = 0 if in_utc else np.nan
    return True


def _read(found: Any) -> Dates:
    fields = {field.name: pc.ascii_lower(found.field(field.name)) for field in found.type}

    def number(name: str, absent: float = 0) -> Array:
        if name not in fields:
            return np.full(len(found), absent)
        texts = pc.replace_substring(fields[name], ",", ".") if name == "second" else fields[name]
        return pc.if_else(pc.equal(texts, ""), str(absent), texts).cast(pa.float64()).to_numpy()

    def has(name: str, pattern: str = ".") -> Array:
        return matches(fields[name], pattern) if name in fields else np.zeros(len(found), bool)

    hour, minute, second = map(number, ("hour", "minute", "second"))
    valid = (hour <= np.where(has("half"), 12, 24)) & (minute < 60) & (second < 61)
    hour = np.where(has("half"), hour % 12 + 12 * has("half", "p"), hour)
    clock = np.where(valid, 3600 * hour + 60 * minute + second, np.nan)
    offsets = (3600 * number("hours") + 60 * number("minutes")) * np.where(has("sign", "-"), -1, 1)
    offsets = np.where(has("sign") | has("utc"), offsets, np.nan)
    year, month, day = number("year", 1970), number("month", 1), number("day", 1)
    if "year" in fields:  # two digits are read as POSIX does
        year = year + ~has("year", "....") * np.where(year < 69, 2000, 1900)
    if "name" in fields:
        names = pa.array([name.lower() for name in MONTHS], fields["name"].type)
        month = pc.index_in(fields["name"], names).to_numpy() + 1
    if "either" not in fields:
        return Dates(seconds := _midnights(year, month, day) + clock, seconds, offsets)
    either, other = number("either"), number("other")
    return Dates(_midnights(year, other, either) + clock, _midnights(year, either, other) + clock, offsets)


def _midnights(year: Array, month: Array, day: Array) -> Array:
    months = (12 * (year - 1970) + month - 1).astype(np.int64).view("M8[M]")
    first, following = (each.astype("M8[D]").view(np.int64) for each in (months, months + 1))
    valid = (month >= 1) & (month <= 12) & (day >= 1) & (day <= following - first)
    return np.where(valid, 86400.0 * (first + day - 1), np.nan)


def on_clock(instants: Array, zone: str) -> Array:
    """What a zone's clocks show at these seconds since 1970 in UTC."""
    if zone in ("UTC", "Etc/UTC", "+00:00"):
        return instants
    if fixed := re.fullmatch(r"([+-])(\d\d):?(\d\d)", zone or ""):  # Arrow 17 knows only named zones
        return instants + int(fixed[1] + "1") * (3600 * int(fixed[2]) + 60 * int(fixed[3]))
    # Offsets change only at whole quarter hours, of which there are far fewer than rows.
    quarters = pa.array(np.nan_to_num(instants // 900).astype(np.int64) * 900).dictionary_encode()
    local = pc.local_timestamp(quarters.dictionary.view(pa.timestamp("s", zone))).view(pa.int64())
    return instants + (local.to_numpy() - quarters.dictionary.to_numpy())[quarters.indices.to_numpy()]


def times_among(codes: Sequence[str]) -> Array:
    """The seconds of the codes for a gap, such as 9999-12-31, that have just one reading as a time."""
    dates = dates_of(pa.array([code.strip() for code in codes], pa.large_string()))
    first, last = np.fmin(dates.day_first, dates.month_first), np.fmax(dates.day_first, dates.month_first)
    return first[first == last]


def zone_of(offsets: dict[tuple[int, int], float]) -> str:
    """A zone that has these offsets, each given with a day and an instant on it; or else UTC."""
    ahead, instants = np.array([offset for offset, _ in offsets]), np.array(list(offsets.values()))
    if np.ptp(ahead) == 0 and 0 < abs(ahead[0]) < 86400:
        return f"{'-' if ahead[0] < 0 else '+'}{abs(ahead[0]) // 3600:02}:{abs(ahead[0]) // 60 % 60:02}"
    for zone in _ZONES if np.ptp(ahead) else ():
        with suppress(pa.ArrowInvalid):  # this machine does not know it
            if np.array_equal(np.rint(on_clock(instants, zone) - instants), ahead):
                return zone
    return "UTC"
