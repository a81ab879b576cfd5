"""The plans of one fit, as it learns its landmarks' rank and its loss."""

from dataclasses import dataclass, field, replace

from ..objective import Loss
from ..plan.planner import Plan, make_plan
from ..plan.shape import Shape
from ..system.resources import Resources
from .settings import FitSettings


@dataclass(frozen=True)
class Planner:
    shape: Shape
    settings: FitSettings
    resources: Resources
    given: Plan | None = None  # stands in for every plan
    _plans: dict[tuple[object, ...], Plan] = field(default_factory=dict)

    def first(self) -> Plan:
        """It refuses what cannot fit, and so comes before any pass."""
        return self._made(self.settings.losses, 0, False, 0, None)

    def of_rank(self, rank: int, n_empty: int = 0) -> Plan:
        """For so many independent landmarks, or all if 0, and with `n_empty` more columns."""
        return self.given or self._made(self.settings.losses, n_empty, False, rank, None)

    def final(self, *losses: Loss, warm: bool, rank: int, by_falkon: bool) -> Plan:
        """For the chosen losses, on features that are prepared."""
        return self.given or self._made(losses, 0, warm, rank, by_falkon)

    def _made(
        self, losses: tuple[Loss, ...], n_empty: int, warm: bool, rank: int, by_falkon: bool | None
    ) -> Plan:
        if (key := (losses, n_empty, warm, rank, by_falkon)) not in self._plans:
            shape, solver = (
                replace(self.shape, n_columns=self.shape.n_columns + n_empty),
                self.settings.solver,
            )
            self._plans[key] = make_plan(shape, losses, solver, self.resources, warm, rank, by_falkon)
        return self._plans[key]
