"""The rows of a search, in the form that each kind of model gives a table.

One form is screened. The others take its rows and its keys, so that all have the same folds.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from operator import add
from typing import Any

import numpy as np

from ..data import Chunk, Dataset, Schema
from ..data.chunk import Array
from ..fit.calibration import HoldOut
from ..fit.groups import Group, in_groups
from ..fit.screening import screen
from ..fit.settings import FeatureSettings, FitSettings
from ..model.model import LogLink
from ..passes.jobs import Broadcast, selected
from ..passes.local import OnRows, Passes
from ..plan.planner import make_plan
from ..plan.targets import targets_in_group
from ..search.fold_fits import OnFits
from ..search.folds import Fold
from ..search.scores import METRICS
from ..search.splines import SplineSearch
from ..search.validation import Validation, cross_validate, leave_one_out_validate
from ..system.resources import Resources
from .training_rows import TrainingRows

MEMORY_PER_ROW = 4  # so that the rows' keys and flags take at most a quarter of the memory


@dataclass(frozen=True, eq=False)
class _RowTable(Broadcast):
    """As a view of the rows, it gives them these keys, and takes all weight from those that are not used."""

    keys: Array | None
    used: Array | None

    def __call__(self, chunk: Chunk) -> Chunk:
        rows = slice(chunk.start, chunk.start + chunk.n_rows)
        weights = chunk.weights if self.used is None else chunk.row_weights() * self.used[rows]
        return replace(chunk, weights=weights, keys=None if self.keys is None else self.keys[rows])


@dataclass(frozen=True)
class _WithKeys(TrainingRows):
    """Training rows that take the keys of another form of the table."""

    table: _RowTable = _RowTable(None, None)

    @contextmanager
    def passes(self, *given: Any, **named: Any) -> Iterator[tuple[Passes, Schema, LogLink | None]]:
        with super().passes(*given, **named) as (passes, schema, link):
            yield passes.viewed(self.table), schema, link


class GroupRows:
    """The rows of one target, or of a group of them, without the wild rows and the calibration rows."""

    def __init__(
        self,
        dataset: Dataset,
        resources: Resources,
        rows: TrainingRows,
        settings: FitSettings,
        features: Sequence[FeatureSettings],
        dealt: bool,
        on_rows: OnRows,
        exits: ExitStack,
        group: Group | None,
    ):
        # Rows that are set aside for the levels' effects would give a fold its own groups, or its future.
        self._rows, self._is_table = replace(rows, effects=dealt), dataset.schema.encoder is not None
        forms = {self._form(each.kernel): None for each in features}
        self._first, *others = sorted(forms, key=lambda form: (form.compact, form.keyed), reverse=True)

        def opened(form: TrainingRows) -> tuple[Passes, Schema]:
            passes, schema, _ = exits.enter_context(form.passes(dataset, resources, settings, on_rows, True))
            return group.view(passes) if group else passes, schema

        passes, schema = opened(self._first)
        seed = settings.features.seed
        widest = max(
            features, key=lambda each: (each.kernel == "spline", each.shape(passes.shape).n_features)
        )
        training = HoldOut.for_fit(passes.n_rows, settings)
        settings = replace(settings, features=replace(widest, seed=seed))
        screened = screen(passes, settings, training, splits=dealt or training is not None)
        self.statistics, self.has_copies = screened.statistics, screened.grouped
        passes = screened.passes.viewed(partial(selected, selection=training))
        self._table = _table_of(passes) if others else _RowTable(None, None)
        self._forms = {self._first: (passes if dealt else passes.viewed(partial(replace, keys=None)), schema)}
        table = self._table if dealt else replace(self._table, keys=None)
        for form in others:
            passes, schema = opened(form)
            self._forms[form] = passes.viewed(table), schema

    def of(self, kernel: str) -> tuple[Passes, Schema]:
        return self._forms[self._form(kernel)]

    @cached_property
    def splines(self) -> SplineSearch:
        return SplineSearch(*self.of("spline"))

    def validate(
        self, candidates: Sequence[FitSettings], folds: Sequence[Fold], on_fits: OnFits
    ) -> Validation:
        """Without folds, by the leave-one-out estimate."""
        alike, results = defaultdict(list), []
        for number, each in enumerate(candidates):
            own_splines = each.features if each.features.kernel == "spline" else None
            alike[self._form(each.features.kernel), own_splines].append(number)
        for (form, own_splines), numbers in alike.items():
            (passes, schema), some = self._forms[form], [candidates[number] for number in numbers]
            if not folds:
                results.append(leave_one_out_validate(passes, schema, some, on_fits))
            elif own_splines:
                results.append(self.splines.validate(some, folds, on_fits))
            else:
                results.append(cross_validate(passes, some, folds, on_fits))
        found, order = reduce(add, results), np.argsort(np.concatenate(list(alike.values())))
        return Validation({name: each[order] for name, each in found.scores.items()}, found.finished[order])

    def as_searched(self, kernel: str) -> TrainingRows:
        """The rows for a final fit, such that it holds out the same calibration rows as the search."""
        if (form := self._form(kernel)) == self._first:
            return form
        return _WithKeys(**vars(form), table=replace(self._table, used=None))

    def _form(self, kernel: str) -> TrainingRows:
        return self._rows.for_kernel(kernel) if self._is_table else self._rows


class SearchRows:
    """Each group of targets has its own rows. If folds are `dealt` at random, they keep copies together."""

    def __init__(
        self,
        dataset: Dataset,
        resources: Resources,
        rows: TrainingRows,
        settings: FitSettings,
        features: Sequence[FeatureSettings],
        dealt: bool,
        on_rows: OnRows,
        exits: ExitStack,
    ):
        rows_of = partial(GroupRows, dataset, resources, rows, settings, features, dealt, on_rows, exits)
        self._groups: list[tuple[float, GroupRows]] = []  # with their shares of the targets
        if dataset.n_targets == 1:
            self._groups.append((1.0, rows_of(None)))
            return
        with rows.passes(dataset, resources, settings, lambda _: None, True) as (passes, schema, _):
            most = min(
                targets_in_group(
                    shape, resources, make_plan(shape, settings.losses, settings.solver, resources)
                )
                for shape in {each.shape(passes.shape) for each in features}
            )
            for group, found in in_groups(passes, schema, most, rows_of):
                if self._groups:
                    del found.statistics  # frees its sample
                self._groups.append((len(group.numbers) / dataset.n_targets, found))

    @property
    def first(self) -> GroupRows:
        """It stands for all where a grid is laid out."""
        return self._groups[0][1]

    def validate(
        self, candidates: Sequence[FitSettings], folds: Sequence[Fold], on_fits: OnFits
    ) -> Validation:
        """The scores are means over the targets."""

        def report(share: float, count: float) -> None:
            on_fits(count * share)

        found = [
            (share, rows.validate(candidates, folds, partial(report, share))) for share, rows in self._groups
        ]
        scores = {name: reduce(add, (share * each.scores[name] for share, each in found)) for name in METRICS}
        return Validation(scores, np.logical_and.reduce([each.finished for _, each in found]))


def _table_of(passes: Passes) -> _RowTable:
    n_rows, keys, start = passes.n_rows, None, 0
    used = np.empty(n_rows, bool)
    for part, part_keys in passes.map(_use_and_keys):
        if not start:
            size = MEMORY_PER_ROW * n_rows * (1 if part_keys is None else 9)
            passes.resources.require(size, f"a search of several kinds of model on {n_rows:,} rows")
            keys = None if part_keys is None else np.empty(n_rows, np.int64)
        used[rows := slice(start, start := start + len(part))] = part
        if keys is not None:
            keys[rows] = part_keys
    return _RowTable(keys, used)


def _use_and_keys(chunk: Chunk) -> tuple[Array, Array | None]:
    return chunk.row_weights() > 0, chunk.keys
