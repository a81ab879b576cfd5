"""The quick reading of ISO 8601 agrees with the patterns."""

import numpy as np
import pyarrow as pa
import pytest

from madr_stream.data.raw.dates import dates_of

ISO = [
    "2024-03-31",
    "2024-03-31 14:05",
    "2024-03-31T14:05:09.25",
    "2024-03-31T14:05Z",
    "2024-03-31 14:05:09+00:00",
]
OTHERS = [
    "",
    "not a date",
    "2024-02-30",
    "2024-03-31 14",
    "2024-03-31T14+00:00",
    "2024-03-31T14:05+02:00",
    "3/4/2024",
]


@pytest.mark.parametrize("first", ISO + OTHERS)
def test_a_word_means_the_same_beside_any_other(first):
    def read(*words):
        return np.array(dates_of(pa.array(words, pa.large_string())))

    by_pattern = read("31 March 2024", "2024-13-01", first)[:, -1]
    assert np.isnan(by_pattern[0]) == (first in OTHERS[:5])
    for other in ISO + OTHERS:
        np.testing.assert_array_equal(read(first, other)[:, 0], by_pattern)
        np.testing.assert_array_equal(read(other, first)[:, 1], by_pattern)
