"""Whether a pilot goes before the first pass, so that this pass can certify a model, and how large it is."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from ..objective import Loss
from ..system.resources import MB, Resources
from .choice import COUNTLESS_ROWS
from .planner import Plan
from .shape import Shape

# The least data that repays the rounds' overhead: if it stays in memory, and if each pass must read it.
LEAST_HELD_BYTES, LEAST_READ_BYTES = 384 * MB, 64 * MB
STRATUM_BYTES, FEWEST_STRATA, MOST_STRATA = 40 * MB, 32, 256
GAP_SHARE = 0.47  # of `tol`, that the pilot's chance errors are expected to use
# Real rows are neither independent nor of equal leverage, so a pilot that is cheap is made larger.
SAFETY, CHEAP_SHARE = 8, 0.1
MOST_SHARE = 0.46  # beyond this, no large round is read again
LARGEST_SHARE = 0.75  # a pilot that needs more takes all rows
PILOT_ROUNDS = (1 / 32, 3 / 32, 8 / 32, 20 / 32)  # as shares of the pilot
GROWTH = 1.4  # of the rows seen, in each later round
MOST_LATER_ROUNDS = 4
FIRST_ROWS = 100  # for each feature, in the first round


@dataclass(frozen=True)
class PilotPlan:
    shares: tuple[float, ...]  # of the rows, in each round
    n_rounds: int  # the first so many are the pilot's
    n_gram_rounds: int  # and the first so many of those give the Gram matrix
    n_strata: int
    spare: float  # the share of the rows that the pilot may spend on reading rounds again

    def describe(self) -> dict[str, Any]:
        share = round(sum(self.shares[: self.n_rounds]), 4)
        return {"share": share, "rounds": len(self.shares), "strata": self.n_strata}


def plan_pilot(shape: Shape, losses: tuple[Loss, ...], plan: Plan, resources: Resources) -> PilotPlan | None:
    """For one linear model with squares, on many dense rows in this process.

    Nothing here depends on the loss's strength or mix, so values that were chosen give the same plan.
    """
    held_least = LEAST_HELD_BYTES * max(resources.threads / 2, 1)  # the rounds' overhead is serial
    least = held_least if shape.nbytes <= resources.data_bytes else LEAST_READ_BYTES
    tall = shape.nbytes >= least and shape.n_rows >= COUNTLESS_ROWS * shape.n_features
    plain = not (shape.sparse or shape.n_landmarks or shape.n_shards)
    curved = len(losses) == 1 and losses[0].curvature > 0 and losses[0].n_functions == 1
    by_gram = all(stage.preconditioner == "gram" for stage in plan.stages)
    if not (tall and plain and curved and by_gram and plan.settings.solver == "dcd") or plan.settings.settled:
        return None
    share = _share(shape, plan.settings.tol)
    # A large pilot has little time left for a Gram matrix, and a small one needs it the more.
    gram_share = min(CHEAP_SHARE / share, 1) ** 1.5 * plan.gram_rows / shape.n_rows
    fewest = min(FIRST_ROWS * shape.n_features, plan.gram_rows, share * shape.n_rows / 4) / shape.n_rows
    first = max(min(PILOT_ROUNDS[0] * share, gram_share), fewest)
    if share > MOST_SHARE:  # with so few rows, the Hessian's error would outweigh the pilot's own
        first = max(first, min(plan.gram_rows / shape.n_rows, share / 8))
    shares = [first, *((share - first) * each / sum(PILOT_ROUNDS[1:]) for each in PILOT_ROUNDS[1:])]
    n_gram_rounds = max(bisect_right(list(accumulate(shares)), gram_share), 1)
    n_later = min(math.ceil(math.log(1 / share, GROWTH)), MOST_LATER_ROUNDS)
    shares += [share ** (k / n_later) - share ** ((k + 1) / n_later) for k in reversed(range(n_later))]
    spare = min(max(MOST_SHARE - share, first), 2 * share)
    n_strata = min(max(shape.nbytes / STRATUM_BYTES, FEWEST_STRATA, resources.threads), MOST_STRATA)
    return PilotPlan(tuple(shares), len(PILOT_ROUNDS), n_gram_rounds, 2 * round(n_strata / 2), spare)


def expected_gap(shape: Shape, share: float) -> float:
    """Of a pilot with this share p of n independent rows.

    Once a share t is seen, the estimate of the optimum moves by the relative excess (d / n) dt / t^2, and the
    duals of the 1 - t + p rows that are still to be read must make up for it. This is the integral over t.
    """
    whole = 1 + share
    integral = (1 / share - 1) / whole + 2 * math.log(1 / share) / whole**2
    return (shape.n_features + 2) / shape.n_rows * integral


def _share(shape: Shape, tol: float) -> float:
    share = 1.0
    while expected_gap(shape, 0.98 * share) <= GAP_SHARE * tol and share > 1e-3:
        share *= 0.98
    share = max(share, min(SAFETY * share, CHEAP_SHARE), 4 * FIRST_ROWS * shape.n_features / shape.n_rows)
    return share if share < LARGEST_SHARE else 1.0
