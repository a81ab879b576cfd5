"""What the primal solver keeps from one pass to the next."""

import math
from dataclasses import dataclass, field

from ...data.chunk import Array
from .lbfgs import LbfgsState

FAST_RATE = 4  # an iteration that cuts the gap by less than this factor is slow
STALLED_ITERATIONS = 100


@dataclass(frozen=True)
class Trial:
    """A point to evaluate, and how it was found."""

    theta: Array
    failed_step: Array | None = None  # the rows that it moved most join the active set
    exact: bool = False  # whether the true objective decides on it, or the smoothed one
    distance: float = 0.0  # how far a quasi-Newton step moved the predictions


@dataclass
class PrimalState:
    trial: Trial  # the next to be evaluated
    lbfgs: LbfgsState
    n_active: int  # the distinct rows wanted for the active set
    smoothing: float
    first_curvature: float
    gaps: list[float] = field(default_factory=list)  # relative, and above one while the bound is negative
    objectives: list[float] = field(default_factory=list)
    trust_radius: float = math.inf  # the longest step allowed
    since_active_set: int = 0  # passes
    since_gram: int = 0
    floor_gradient: Array | None = None  # the rows times the duals of the constraint width >= 0
    distinct_share: float = 1.0  # of the rows that DCD last had: it merges equal ones
    newton: bool = False  # whether steps use the exact Hessian
    starts_coarse: bool = False  # whether the first step is in a block's columns alone, until that is over
    bound_lag: float = 1.0  # by which the gaps from passes for the bound have exceeded their forecasts
    rough: bool = (
        False  # whether passes take kernel values in float32. Those prove nothing, and certify nothing
    )

    @property
    def rate(self) -> float:
        """The factor by which the last iteration cut the gap."""
        return self.gaps[-2] / max(self.gaps[-1], 1e-300) if len(self.gaps) > 1 else math.inf

    @property
    def fall_ratio(self) -> float:
        """The objective's last fall over the one before it, or 1 unless both fell, and less each time."""
        first, second, third = [0.0, 0.0, 0.0, *self.objectives][-3:]
        return (second - third) / (first - second) if 0 < second - third < first - second else 1.0

    def iterations_left(self, tol: float) -> float:
        """At the linear rate of the last few, or none before there is a rate."""
        gaps = self.gaps[-4:]
        if len(gaps) < 2 or gaps[-1] <= tol:
            return 0.0
        pace = math.log(max(gaps[0], tol) / gaps[-1]) / (len(gaps) - 1)
        return math.log(gaps[-1] / tol) / pace if pace > 0 else math.inf

    def stalled(self, tol: float) -> bool:
        """Whether neither the gap nor the objective has fallen much in many iterations."""
        gaps, objectives = self.gaps, self.objectives
        many = STALLED_ITERATIONS * (3 if self.newton else 1)  # Newton steps begin afresh, from smooth hinges
        if len(gaps) <= many or min(gaps[-many:]) < 0.9 * min(gaps[:-many]):
            return False
        return objectives[-1] > (1 - tol / 10) * objectives[-many]
