"""The state of one problem's solution, which each solver takes over from the last and a checkpoint saves."""

from collections.abc import Generator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Any

from ..data.chunk import Array
from ..passes.jobs import Aside, MapReduceJob, ShardJob, WindowJob
from .evaluation import Query
from .problem import Candidate

if TYPE_CHECKING:
    from .dual.solver import Duals, DualState
    from .primal.state import PrimalState

# A solver yields the pass that it needs next, and is sent the result. So solvers can share passes.
Steps = Generator[Query | MapReduceJob | tuple[Query, MapReduceJob] | WindowJob | ShardJob | Aside, Any, None]


class Stop(StrEnum):
    CERTIFIED = "certified"  # the duality gap is within tol
    MAX_PASSES = "max_passes"
    STALLED = "stalled"  # neither the gap nor the objective falls any more
    SETTLED = "settled"  # the predictions have stopped moving; no gap is claimed


@dataclass
class SolverState:
    theta: Array | None = None  # the best model so far, or a warm start
    objective: float | None = None  # of `theta`, over all rows
    lower_bound: float = 0.0  # on the optimum; no objective is negative
    passes: int = 0
    methods: list[str] = field(default_factory=list)  # that have run, in order
    stop: Stop | None = None
    share: float = 1.0  # of the objective, that `tol` is relative to: less than all if wild rows dominate it
    # What a solver needs to resume. At most one is set.
    primal: "PrimalState | None" = None
    dual: "DualState | None" = None
    inherited: "Duals | None" = None  # from another loss on the same rows, as a start for DCD

    @property
    def gap(self) -> float | None:
        if self.objective is None:
            return None
        return max(1 - self.lower_bound / self.objective, 0.0) if self.objective > 0 else 0.0

    def count_pass(self, method: str) -> None:
        self.passes += 1
        self.record(method)

    def record(self, method: str) -> None:
        if method not in self.methods:
            self.methods.append(method)

    def offer(self, candidate: Candidate) -> None:
        if self.objective is None or candidate.objective < self.objective:
            self.theta, self.objective = candidate.theta, candidate.objective
            if self._disproves(self.lower_bound):
                self.lower_bound = 0.0

    def raise_bound(self, bound: float) -> None:
        if bound > self.lower_bound and not self._disproves(bound):
            self.lower_bound = bound

    def _disproves(self, bound: float) -> bool:
        """A bound above a known objective comes from rounding, and must not pass for a gap of zero."""
        return self.objective is not None and bound > self.objective * (1 + 1e-11)

    def within(self, tol: float) -> bool:
        return self.gap is not None and bool(self.gap <= tol)
