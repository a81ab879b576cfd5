"""How many threads share one fit's sweep, and which columns they exchange on the way. See `_core/team.pyx`.

A column's coupling is the number of times over that a sweep's rows would correct an error in it, if none saw
the others' steps. Lanes must exchange it about that often.
"""

from functools import partial
from typing import Any

import numpy as np

from ..._core.dcd import Descent
from ..._core.rows import Window
from ..._core.team import Team
from ...data.chunk import Array
from ...system.threads import in_parallel
from ..problem import Problem
from .proximal import row_stiffness

FEWEST_TIERS = 5  # for 32 segments, as the two scalars need. The proximal terms keep couplings below 25
MOST_CLASH = 0.3  # of the progress; with more, the sweeps that are lost outweigh the threads
MOST_COUPLING = 0.5  # between two exchanges of two lanes


class Lanes:
    """What a fit keeps between its shared sweeps."""

    def __init__(self, problem: Problem, inverse: Array):
        design, stiffness = problem.design, row_stiffness(problem)
        # Each column's part of a typical row's squared norm, and of the coupling that one row adds.
        norms = design.variances * inverse / (design.scaling.multiplier**2 + (inverse == 0))
        self._couplings = (norms * (stiffness / (1 + stiffness * norms.sum()))).astype("f4")
        self._copies = np.empty((0, len(inverse)))

    def sweep(
        self, descent: Descent, window: Window, order: Array, count: int, threads: int, **limits: Any
    ) -> dict[str, Any]:
        """As `_core.dcd.sweep`, on `count` lanes. It gives `most_lanes` if they are too many."""
        if count != len(self._copies):
            self._copies = np.empty((count, len(self._couplings)))
            self._tiers = _tiers(self._couplings * (len(order) * (count / 2) ** 0.5 / MOST_COUPLING))
        team = Team(descent, window, order, self._copies, *self._tiers, **limits)
        in_parallel([partial(team.work, lane) for lane in range(count)], threads)
        done, clash = team.result()
        if clash > MOST_CLASH:  # it grows as count - 1
            done["most_lanes"] = 1 + int((count - 1) * MOST_CLASH / clash)
        return done


def _tiers(exchanges: Array) -> tuple[Array, Array]:
    """The columns that need more than one exchange in a sweep, by tier, and where each tier ends."""
    hot = np.flatnonzero(exchanges > 1)
    halvings = np.ceil(np.log2(exchanges[hot])).astype(np.int8)
    count = halvings.max(initial=FEWEST_TIERS)
    tiers = count - halvings
    return hot[np.argsort(tiers, kind="stable")], np.cumsum(np.bincount(tiers, minlength=count))
