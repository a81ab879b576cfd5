"""What one cell's text means: a gap, a truth value, or a level. `words` does the same for Arrow's arrays."""

import re
import unicodedata
from collections.abc import Sequence

MISSING = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "None", "?", "\\N")
TRUE, FALSE = ("True", "TRUE", "true"), ("False", "FALSE", "false")
DECIMAL = r"^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)$"
# 007, +7 and 7.0 are one level, since a file's format or a library may turn one into another.
RESPELLINGS = [(r"^\+", ""), (r"(\.[0-9]*[1-9])0+$", r"\1"), (r"\.0*$", ""), (r"^(-?)0*([0-9])", r"\1\2")]
RESPELLINGS += [(r"^(-?)\.", r"\g<1>0."), (r"^-?0?$", "0")]
# So are the spellings of a time that differ only in a T, or in zeros at its end.
TIMESTAMP = r"^[0-9]{4}-[0-9][0-9]-[0-9][0-9][T ][0-9][0-9]:"
TIME_RESPELLINGS = [(r"^(.{10})T", r"\1 "), (r"(\.[0-9]*[1-9])0+([^0-9]|$)", r"\1\2")]
TIME_RESPELLINGS += [(r"\.0+([^0-9]|$)", r"\1"), (" 00:00:00$", "")]
BOOLEANS = dict.fromkeys(TRUE, "true") | dict.fromkeys(FALSE, "false")
_ANSWERS = dict.fromkeys(("yes", "y", "t"), "true") | dict.fromkeys(("no", "n", "f"), "false")


def level_of(text: str) -> str:
    """Without surrounding spaces, and with one spelling for each number, time, truth value and accent."""
    text = (text if text.isascii() else unicodedata.normalize("NFC", text).replace("\xa0", " ")).strip()
    for form, respellings in ((DECIMAL, RESPELLINGS), (TIMESTAMP, TIME_RESPELLINGS)):
        for pattern, replacement in respellings if re.match(form, text) else ():
            text = re.sub(pattern, replacement, text)
    return BOOLEANS.get(text, text)


def answers_among(levels: Sequence[str]) -> dict[str, int]:
    """The places of the levels that "true" and "false" stand for. DuckDB makes booleans of Yes and No."""
    short = [(k, level.lower()) for k, level in enumerate(levels) if len(level) < 4]
    found = {_ANSWERS[level]: k for k, level in reversed(short) if level in _ANSWERS}
    return {truth: k for truth, k in found.items() if truth not in levels}
