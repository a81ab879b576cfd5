"""The screen for wild values, tried on a pilot's rows so that it costs the first read no further pass."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..automatic.wild import Findings, find_wild_rows
from ..data.chunk import Array, Chunk
from ..features.moments import Moments
from ..features.statistics import MomentsJob, Sample, SampleJob
from ..passes.jobs import MapReduceJob, ViewedJobs
from ..passes.local import Passes
from .data_statistics import DataStatistics


class Rehearsal:
    """Screens the pilot's rows, and carries the screen's jobs through the later rounds.

    The true screen then works from those `Findings`. If the pilot's rows give `fences`, the fit goes on
    within them, and the statistics of all rows, which the true screen needs, are kept here.
    """

    def __init__(
        self,
        passes: Passes,
        findings: Findings,
        runs: Array,
        moments: tuple[Moments, Moments],
        sample: Chunk,
        sampler: SampleJob,
    ):
        """The moments and the sample are of the rows in `runs`."""
        self._passes, self._moments, self._sampler, self._findings = passes, moments, sampler, findings
        wild = find_wild_rows(passes.within(runs), *moments, sample, findings=self._findings)
        self.fences = wild.fences if wild else None
        self.samples: list[Sample] = []  # the sampler's parts, of all the rows so far

    def run(self, runs: Array, jobs: Sequence[MapReduceJob]) -> list[Any]:
        """The jobs' results over further rows, within any fences."""
        passes, own = self._passes.within(runs), self._findings.jobs
        if self.fences is None:
            results = passes.run([*jobs, *own])
            self._findings.add(results[len(jobs) :])
            return results[: len(jobs)]
        statistics = MomentsJob(passes.n_features, None, with_reach=True), self._sampler
        results, (columns, target), samples, *found = passes.run(
            [ViewedJobs(self.fences, jobs), *statistics, *own]
        )
        self._findings.add(found)
        self._moments = self._moments[0] + columns, self._moments[1] + target
        self.samples += samples
        self._sampler.compact(self.samples)
        return list(results)

    def of_all_rows(self, fenced: DataStatistics) -> DataStatistics:
        """The statistics without the fences, once the last round is read."""
        if self.fences is None:
            return fenced
        (sample,) = SampleJob.merge(self._sampler, [self.samples])
        return replace(fenced, moments=[self._moments], sample=sample)
