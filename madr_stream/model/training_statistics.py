"""What a model keeps of its training data so that `partial_fit` can go on from it: statistics, never rows."""

from dataclasses import dataclass, replace

import numpy as np

from ..data import Schema
from ..data.chunk import Array, Chunk
from ..errors import DataError
from ..features.moments import Moments
from ..solvers.design import Gram
from .importance import overlaps
from .model import Model

MOST_CORRELATED = 256  # columns; the square of more would make a model large
FEWEST_CORRELATED = 20  # non-zeros; the correlations of a rarer column would spell out its rows
NOISE_ROWS = 256


@dataclass(frozen=True)
class TrainingStatistics:
    columns: Moments
    target: Moments
    noise: float  # the residuals' root mean square
    correlation: Array | None = None
    overlaps: Array | None = None  # for the columns' importances

    @classmethod
    def of(
        cls, model: Model, columns: Moments, target: Moments, sample: Chunk, gram: Gram | None
    ) -> "TrainingStatistics":
        """`sample` is in order of priority."""
        noise = 0.0
        if not model.by_target:
            rows = replace(sample.head(NOISE_ROWS), dropped=None)
            noise = float(np.linalg.norm(rows.y - model.predict_chunk(rows))) / rows.n_rows**0.5
        statistics = cls(columns, target, noise, overlaps=overlaps(model, sample))
        if gram is None or model.features.kernel or len(columns.mean) > MOST_CORRELATED:
            return statistics
        squares = gram.scatter.diagonal()
        common = (columns.density * gram.n_rows >= FEWEST_CORRELATED) & (squares > 0)
        factors = common / np.sqrt(np.where(common, squares, 1))
        correlation = gram.scatter * factors * factors[:, None]
        np.fill_diagonal(correlation, 1)
        return replace(statistics, correlation=correlation)

    def attached_to(self, model: Model) -> Model:
        columns, target = self.columns, self.target
        mean, deviation = columns.mean, np.sqrt(columns.variance) * columns.varies
        single = len(mean) > MOST_CORRELATED and _single_precision_holds(mean, deviation)
        arrays = {
            "columns": np.array([mean, deviation, columns.density], np.float32 if single else np.float64),
            "target": np.array([target.weight, target.mean[0], target.variance[0] ** 0.5, self.noise]),
        }
        if model.by_target:  # only `partial_fit` reads it
            del arrays["target"]
        if self.correlation is not None:
            arrays["correlation"] = self.correlation.astype(np.float32)
        if self.overlaps is not None:
            arrays["overlaps"] = self.overlaps
        return replace(model, schema=with_fills(model.schema, columns), extras=model.extras | arrays)

    @classmethod
    def read(cls, model: Model) -> "TrainingStatistics":
        d, extras = model.schema.n_features, model.extras
        shapes = {"columns": (3, d), "target": (4,)}
        if "correlation" in extras:
            shapes["correlation"] = d, d
        if any(np.shape(extras.get(name, ())) != shape for name, shape in shapes.items()):
            raise DataError("this model lacks the statistics that partial_fit needs to go on from it")
        weight, y_mean, y_deviation, noise = extras["target"].tolist()
        mean, deviation, density = extras["columns"].astype(np.float64)
        return cls(
            Moments(weight, mean, weight * deviation**2, weight * density),
            Moments(weight, *np.array([[y_mean], [weight * y_deviation**2], [weight]])),
            noise,
            extras.get("correlation"),
            extras.get("overlaps"),
        )

    def covariance(self) -> Array:
        if self.correlation is None:
            return np.diag(self.columns.variance)
        root = self.covariance_root()
        return root @ root.T

    def covariance_root(self) -> Array:
        """R with R R' the covariance. Rounding may have made the stored correlations indefinite."""
        assert self.correlation is not None
        values, vectors = np.linalg.eigh(self.correlation.astype(np.float64))
        return np.sqrt(self.columns.variance)[:, None] * vectors * np.sqrt(np.maximum(values, 0))


def with_fills(schema: Schema, columns: Moments) -> Schema:
    """A matrix whose gaps were filled gets the columns' means for later gaps."""
    if schema.fills is None or schema.encoder:
        return schema
    return replace(schema, fills=tuple(columns.mean.tolist()))


def _single_precision_holds(mean: Array, deviation: Array) -> bool:
    in_range = deviation.max() < 1e30 and not ((deviation > 0) & (deviation <= 1e-30)).any()
    return bool(in_range and (np.abs(mean) <= 1e3 * deviation).all())
