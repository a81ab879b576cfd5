"""The rows that a fit or a search really uses: without wild ones, and with copies kept together."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ..automatic.near_copies import near_groups
from ..automatic.wild import WildRows, find_wild_rows
from ..data import Schema
from ..errors import WildValueWarning
from ..passes.jobs import MapReduceJob, Selection, scramble
from ..passes.local import Passes
from ..plan.choice import copies_matter, near_copies_matter
from .data_statistics import DataStatistics, gather_statistics
from .settings import FitSettings


@dataclass(frozen=True)
class Screened:
    passes: Passes
    statistics: DataStatistics
    wild: WildRows | None
    grouped: bool  # whether the passes' chunks have keys, by which selections then go

    @property
    def n_wild(self) -> int:
        return self.wild.count if self.wild else 0


def screen(
    passes: Passes,
    settings: FitSettings,
    selection: Selection | None = None,
    splits: bool = False,
    others: Sequence[MapReduceJob] = (),
    survey: Callable[[Passes], DataStatistics | None] = lambda _: None,
    for_any: bool = False,
    flexible: bool = False,
) -> Screened:
    """Take the statistics of the selection, and again if wild rows or copies change which rows it has.

    With `splits`, the caller will hold rows out, so copies of a row get one key. `others` are jobs that
    share the first pass. `survey` may give the statistics of all rows, in place of a pass. `for_any` is
    that of `find_wild_rows`. With `flexible`, the model will not be linear, whatever `settings` say.
    """
    features, wild, shape = settings.features, None, settings.features.shape(passes.shape)
    first = None if settings.skips_wild else selection  # wild values are sought in all rows
    statistics = survey(passes) or gather_statistics(
        passes, features, [first], others=others, with_reach=settings.skips_wild
    )
    results = statistics.others
    if settings.skips_wild and (
        wild := find_wild_rows(passes, *statistics.moments[0], statistics.sample.rows, for_any)
    ):
        passes = passes.viewed(wild.fences)
        statistics = survey(passes) or gather_statistics(passes, features, [first])
    groups, grouped, flexible = None, False, flexible or features.kernel == "spline"
    chooses = not settings.strength or settings.free_mix or features.learns_metric
    if (splits or chooses or flexible) and near_copies_matter(shape, flexible):
        groups = near_groups(passes, statistics.keys(features.seed))
        groups = None if groups is None else scramble(groups, features.seed)
    if splits and (flexible or copies_matter(shape)):
        keys = replace(statistics, groups=groups).keys(features.seed)
        if grouped := keys.has_copies(passes):
            passes = passes.viewed(keys.view)
    if first is not selection or (grouped and selection):
        statistics = gather_statistics(passes, features, [selection])
    return Screened(passes, replace(statistics, others=results, groups=groups), wild, grouped)


def warn_of_wild_rows(wild: WildRows, place: str, schema: Schema) -> None:
    column = "the target"
    if wild.column < schema.n_features:
        column = f"column {schema.label(wild.column)!r}"
    elif wild.n_targets:
        number = wild.column - schema.n_features
        column = f"the target {schema.targets[number]!r}" if schema.targets else f"the target y{number}"
    others = f" Wild rows were also skipped for {wild.n_other_targets:,} more of the targets." * bool(
        wild.n_other_targets
    )
    whose = f", for {wild.n_targets:,} of the targets," * bool(wild.n_targets)
    warnings.warn(
        f"skipped{whose} {wild.count:,} row{'s' * (wild.count > 1)} with a wild value, far from all "
        f"others in its column; the first is {wild.value:.12g} in {column} at {place}.{others} "
        'To train on such rows, use --outliers keep (outliers="keep")',
        WildValueWarning,
        stacklevel=4,
    )
