"""The digest of rows with few enough features for a Gram matrix.

The squared loss comes from exact running sums, so it does not depend on the order of the rows, and follows
any later scaling. Only the hinge loss is estimated, from the reservoir.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from ..automatic.choice import USUAL_PENALTY, effective_rows, summed_evidence
from ..data import Chunk, Schema
from ..data.chunk import Array
from ..features.gram import GramJob
from ..features.mapping import FeatureMap
from ..features.moments import Moments
from ..features.scaling import Scaling
from ..features.spline_growth import Embedding
from ..fit.data_statistics import DataStatistics
from ..fit.kernel_choice import kernel_and_origins
from ..fit.loop import solve
from ..fit.prepare import Prepared, make_design
from ..fit.settings import FitSettings
from ..fit.units import assemble
from ..model.model import Model
from ..model.training_statistics import TrainingStatistics
from ..passes.local import Passes
from ..plan import costs, memory
from ..plan.choice import PLENTY_OF_ROWS
from ..plan.planner import SolverSettings
from ..plan.shape import Shape
from ..solvers.design import Design
from ..solvers.state import SolverState
from ..system.resources import Resources
from .amended import GramProblem
from .digest import SOLVER_SAMPLE_ROWS, TRACKER_SAMPLE_ROWS, Digest, head, padded_moments, passes_over
from .stand_ins import synthetic_rows

MOST_COLUMNS = 1024
FEWEST_KEPT, KEPT_PER_FEATURE = 16384, 32  # rows in the reservoir
MOST_PASSES = 200


def gram_fits(schema: Schema, settings: FitSettings, resources: Resources) -> bool:
    d = schema.n_features
    return settings.features.kernel != "linear" or (
        d <= MOST_COLUMNS and memory.has_room_for_squares(d, resources)
    )


@dataclass(frozen=True, eq=False)
class Basis:
    """The feature map and the origin in which the Gram matrix is accumulated."""

    features: FeatureMap
    scaling: Scaling | None  # whitens kernel values
    origin: Array  # of the features and the target
    columns: Moments  # of the rows that it was chosen for
    target: Moments
    n_rows: int

    @classmethod
    def of(cls, features: FeatureMap, digest: Digest, y_origin: float, sparse: bool, threads: int) -> "Basis":
        columns, chosen_for = digest.columns, (digest.columns, digest.target, digest.n_rows)
        if features.kernel is None:
            # Sparse products skip zeros, so they cannot be centred.
            at_zero = (
                sparse
                and columns.density.mean() < costs.DENSEST_SPARSE_PRODUCTS
                and FeatureMap.of(columns).offsets is None
            )
            return cls(FeatureMap(), None, np.append(columns.mean * (not at_zero), y_origin), *chosen_for)
        factor = features.kernel.factor(threads)
        mean = factor @ factor.mean(axis=0)  # of the landmarks' kernel values
        return cls(features, Scaling.whitening(factor, threads), np.append(mean, y_origin), *chosen_for)

    def job(self, shape: Shape) -> GramJob:
        kernel = self.features.kernel
        sparse = shape.sparse and kernel is None and not self.origin[:-1].any()
        cost = costs.gram_row_ns(shape.with_landmarks(kernel.landmarks.n_rows if kernel else 0))
        whitener = self.scaling.whitener if self.scaling else None
        return GramJob(
            self.features, None, np.array([[0, shape.n_rows]]), self.origin, whitener, sparse, cost
        )

    def suits(self, digest: Digest, n_components: int) -> bool:
        """False if the rows have drifted so far that a kernel needs new landmarks and scaling."""
        if self.features.kernel is None:
            return True
        old, new = self.columns, digest.columns
        varies = new.varies
        ignored = varies & (self.features.kernel.multiplier == 0)
        if digest.n_rows > 2 * self.n_rows and (self.n_rows < n_components or ignored.any()):
            return False
        if (digest.target.mean - self.target.mean) ** 2 > 0.1 * digest.target.variance:
            return False
        # In the units of scale="auto", where a column's variance is its density.
        change = (np.abs(new.variance - old.variance) + (new.mean - old.mean) ** 2)[varies]
        moved = change * new.density[varies] > 0.5 * new.variance[varies]
        return not moved.any() and new.density[ignored].sum() <= 0.01 * new.density.sum()


@dataclass(frozen=True, eq=False)
class GramDigest(Digest):
    basis: Basis | None = None
    products: Array | None = None  # upper triangle of sum s z z', for z = ((phi(x), y - base(x)) - origin, 1)
    base_weight: float = 0.0  # of the rows that the base was fitted to

    @staticmethod
    def capacity(row_bytes: float, schema: Schema, settings: FitSettings, resources: Resources) -> int:
        linear, landmarks = settings.features.kernel == "linear", settings.features.n_components
        size, least = (schema.n_features, 64) if linear else (landmarks, landmarks)
        fitting = resources.memory / (16 * (row_bytes + 24))
        return int(max(min(max(FEWEST_KEPT, KEPT_PER_FEATURE * size), fitting), least))

    @classmethod
    def from_model(cls, fitted: Model, settings: FitSettings, resources: Resources) -> Self:
        statistics, seed = TrainingStatistics.read(fitted), settings.features.seed
        columns, weight = statistics.columns, statistics.target.weight
        rows = synthetic_rows(fitted, statistics, resources.memory / 64, seed)
        digest = cls(fitted.schema, columns, statistics.target, fitted.summary.rows, base=fitted)
        basis = Basis.of(fitted.features, digest, 0.0, rows.sparse, resources.threads)
        digest = replace(digest, basis=basis)
        if fitted.features.kernel:
            products = digest._products_of([rows], resources)
            # Landmarks understate the curvature between them, and a weak penalty would not make up for it.
            usual = weight / fitted.summary.rows
            products[np.diag_indices(len(products) - 2)] += USUAL_PENALTY * max(
                usual - 1 / fitted.summary.factors[0], 0
            )
        else:
            mean = np.append(columns.mean - basis.origin[:-1], [0.0, 1.0])
            products = np.outer(mean, mean)
            products[:-2, :-2] += statistics.covariance()
            products[-2, -2] = statistics.noise**2
            products = weight * np.triu(products)
        reservoir = digest.reservoir.offered([rows], rows.n_rows, seed)
        return replace(digest, reservoir=reservoir, products=products, base_weight=weight)

    @classmethod
    def of_rows(
        cls,
        fitted: Model,
        rows: Chunk,
        moments: tuple[Moments, Moments],
        settings: FitSettings,
        resources: Resources,
    ) -> Self:
        """The digest of these rows in the features of their fit, with a small reservoir."""
        digest = cls.empty(fitted.schema).with_rows(
            [rows], moments, TRACKER_SAMPLE_ROWS, settings.features.seed
        )
        digest = replace(digest, basis=Basis.of(fitted.features, digest, 0.0, rows.sparse, resources.threads))
        return replace(digest, products=digest._products_of([rows], resources))

    def absorbed(
        self,
        chunks: Sequence[Chunk],
        moments: tuple[Moments, Moments],
        settings: FitSettings,
        resources: Resources,
    ) -> Self:
        with passes_over(chunks, resources) as passes:
            size = self.capacity(passes.shape.row_bytes, self.schema, settings, resources)
        new = self.with_rows(chunks, moments, size, settings.features.seed)
        if self.basis is None or not self.basis.suits(new, settings.features.n_components):
            # The old sums are in another basis, so they are estimated again from the reservoir.
            shape = replace(passes.shape, n_rows=new.n_rows)
            memory.require_memory(settings.features.shape(shape), resources)
            basis = new._chosen_basis(settings, shape.sparse, resources)
            new = replace(new, basis=basis, products=None, base=None, base_weight=0.0)
            chunks = [self.sample_rows(), *chunks] if self.n_rows else chunks
        products = new._products_of(chunks, resources)
        return replace(new, products=products if new.products is None else products + new.products)

    def embedded(self, embedding: Embedding) -> Self:
        basis, products, size = self.basis, self.products, len(embedding.origins)
        assert basis is not None and products is not None
        places = np.append(embedding.places, [size, size + 1])
        wider = np.zeros((size + 2, size + 2))
        wider[np.ix_(places, places)] = products
        origin = np.append(embedding.padded(basis.origin[:-1]), basis.origin[-1])
        basis = replace(basis, origin=origin, columns=padded_moments(basis.columns, embedding))
        return replace(super().embedded(embedding), basis=basis, products=wider)

    def model(self, settings: FitSettings, resources: Resources) -> Model:
        sample, rows = self.reservoir.sample, self.residuals(self.sample_rows())
        assert self.basis is not None
        # The gap is relative to the objective of all rows, so tol shrinks with the new rows' share of it.
        tol = settings.solver.tol * max(1 - self.base_weight / self.target.weight, 1e-3)
        with passes_over([rows], resources) as passes:
            design = self._design(passes, self.residuals(head(sample, SOLVER_SAMPLE_ROWS)), settings)
            settings = self._given(settings, design)
            shift = self.penalty_shift(
                self.basis.columns, self.columns, settings.features.scale, design.scaling
            )
            problems = [GramProblem(design, loss, shift) for loss in settings.losses]
            states = [SolverState() for _ in problems]
            solve(passes, problems, states, SolverSettings("primal", tol, MOST_PASSES))
            prepared = Prepared(passes, [design], design.features)
            model = self.corrected(assemble(settings, self.schema, prepared, problems, states))
        gram = design.gram and replace(design.gram, n_rows=self.n_rows)
        return TrainingStatistics.of(model, self.columns, self.target, sample.rows, gram).attached_to(model)

    def _given(self, settings: FitSettings, design: Design) -> FitSettings:
        """The sums choose the strength anew each time. A fitted model's can only rise, and only once its
        rows are outweighed, since the sums are then of a correction to it."""
        if self.base is not None and self.target.weight < 2 * self.base_weight:
            return settings.resumed(self.base)
        n_rows = effective_rows(design, self.reservoir.sample.rows.slice(0, design.sample.n_rows))
        choice = settings.choose(
            partial(summed_evidence, design, n_rows, n_rows >= PLENTY_OF_ROWS * design.size)
        )
        return settings.given(choice) if self.base is None else settings.resumed(self.base, choice.strength)

    def _chosen_basis(self, settings: FitSettings, sparse: bool, resources: Resources) -> Basis:
        features, threads = FeatureMap.of(self.columns), resources.threads
        if settings.features.kernel != "linear":
            statistics = DataStatistics([None], [(self.columns, self.target)], self.reservoir.sample)
            kernel = kernel_and_origins(statistics, settings.features, features, resources)[0]
            features = replace(features, kernel=kernel.independent(threads)[0])
        return Basis.of(features, self, float(self.target.mean[0]), sparse, threads)

    def _products_of(self, chunks: Sequence[Chunk], resources: Resources) -> Array:
        assert self.basis is not None
        with passes_over(chunks, resources) as passes:
            return passes.viewed(self.residuals).run([self.basis.job(passes.shape)])[0]

    def _design(self, passes: Passes, sample: Chunk, settings: FitSettings) -> Design:
        """The reservoir's rows, with the moments and the Gram matrix of all rows."""
        basis, products = self.basis, self.products
        assert basis is not None and products is not None
        if basis.scaling is None:
            features, columns = FeatureMap.of(self.columns), self.columns
            scaling = features.scaling(settings.features.scale, self.columns, self.target)
        else:
            features, columns = basis.features, None
            scaling = basis.scaling.with_target(settings.features.scale, self.target)
        if self.base is not None:
            scaling = replace(scaling, y_centre=0.0)
        total, weight = products[-2:, -1]
        mean, scatter = basis.origin[-1:] + total / weight, max(products[-2, -2] - total**2 / weight, 0)
        target = replace(self.target, mean=mean, scatter=np.array([scatter]))
        design = make_design(passes, features, scaling, columns, target, sample, settings.features.seed)
        design.take_sums(basis.job(passes.shape), products.copy())
        design.set_mean(design.stored_mean, exact=True)
        return design
