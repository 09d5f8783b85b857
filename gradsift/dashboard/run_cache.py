"""The stored runs as the pages see them, cached between requests."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import TypeVar, cast

from gradsift import advisor
from gradsift.advisor.analysis.groups import in_execution_order
from gradsift.advisor.analysis.kernels import LayerKernels, summarize_kernels
from gradsift.advisor.analysis.layers import (
    LayerSummary,
    ModuleTime,
    step_column,
    summarize,
    total_norms,
)
from gradsift.advisor.analysis.loss_trend import logged_values
from gradsift.advisor.analysis.step_time import StepTime, step_time, typical_module_times
from gradsift.advisor.cost.estimates import Estimates
from gradsift.advisor.cost.pricing import ANY_LENGTH, exact_saving
from gradsift.advisor.cost.replay import simulate
from gradsift.advisor.recommendation.candidates import GoalName
from gradsift.advisor.recommendation.choice import Recommendation
from gradsift.advisor.recommendation.highway import MIN_COSINE
from gradsift.errors import GradsiftError
from gradsift.records import RunData, RunInfo, Series
from gradsift.store import Database, catalogue, pick, read_run

# Enough for a trial of five seeds.
_MAX_CACHED_RUNS = 15
_MAX_REMEMBERED = 24
T = TypeVar("T")


class CachedRun:
    """One run at one moment, with the summaries that pages show, each computed on first use."""

    def __init__(self, data: RunData) -> None:
        self.data = data
        self.info = data.info
        self._estimates = Estimates(data)
        self._report: advisor.Report | None = None
        self._reporting = threading.Lock()
        self._remembered: dict[Hashable, object] = {}

    def recommendation(
        self, goal: GoalName, total_steps: int | None, min_cosine: float
    ) -> Recommendation:
        key, report = (goal, total_steps, min_cosine), self.report
        if key == ("balanced", None, MIN_COSINE) and report.highway is not None:
            return Recommendation(
                report.policy, report.advice, report.highway, report.weighed, report.thresholds
            )
        return self.remembered(
            key,
            lambda: advisor.recommend(
                self.data, total_steps, goal, report.findings, min_cosine, self._estimates
            ),
        )

    @property
    def report(self) -> advisor.Report:
        with self._reporting:  # It may take seconds, so a second request waits for the first.
            self._report = self._report or advisor.report(self.data, self._estimates)
            return self._report

    @cached_property
    def time(self) -> StepTime | None:
        return step_time(self.data)

    @cached_property
    def layers(self) -> list[LayerSummary]:
        return summarize(self.data, self.module_times)

    @cached_property
    def module_times(self) -> dict[str, ModuleTime]:
        return typical_module_times(self.data)

    @cached_property
    def kernels(self) -> list[LayerKernels]:
        return summarize_kernels(self.data)

    @cached_property
    def modules_in_order(self) -> list[str]:
        return in_execution_order(self.data.model)

    @cached_property
    def total_norms(self) -> Series:
        return total_norms(self.data)

    @cached_property
    def logged(self) -> dict[str, Series]:
        return logged_values(self.data)

    @cached_property
    def exact_saving(self) -> float:
        """That of the recommended policy's exact rules."""
        policy, data = self.report.policy, self.data.in_detail()
        if policy is None or not any(rule.exact for rule in policy.rules):
            return 0.0
        return exact_saving(simulate(policy, data, ANY_LENGTH), data)

    @cached_property
    def clipped_norms(self) -> Series:
        return total_norms(self.data, before_clipping=False)

    def step_column(self, name: str) -> Series:
        """A column of the `steps` table, at the steps that have it."""
        return self.remembered(("column", name), lambda: step_column(self.data.steps, name))

    def remembered(self, key: Hashable, make: Callable[[], T]) -> T:
        """For what is small, and takes a pass over every step to make. The latest few are kept."""
        if (found := self._remembered.get(key)) is None:
            found = make()
            latest = list(self._remembered.items())[-_MAX_REMEMBERED:]
            self._remembered = dict([*latest, (key, found)])
        return cast("T", found)


class RunCache:
    """Keeps the recently viewed runs in memory, and reads only what is new in a live one."""

    def __init__(self, db: Database) -> None:
        self.db = db
        self._lock = threading.Lock()
        # Each with the run's version when it was read.
        self._runs: OrderedDict[int, tuple[Hashable, CachedRun]] = OrderedDict()
        self._verdicts: dict[int, tuple[Hashable, str]] = {}
        self._versions: dict[RunInfo, Hashable] = {}

    def runs(self) -> list[RunInfo]:
        """Oldest first. A database that does not exist yet has none."""
        self._versions = versions = catalogue(self.db)
        return list(versions)

    def get(self, run: int | str) -> CachedRun:
        versions = catalogue(self.db)
        info = pick(list(versions), run, None, self.db)
        with self._lock:
            version, cached = self._runs.get(info.id, (None, None))
            if cached is None or version != versions[info]:
                cached = CachedRun(
                    read_run(self.db, info.id, known=cached.data if cached else None)
                )
            self._runs[info.id] = (versions[info], cached)
            self._runs.move_to_end(info.id)
            if len(self._runs) > _MAX_CACHED_RUNS:
                self._runs.popitem(last=False)
            return cached

    def read(self, run: int | str) -> RunData:
        return self.get(run).data

    def cached_verdict(self, info: RunInfo) -> tuple[str | None, bool]:
        """The verdict that was last computed for a run, and whether it is still current."""
        version, verdict = self._verdicts.get(info.id, (None, None))
        return verdict, verdict is not None and version == self._versions.get(info)

    def compute_verdict(self, info: RunInfo) -> str:
        version = self._versions.get(info)
        try:
            verdict = self.get(info.id).report.verdict
        except GradsiftError as error:
            verdict = str(error)
        self._verdicts[info.id] = (version, verdict)
        return verdict
