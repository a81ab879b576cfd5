"""The sizes of the sample that splines are chosen on, and of the splines."""

from dataclasses import dataclass

from ..errors import ParameterError
from ..system.resources import Resources
from .shape import Shape

MOST_VARIABLES = 2000
MOST_PAIRED = 40  # variables, so that the search for pairs does not grow with the square of their number
MOST_SAMPLE_ROWS, MOST_SAMPLE_VALUES = 100_000, 1 << 23
SAMPLE_SHARE = 0.4  # of the memory
# For a sampled row: for each variable; for the bases of each of the few that are paired; and besides.
VARIABLE_BYTES, PAIRED_BYTES, ROW_BYTES = 24, 40, 100
FEATURE_BYTES = 2048  # of the memory, for all that a fit keeps for a feature
MOST_FEATURES = 56_000  # more would outgrow the sample that shows their curvature, and take many more passes


@dataclass(frozen=True)
class SplinePlan:
    sample_rows: int
    most_features: int  # besides those of the categories' own effects


def plan_splines(shape: Shape, resources: Resources) -> SplinePlan:
    d = shape.n_columns
    if d > MOST_VARIABLES:
        raise ParameterError(
            f'kernel="spline" takes at most {MOST_VARIABLES:,} columns, and the data has {d:,}; '
            'choose fewer with --features, or use kernel="linear"'
        )
    row_bytes = VARIABLE_BYTES * d + PAIRED_BYTES * min(d, MOST_PAIRED) + ROW_BYTES
    squares = 3 * 8 * d * d  # the lines' Gram matrix and its eigenvectors
    needed = (min(shape.n_rows, 2 * d + 1000) * row_bytes + squares) / SAMPLE_SHARE
    resources.require(needed, f"a choice of splines for {d:,} columns")
    fitting = int((SAMPLE_SHARE * resources.memory - squares) / row_bytes)
    n_rows = min(MOST_SAMPLE_ROWS, MOST_SAMPLE_VALUES // d, fitting, shape.n_rows)
    return SplinePlan(n_rows, min(resources.memory // FEATURE_BYTES, MOST_FEATURES))
