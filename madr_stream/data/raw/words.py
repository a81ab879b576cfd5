"""What a cell's text means as a level or as a number. Each function takes an Arrow array of texts."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute as pc

from ..chunk import Array
from .levels import (
    BOOLEANS,
    DECIMAL,
    FALSE,
    MISSING,
    RESPELLINGS,
    TIME_RESPELLINGS,
    TIMESTAMP,
    TRUE,
    level_of,
)

_NUMBER = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"
_UNIT = r"(\p{Sc}|[A-Z]{1,2}\$|USD|EUR|GBP|CHF|JPY)"
_BLANK = r"[\s\x{a0}\x{202f}]"
_DIGITS = rf"(\d{{1,3}}(([.,'’]|{_BLANK})\d{{2,3}})*([.,'’]|{_BLANK})\d{{3}}|\d*)([.,]\d+|\d)?"
_AMOUNT = rf"^\(?[-+−]?({_UNIT}{_BLANK}*)?[-+−(]?{_DIGITS}({_BLANK}*({_UNIT}|%))?[-)]?$"
# 12.5 kg, 3K, <0.1, a spreadsheet's '12 or ="12", and pandas' 0 days 00:05:00
QUANTITY = rf"""^([<>≤≥~']|=")?{_BLANK}*[-+−]?\d[\d.,]*({_BLANK}*[\pL°/²³.]{{1,7}}| days \+?[\d:.]+|")?$"""


def levels_of(words: Any) -> Any:
    """`level_of` for each word."""
    words = pc.utf8_trim_whitespace(words.cast(pa.large_string()))
    if (accented := pc.invert(pc.string_is_ascii(words))).true_count:
        levels = list(map(level_of, words.filter(accented).to_pylist()))
        words = pc.replace_with_mask(words, accented, pa.array(levels, words.type))
    if (numeric := pc.match_substring_regex(words, DECIMAL)).true_count:
        numeric = pc.and_not(numeric, pc.match_substring_regex(words, "^[1-9][0-9]*$"))
        words = _respelled(words, numeric, RESPELLINGS)
    if (timed := pc.match_substring_regex(words, TIMESTAMP)).true_count:
        words = _respelled(words, timed, TIME_RESPELLINGS)
    if (boolean := pc.is_in(words, pa.array(BOOLEANS, words.type))).true_count:
        words = pc.if_else(boolean, pc.ascii_lower(words), words)
    return words


def _respelled(words: Any, which: Any, respellings: list[tuple[str, str]]) -> Any:
    texts = words.filter(which)
    for pattern, replacement in respellings:
        texts = pc.replace_substring_regex(texts, pattern, replacement.replace(r"\g<1>", r"\1"))
    return pc.replace_with_mask(words, which, texts)


def are_gaps(words: Any) -> Array:
    """Which trimmed words are gaps in a column of numbers or of dates."""
    return _mask(pc.is_in(words, pa.array([*MISSING, "NaN", "nan", "NAN", "NaT"], words.type)))


def numbers_of(words: Any, decimal_point: str) -> Array:
    """Parse trimmed words. All that is not a number or a truth value is NaN."""
    if decimal_point == ",":
        words = pc.replace_substring(pc.replace_substring(words, ".", "?"), ",", ".")
    numeric, numbers = pc.match_substring_regex(words, _NUMBER), np.full(len(words), np.nan)
    numbers[_mask(numeric)] = words.filter(numeric).cast(pa.float64()).to_numpy()
    for value, spellings in enumerate((FALSE, TRUE)):
        numbers[_mask(pc.is_in(words, pa.array(spellings, words.type)))] = value
    return numbers


def are_amounts(words: Any) -> Array:
    """Which words are numbers, perhaps with a currency, a percent sign or thousands separators."""
    return matches(words, _AMOUNT) & matches(words, r"\d")


def matches(words: Any, pattern: str) -> Array:
    return _mask(pc.match_substring_regex(words, pattern))


def matches_among(words: Any, which: Array, pattern: str) -> Array:
    return among(words, which, lambda some: matches(some, pattern))


def among(words: Any, which: Array, test: Callable[[Any], Array]) -> Array:
    """Apply a slow test to the words that `which` marks. The others fail it."""
    found = np.zeros(len(words), bool)
    if which.any():
        found[which] = test(words if which.all() else words.filter(which))
    return found


def _mask(flags: Any) -> Array:
    return flags.to_numpy(zero_copy_only=False)
