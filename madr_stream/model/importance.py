"""How much each source column moves a model's predictions, from what the model holds.

A column's effect is sqrt(E (f(x) - f(x'))^2 / 2), where x' is x with that column taken from another row
(the total effect of Sobol', in Jansen's form). In a linear model it is the deviation of the column's terms;
in a spline model, that of its own effect and its pairs (model/effects.py).
Terms that largely cancel, as those of a month and of its date can, share the deviation of their sum.
"""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ..data import Chunk, Schema
from ..data.chunk import Array
from ..errors import DataError
from .effects import total_variances
from .model import Model
from .targets import of_target

if TYPE_CHECKING:  # it imports SciPy
    from ..features.kernels import Kernel

FEWEST_PAIRS, MOST_PAIRS = 32, 2000  # of landmarks
PAIRS_NS = 5e8  # the work that a kernel's effects may take
MIXED_VALUES = 1 << 20  # that are held at a time
OVERLAP_ROWS, MOST_COMPARED = 4096, 256
CANCELLED = 0.6  # a sum with less than this share of its larger part's variance


def importances(model: Model) -> Array:
    """The effects as shares of their sum. They are equal if no column has any, and averaged over targets."""
    if kernel := model.features.kernel:
        variances = _of_kernel(kernel, np.atleast_2d(np.asarray(model.prediction.coef)), model.schema)
    elif model.splines:
        variances = total_variances(model)[None]
    else:
        variances = np.array([_of_linear(of_target(model, j)) for j in range(model.n_targets)])
    effects = np.sqrt(np.maximum(variances, 0))
    effects += ~effects.any(axis=1, keepdims=True)
    return (effects / effects.sum(axis=1, keepdims=True)).mean(axis=0)


def source_columns(schema: Schema) -> tuple[Array, int]:
    """The column that each feature comes from, and the number of columns."""
    if schema.encoder is None:
        return np.arange(schema.n_features), schema.n_features
    return np.array(schema.encoder.feature_columns()), len(schema.encoder.columns)


def overlaps(model: Model, sample: Chunk) -> Array | None:
    """For each column of a linear model's table: its net variance, over the sum of its groups' variances.

    Columns, a trend and the months, or a list's elements may be correlated, which their moments do not show.
    """
    if model.features.kernel or model.schema.encoder is None:
        return None
    if model.by_target:
        return np.array([overlaps(of_target(model, j), sample) for j in range(model.n_targets)])
    from scipy.sparse import csr_array

    rows = sample.head(min(OVERLAP_ROWS, MIXED_VALUES * sample.n_rows // sample.nbytes + 256))
    matrix, (columns, n_columns) = csr_array(rows.matrix()), source_columns(model.schema)
    groups, owners, _ = _groups(model.schema)

    def terms(labels: Array, count: int) -> Any:
        places = np.arange(len(labels)), labels
        return (matrix @ csr_array((model.prediction.coef, places), (len(labels), count))).tocsc()

    def variances(sums: Any) -> Array:
        step = MIXED_VALUES // rows.n_rows + 1
        return np.concatenate(
            [sums[:, k : k + step].toarray().var(axis=0) for k in range(0, sums.shape[1], step)]
        )

    whole = variances(by_column := terms(columns, n_columns))
    largest = np.argsort(-whole, kind="stable")[:MOST_COMPARED]
    whole[largest] *= net_shares(np.atleast_2d(np.cov(by_column[:, largest].toarray().T, bias=True)))
    apart = np.bincount(owners, variances(terms(groups, len(owners))), n_columns)
    return np.divide(whole, apart, out=np.ones(n_columns), where=apart > 0)


def net_shares(covariance: Array) -> Array:
    """What is left of each term's variance when those that cancel are merged, the most complete first."""
    merged, labels, own = covariance.copy(), np.arange(len(covariance)), covariance.diagonal()
    while True:
        sizes = merged.diagonal()
        larger = np.maximum.outer(sizes, sizes)
        left = np.divide(
            np.add.outer(sizes, sizes) + 2 * merged, larger, out=np.ones_like(larger), where=larger > 0
        )
        a, b = np.unravel_index(left.argmin(), left.shape)
        if not left[a, b] < CANCELLED:
            apart = np.bincount(labels, own)[labels]
            return np.divide(sizes[labels], apart, out=np.ones(len(own)), where=apart > 0)
        merged[a] += merged[b]
        merged[:, a] += merged[:, b]
        merged[b] = merged[:, b] = 0
        labels[labels == b] = a


def _groups(schema: Schema) -> tuple[Array, Array, Array]:
    """Each feature's group, and each group's column and whether its features exclude each other."""
    if schema.encoder is None:
        return (each := np.arange(schema.n_features)), each, np.zeros(len(each), bool)
    keys = [
        (term.column, term.part.replace("shared", "level"), k * (term.part == "value"))
        for term in schema.encoder.terms
        for k in range(term.count)
    ]
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    groups = np.array([numbers[key] for key in keys])
    return groups, np.array([key[0] for key in numbers]), np.bincount(groups) > 1


def _of_linear(model: Model) -> Array:
    if "columns" not in model.extras:
        raise DataError("this model lacks its columns' statistics; train it again")
    mean, deviation = model.extras["columns"][:2].astype(float) * model.prediction.coef
    groups, owners, exclusive = _groups(model.schema)
    # Indicators that exclude each other have the covariance -p q.
    covariances = np.bincount(groups, mean**2) - np.bincount(groups, mean) ** 2
    variances = np.bincount(groups, deviation**2) + np.where(exclusive, covariances, 0)
    variances = np.bincount(owners, variances, source_columns(model.schema)[1])
    if model.schema.encoder is None and "correlation" in model.extras:
        return variances * net_shares(deviation * model.extras["correlation"] * deviation[:, None])
    return variances * model.extras.get("overlaps", 1)


def _of_kernel(kernel: "Kernel", coefs: Array, schema: Schema) -> Array:
    """A row for each target. The landmarks stand in for the rows."""
    marks, (columns, n_columns) = kernel.landmarks, source_columns(schema)
    per_pair = min(n_columns, 2 * marks.values.size / marks.n_rows + 1)
    n_pairs = int(
        np.clip(PAIRS_NS / (per_pair * (kernel.row_cost + coefs[1:].size / 8)), FEWEST_PAIRS, MOST_PAIRS)
    )
    random, squares = np.random.default_rng(0), np.zeros((len(coefs), n_columns))
    pairs = [np.resize(random.permutation(marks.n_rows), n_pairs) for _ in range(2)]
    pairs[1] = random.permutation(pairs[1])
    step = int(MIXED_VALUES * marks.n_rows / (per_pair * (marks.values.size + 1 + coefs[1:].size))) + 1
    for start in range(0, n_pairs, step):
        own, other = (marks.take(each[start : start + step]) for each in pairs)
        mixed, origins, changed = _mixed(own, other, columns)
        if mixed.n_rows:
            before, after = (kernel.rows(rows).times(coefs) for rows in (own, mixed))
            squares += [np.bincount(changed, each, n_columns) for each in (after - before[:, origins]) ** 2]
    return squares


def _mixed(own: Chunk, other: Chunk, columns: Array) -> tuple[Chunk, Array, Array]:
    """Each row once for each column in which the other differs, with that column from the other.

    Also gives each result's row and column.
    """
    from scipy.sparse import csr_array

    steps, width = csr_array(other.matrix() - own.matrix()).tocoo(), int(columns.max()) + 1
    keys, places = np.unique(steps.row.astype(np.int64) * width + columns[steps.col], return_inverse=True)
    origins, changed = np.divmod(keys, width)
    rows = own.take(origins)
    matrix = rows.matrix() + csr_array((steps.data, (places, steps.col)), (len(keys), own.n_features))
    if not own.sparse:
        return replace(rows, values=np.ascontiguousarray(matrix)), origins, changed
    mixed = Chunk(matrix.data, matrix.indices, matrix.indptr.astype(np.int64), own.n_features)
    return mixed, origins, changed
