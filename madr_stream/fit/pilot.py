"""A fit in little more than one read: a pilot's model, scored and certified by the statistics pass.

The pilot's rounds are read first, and give the model. The other rounds follow, and then the pilot's again.
Each round adds to the statistics when it is first read, so they are exact before any claim is made.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import numpy as np

from ..automatic.choice import Choice, effective_rows, summed_evidence
from ..automatic.wild import Fences, Findings, find_wild_rows
from ..data.chunk import Array
from ..errors import DataError
from ..features.gram import GramJob
from ..features.mapping import LARGEST_FOLDED_OFFSET, FeatureMap
from ..features.moments import Moments
from ..features.statistics import MomentsJob, Sample, SampleJob, SamplePartsJob
from ..passes.jobs import MapReduceJob
from ..passes.local import Passes
from ..passes.rounds import deal_rounds
from ..plan import costs
from ..plan.pilot import PilotPlan
from ..plan.planner import Plan
from ..progress import Monitor
from ..solvers.incremental import IncrementalNewton
from ..solvers.round import RoundJob
from ..solvers.state import SolverState
from .data_statistics import DataStatistics, feature_order, gather_statistics, sample_job
from .loop import required_gap
from .prepare import Prepared, prepare_linear
from .rehearsal import Rehearsal
from .screening import Screened, screen
from .settings import FitSettings
from .units import make_problem

# The ordinary solvers go on after so many passes, or after one that has not cut the excess by this factor.
MOST_PASSES, LEAST_PROGRESS = 4, 4
# After each of the pilot's rounds, up to so many are read again if their error is STALE times that of chance.
MOST_REPEATS, STALE = 4, 10.0
FARTHEST_START = 0.3  # the relative excess beyond which a model is no use as their warm start
CHOICE_RATIO = 2.0  # two strengths, or factors on the hinges, within this ratio count as the same choice
SMALL_TUBE = 0.125  # is added to both factors, since those near zero hardly differ in effect


@dataclass(frozen=True)
class Piloted:
    """The fit so far. The ordinary solvers go on from it, unless it is certified."""

    prepared: Prepared
    choice: Choice
    state: SolverState
    gaps: dict[int, float]  # by pass


def screen_with_pilot(
    passes: Passes, settings: FitSettings, plan: Plan, how: PilotPlan, monitor: Monitor
) -> tuple[Screened, Piloted | None]:
    """`screen`, with a pilot in its statistics passes. Also gives the pilot's fit, if the rows suited one."""

    def survey(
        rows: Passes, choice: Choice | None = None, findings: Findings | None = None
    ) -> tuple[Pilot | None, DataStatistics]:
        pilot = Pilot(rows, settings, plan, how, monitor)
        if statistics := pilot.survey(choice, findings):
            return pilot if pilot.is_precise else None, statistics
        return None, gather_statistics(rows, settings.features, with_reach=settings.skips_wild)

    findings, wild = Findings() if settings.skips_wild else None, None
    pilot, statistics = survey(passes, findings=findings)
    if findings:
        wild = find_wild_rows(passes, *statistics.moments[0], statistics.sample.rows, findings=findings)
    passes = passes.viewed(wild.fences) if wild else passes
    if (wild and wild.fences) is not (pilot and pilot.fences):  # the rehearsal foresaw other rows
        pilot, statistics = survey(passes)
    elif pilot:
        statistics = pilot.statistics
    screened = screen(passes, replace(settings, skips_wild=False), survey=lambda _: statistics)
    if pilot and (choice := pilot.better_choice()):
        pilot, _ = survey(screened.passes, choice)  # afresh, so that these values, if given, give this model
    return replace(screened, wild=wild), pilot.finish() if pilot else None


class Pilot:
    """`survey` gives the statistics, and then `finish` gives the fit."""

    statistics: DataStatistics  # of the rows within any fences
    _prepared: Prepared

    def __init__(self, passes: Passes, settings: FitSettings, plan: Plan, how: PilotPlan, monitor: Monitor):
        self._passes, self._settings, self._plan, self._how = passes, settings, plan, how
        self._monitor = monitor
        self._rounds = deal_rounds(passes.n_rows, how.shares, how.n_strata, settings.features.seed)
        self._sampler = SamplePartsJob(**vars(sample_job(passes, settings.features)))
        self._moments: dict[int, tuple[Moments, Moments]] = {}  # by round
        self._samples: list[Sample] = []
        self._rehearsal: Rehearsal | None = None
        self.fences: Fences | None = None

    def survey(self, choice: Choice | None = None, findings: Findings | None = None) -> DataStatistics | None:
        """Read every row once. None if the rows are unfit for a pilot, or hold a bad value.

        The ordinary statistics pass then reports the same bad value as it would without a pilot.
        With `findings`, the screen for wild values is rehearsed.
        """
        self._monitor.stage("fitting a pilot")
        try:
            with np.errstate(over="raise", invalid="raise", divide="raise"):
                self._start(choice)
                self._fit_pilot()
                if findings:
                    self._rehearse(findings, choice)
                self._begin_pass()
                for number in range(self._how.n_rounds, len(self._rounds)):
                    self._visit([number])
        except (DataError, ArithmeticError, np.linalg.LinAlgError):
            self._monitor.begin(self._passes.n_rows)
            if findings:
                findings.clear()  # they lack some rows
            return None
        (sample,) = SampleJob.merge(self._sampler, [self._samples])
        self.statistics, self._samples = replace(self.statistics, sample=sample), []
        self._update()
        rehearsal, self._rehearsal = self._rehearsal, None
        return rehearsal.of_all_rows(self.statistics) if rehearsal else self.statistics

    @property
    def is_precise(self) -> bool:
        """Whether the offsets that the first round gave suit all rows."""
        columns = self.statistics.moments[0][0]
        limits = 2 * LARGEST_FOLDED_OFFSET * np.sqrt(columns.variance)
        return not (np.abs(self._features.less_offsets(columns.mean)) > limits)[columns.scatter > 0].any()

    def better_choice(self) -> Choice | None:
        """The choice from a sample of all rows, if that of the first round was far from it."""
        choice = self._choose()
        strengths = choice.strength / self._choice.strength
        tubes = (choice.tube + SMALL_TUBE) / (self._choice.tube + SMALL_TUBE)
        return None if max(strengths, 1 / strengths, tubes, 1 / tubes) <= CHOICE_RATIO else choice

    def finish(self) -> Piloted:
        """End the first pass, and take more while they promise to certify."""
        state, solver, settings = SolverState(), self._solver, self._plan.settings
        piloted, last_excess = Piloted(self._prepared, self._choice, state, {}), math.inf
        n_left, n_last = self._how.n_rounds, self._how.n_gram_rounds
        while True:
            for number in reversed(range(n_last, n_left)):
                self._visit([number])
            self._visit(range(n_last))
            solver.end_pass(state)
            if state.objective is not None:
                piloted.gaps[state.passes] = gap = state.gap or 0.0
                self._monitor.pass_done(state.passes, gap)
                certified = not gap or gap <= required_gap(solver.problem, state.objective, settings.tol)
                if certified or state.passes >= settings.pass_limit:
                    return piloted
            excess = solver.scored_excess()
            if state.passes >= MOST_PASSES or not excess < min(last_excess / LEAST_PROGRESS, FARTHEST_START):
                state.theta, state.objective = solver.optimum if excess < FARTHEST_START else None, None
                solver.problem.design.gram = None  # they need one from more rows
                return piloted
            self._begin_pass()
            n_left, last_excess = len(self._rounds), excess

    def _start(self, choice: Choice | None) -> None:
        """The first round gives a sample, a Gram matrix, the choice and a first guess."""
        passes, settings = self._passes.within(self._rounds[0]), self._settings
        sampler = replace(sample_job(passes, settings.features), runs=self._rounds[0])
        jobs = [MomentsJob(passes.n_features, None, with_reach=True), self._sampler, sampler]
        moments, self._samples, (sample,) = passes.run(jobs)
        columns, target = self._moments[0] = moments
        if not (target.weight and target.scatter[0]):
            raise DataError("the first round has no targets that differ")
        self._features, self._origin = FeatureMap.of(columns), np.append(columns.mean, target.mean)
        self._gram_sums: Array = passes.run([self._gram_job([0])])[0]
        self.statistics = DataStatistics([None], [moments], sample, order=feature_order(passes))
        self._prepare()
        self._choice = choice or self._choose()
        self._loss = settings.given(self._choice).losses[0]
        self._solver = IncrementalNewton(make_problem(self._prepared.designs[0], self._loss), self._plan)

    def _fit_pilot(self) -> None:
        """A round is read again if its point proves further off than chance explains."""
        shares, spare = self._how.shares, self._how.spare
        for number in range(self._how.n_rounds):
            self._visit([number])
            chance = (self._passes.n_features + 2) / (self._passes.n_rows * sum(shares[: number + 1]))
            for _ in range(MOST_REPEATS):
                stalest, error = self._solver.stalest()
                if error < STALE * chance or shares[stalest] > spare:
                    break
                self._visit([stalest])
                spare -= shares[stalest]

    def _rehearse(self, findings: Findings, choice: Choice | None) -> None:
        """If the pilot's rows have wild ones, it starts again without those."""
        runs, sample = self._runs(range(self._how.n_rounds)), self.statistics.sample.rows
        rehearsal = Rehearsal(self._passes, findings, runs, self._moments_so_far(), sample, self._sampler)
        if fences := rehearsal.fences:
            rehearsal.samples, self._moments = self._samples, {}
            self.fences, self._passes = fences, self._passes.viewed(fences)
            self._start(choice)
            self._fit_pilot()
        self._rehearsal = rehearsal

    def _choose(self) -> Choice:
        design, sample = self._prepared.designs[0], self.statistics.sample.rows
        return self._settings.choose(lambda: summed_evidence(design, effective_rows(design, sample), True))

    def _begin_pass(self) -> None:
        self._monitor.begin(self._passes.n_rows)
        self._solver.begin_pass()

    def _visit(self, numbers: Sequence[int]) -> None:
        """Read these rounds at the solver's next point. A new one also adds to the statistics."""
        queries = self._solver.queries()
        for number in numbers:
            is_new = number not in self._moments
            jobs: list[MapReduceJob] = [RoundJob(queries, self._origin, with_moments=is_new)]
            if is_new:
                jobs += [self._sampler] + [self._gram_job([number])] * (number < self._how.n_gram_rounds)
            runs, rehearsal = self._rounds[number], self._rehearsal
            results = rehearsal.run(runs, jobs) if rehearsal else self._passes.within(runs).run(jobs)
            (sums, columns, target), *others = results
            if is_new:
                self._moments[number] = columns, target
                self._samples += others[0]
                self._sampler.compact(self._samples)
                self._gram_sums = sum(others[1:], self._gram_sums)
            self._solver.observe(number, self._moments[number][1].weight, sums)
            if is_new:
                self._update()

    def _update(self) -> None:
        self._prepare()
        self._solver.set_problem(make_problem(self._prepared.designs[0], self._loss))

    def _prepare(self) -> None:
        """The design, as far as the rounds so far show it."""
        n_seen = sum(int(np.diff(self._rounds[number]).sum()) for number in self._moments)
        columns, target = (_stretched(each, self._passes.n_rows / n_seen) for each in self._moments_so_far())
        self.statistics = statistics = replace(self.statistics, moments=[(columns, target)])
        self._prepared = prepare_linear(self._passes, statistics, self._settings.features, self._features)
        summed = range(min(len(self._moments), self._how.n_gram_rounds))
        self._prepared.designs[0].take_sums(self._gram_job(summed), self._gram_sums)

    def _moments_so_far(self) -> tuple[Moments, Moments]:
        columns, target = zip(*self._moments.values(), strict=True)
        return reduce(add, columns), reduce(add, target)

    def _runs(self, numbers: Sequence[int]) -> Array:
        return np.sort(np.concatenate([self._rounds[number] for number in numbers]), axis=0)

    def _gram_job(self, numbers: Sequence[int]) -> GramJob:
        runs = self._runs(numbers)
        origin = np.append(self._features.less_offsets(self._origin[:-1]), self._origin[-1])
        cost = costs.gram_row_ns(self._passes.shape)
        return GramJob(self._features, None, runs, origin, None, False, cost, self._plan.gram_sharers)


def _stretched(moments: Moments, factor: float) -> Moments:
    """As if there were so many times the rows."""
    sums = {name: factor * getattr(moments, name) for name in ("weight", "scatter", "present")}
    uneven = None if moments.uneven is None else factor**0.5 * moments.uneven
    return replace(moments, **sums, n_rows=round(factor * moments.n_rows), uneven=uneven)
