"""Dates that stand for "none" or "not yet", such as 9999-12-31. In a trend they would outweigh all others."""

from collections.abc import Collection

import numpy as np

# Epochs, and the first or last dates that databases, spreadsheets and their users allow.
_USUAL = """
    0001-01-01 1000-01-01 1601-01-01 1677-09-21 1753-01-01 1800-01-01 1899-12-30 1899-12-31 1900-01-01
    1904-01-01 1970-01-01 2099-12-31 2100-01-01 2262-04-11 2999-12-31 9999-01-01 9999-12-31
""".split()  # noqa: SIM905
USUAL_DAYS = frozenset(np.array(_USUAL, "M8[D]").astype(int).tolist())
MOST_APART, FEWEST_OTHERS = 3, 10  # distinct dates: at each end that may be placeholders, and between them
# How far from all other dates a placeholder lies: at least so many days, and such a share of their range.
USUAL_DISTANCE, ANY_DISTANCE = (366, 0.1), (3653, 2.0)


def placeholders_among(days: Collection[int], zoned: bool = False) -> tuple[int, ...]:
    """The placeholders of a column with these distinct days since 1970, usual ones that it lacks included.

    Rows are not counted, since most may hold the placeholder. A zone may move it to the next or last day.
    """
    usual = {day + shift for day in USUAL_DAYS for shift in ((-1, 0, 1) if zoned else (0,))}
    others = sorted(set(days) - usual)
    if not others:
        return ()
    kept = others
    if len(others) >= FEWEST_OTHERS + 2 * MOST_APART:
        kept = [day for day in others if not _is_far(day, others[MOST_APART:-MOST_APART], *ANY_DISTANCE)]
    far = {day for day in usual if _is_far(day, kept, *USUAL_DISTANCE)}
    return tuple(sorted(far.union(others).difference(kept)))


def _is_far(day: int, others: list[int], least: int, share: float) -> bool:
    first, last = others[0], others[-1]
    return max(first - day, day - last) > max(least, share * (last - first))
