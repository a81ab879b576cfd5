"""A stream keeps what a fit chose: the kind that won with `kernel="auto"`, the splines and their strength.

Its digests and trackers know neither. They see the settings of that kind, or a linear model of the splines'
features.
"""

from dataclasses import dataclass, replace

from ..automatic.wild import WildRows
from ..data import Chunk, Schema
from ..fit.settings import FitSettings
from ..fit.splines import Expanding, on_splines
from ..model.model import Model
from ..system.resources import Resources

EXPANDED_SHARE = 1 / 32  # of the memory
_STATISTICS = "columns", "target", "correlation", "overlaps"  # the extras that a digest gives


@dataclass(frozen=True, eq=False)
class Chosen:
    fitted: Model

    @classmethod
    def of(cls, fitted: Model | None) -> "Chosen | None":
        if fitted is None or not (fitted.splines or fitted.summary.kinds):
            return None
        extras = {name: each for name, each in fitted.extras.items() if name not in _STATISTICS}
        return cls(replace(fitted, extras=extras))

    @property
    def schema(self) -> Schema:
        splines = self.fitted.splines
        return Schema(splines.n_features) if splines else self.fitted.schema

    def settings(self, given: FitSettings) -> FitSettings:
        """The splines' scales are prior deviations, so the strength holds for any number of rows."""
        if self.fitted.splines:
            return replace(on_splines(given.resumed(self.fitted)), skips_wild=given.skips_wild)
        if given.features.kernel != "auto":
            return given
        return replace(given, features=replace(given.features, **self.fitted.summary.kinds[0]["parameters"]))

    def rows(self, chunk: Chunk) -> Chunk:
        return Expanding(self.fitted.splines)(chunk) if self.fitted.splines else chunk

    def most_rows(self, resources: Resources) -> int:
        """That may be expanded at once."""
        splines = self.fitted.splines
        return int(EXPANDED_SHARE * resources.memory / (8 * splines.width + 24)) + 1 if splines else 2**62

    def inner(self, model: Model) -> Model:
        return replace(model, schema=self.schema, splines=None)

    def outer(self, model: Model, given: FitSettings) -> Model:
        """The inverse of `inner`."""
        fitted, summary = self.fitted, replace(model.summary, kinds=self.fitted.summary.kinds)
        model = replace(model, summary=summary, extras=model.extras and fitted.extras | model.extras)
        if not fitted.splines:
            return model
        choice = given.resumed(fitted).choice
        summary = replace(summary, factors=(choice.strength, choice.tube))
        return replace(model, schema=fitted.schema, splines=fitted.splines, summary=summary)

    def in_variables(self, wild: WildRows) -> WildRows:
        """Of a line or the target."""
        if (splines := self.fitted.splines) is None:
            return wild
        if wild.column >= len(splines.lines):
            return replace(wild, column=splines.n_variables)
        line = splines.lines[wild.column]
        return replace(
            wild, column=line.variable, value=float(f"{wild.value / line.scale + line.centre:.6g}")
        )
