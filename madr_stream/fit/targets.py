"""A fit of several targets: one kernel for all, a fit of each group, and one model of those."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..automatic.wild import WildRows
from ..data import Schema
from ..model.model import Model
from ..model.targets import joined, of_target
from ..passes.local import Passes
from ..plan.targets import require_room_for_models, targets_in_group
from ..progress import Monitor
from .calibration import HoldOut
from .groups import Group, in_groups, judging_targets
from .kernel_choice import SharedKernel
from .plans import Planner
from .screening import screen
from .settings import FitSettings


def fit_targets(
    passes: Passes,
    schema: Schema,
    settings: FitSettings,
    monitor: Monitor,
    start: Model | None,
    on_wild: Callable[[WildRows], None] | None,
    fit_group: Callable[..., Model],
) -> Model:
    shape, resources = settings.features.shape(passes.shape), passes.resources
    require_room_for_models(shape, resources, settings.coverage is not None)
    hold_out = HoldOut.for_fit(passes.n_rows, settings)
    plan_of_rank = Planner(shape, settings, resources).of_rank
    n_held = shape.n_rows // hold_out.stride if hold_out else 0
    most = targets_in_group(shape, resources, plan_of_rank(0), n_held)
    kernel = None
    if settings.features.has_landmarks:
        monitor.stage("learning the metric" if settings.features.learns_metric else "choosing landmarks")
        judged = screen(
            judging_targets(passes), settings, hold_out, splits=hold_out is not None, for_any=True
        )
        kernel = SharedKernel.choose(judged.passes, judged.statistics, settings.features, plan_of_rank)
        del judged  # frees its sample
    found: list[tuple[WildRows, int]] = []  # with the number of targets in the group

    def fit(group: Group) -> Model:
        def note(wild: WildRows) -> None:
            own = wild.column - passes.n_features
            column = wild.column if own < 0 else passes.n_features + int(group.numbers[own])
            found.append((replace(wild, column=column), len(group.numbers)))

        def start_of(number: int) -> Model:
            assert start is not None
            return of_target(start, int(group.numbers[number]))

        return fit_group(
            group.view(passes),
            start_of=start and start_of,
            on_wild=note,
            shared=kernel,
            n_skipped=group.n_lacking,
        )

    model = joined([(group.numbers, each) for group, each in in_groups(passes, schema, most, fit)])
    if found and on_wild:
        first, count = found[int(np.argmax([wild.count for wild, _ in found]))]
        on_wild(replace(first, n_targets=count, n_other_targets=sum(each for _, each in found) - count))
    return model
