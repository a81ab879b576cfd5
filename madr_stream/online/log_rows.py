"""What a stream keeps so that its predictions of a logarithmic target add up."""

from dataclasses import dataclass, replace

import numpy as np

from ..data import Chunk
from ..model.log_target import balanced, choose_link, negative_target
from ..model.model import LogLink, Model
from ..system.resources import Resources
from .digest import Reservoir, passes_over

MOST_ROWS, MEMORY_SHARE = 32_768, 1 / 64
WILD_DEVIATIONS = 6  # above the mean logarithm of the positive targets


@dataclass(frozen=True)
class LogRows:
    start: LogLink  # of the model that the stream goes on from, or else of its first rows
    reservoir: Reservoir = Reservoir()

    @classmethod
    def of(cls, first: Chunk, resources: Resources) -> "LogRows":
        with passes_over([replace(first, start=0)], resources) as passes:
            return cls(choose_link(passes))

    def with_rows(self, chunk: Chunk, seed: int, resources: Resources) -> tuple["LogRows", Chunk]:
        """Also gives the rows with logarithms for their targets."""
        require_amounts(chunk)
        chunk, size = self.start.logs(chunk), MEMORY_SHARE * resources.memory * chunk.n_rows / chunk.nbytes
        reservoir = self.reservoir.offered([chunk], int(min(MOST_ROWS, size + 1)), seed)
        if len(reservoir.parts) > 256:
            reservoir = replace(reservoir, parts=(reservoir.sample,))
        return replace(self, reservoir=reservoir), chunk

    def link(self, model: Model, resources: Resources) -> LogLink:
        """For this model of the logarithms. The earlier rows are taken to need the factor that they did."""
        if not self.reservoir.parts:
            return self.start
        rows, old = self.reservoir.sample.weighted(None), self.start
        logs = np.asarray(rows.y)
        positive = logs[logs > np.log(old.floor)]
        if model.summary.skipped and len(positive):
            tame = logs <= positive.mean() + WILD_DEVIATIONS * positive.std()
            rows = replace(rows, weights=rows.row_weights() * tame)
        with passes_over([rows], resources) as passes:
            new = balanced(model, old, passes)
        total = old.total + new.total
        sizes = old.total / old.factor + new.total / new.factor
        return replace(new, factor=total / sizes, total=total) if total else new


def require_amounts(chunk: Chunk) -> None:
    y = np.where(chunk.row_weights() > 0, np.asarray(chunk.y), 0)
    if y[row := int(np.argmax(y < 0))] < 0:
        raise negative_target(f"row {chunk.start + row:,} (counting from 0)", y[row])
