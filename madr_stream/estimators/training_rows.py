"""From a data set to the passes that a fit or a search sees."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from ..data import Dataset, Schema
from ..data.encoding.expansion import TermExpansion
from ..fit.settings import FitSettings
from ..model.log_target import choose_link
from ..model.model import LogLink
from ..passes.cluster import open_passes
from ..passes.local import OnRows, Passes
from ..search.splits import BlockRows, Blocks
from ..system.resources import Resources
from .effects import FEWEST_ROWS, with_effects


@dataclass(frozen=True)
class TrainingRows:
    compact: bool = False  # whether a table gets the few dense features that suit a kernel
    effects: bool = True  # whether those may be its levels' effects on the target
    selection: BlockRows | None = None  # if rows are held out: all the others
    n_held: int = 0
    blocks: Blocks | None = None  # of the selection, if it goes by groups or by time
    keyed: bool = False  # whether a table gets the variables of splines, in place of `compact`

    def for_kernel(self, kernel: str) -> "TrainingRows":
        keyed = kernel == "spline"
        return replace(self, compact=not keyed and (self.compact or kernel != "linear"), keyed=keyed)

    @contextmanager
    def passes(
        self,
        dataset: Dataset,
        resources: Resources,
        settings: FitSettings,
        on_rows: OnRows,
        search: bool = False,
    ) -> Iterator[tuple[Passes, Schema, LogLink | None]]:
        """The passes, the schema of their features, and the link if their targets are logarithms."""
        if self.compact:
            dataset = dataset.compact(
                self.effects and dataset.n_targets == 1 and dataset.n_rows - self.n_held >= FEWEST_ROWS
            )
        if self.keyed and (encoder := dataset.schema.encoder):
            encoder = encoder.keyed()
            dataset = dataset.viewed(TermExpansion(encoder), dataset.schema.with_encoder(encoder))
        if self.selection:
            dataset = copy.copy(dataset)
            dataset.has_weights = True
        schema, link = dataset.schema, None
        with open_passes(dataset, resources, on_rows) as passes:
            if self.selection:
                passes = passes.viewed(self.selection.view)
            if settings.parameters["log_target"]:
                passes = passes.viewed((link := choose_link(passes)).logs)
            if self.compact and schema.encoder and schema.encoder.effect_sizes():
                passes, schema = with_effects(passes, schema, settings, search)
            yield passes, schema, link


ALL_ROWS = TrainingRows()
