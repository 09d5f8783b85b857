"""How a check is defined: a function that yields what it observes, with its labels."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from gradsift.advisor.findings.run_statistics import FlaggedLayers, RunStatistics
from gradsift.records import Finding, Severity


@dataclass(frozen=True)
class Observation:
    """What a check has to say about a run. The check turns it into a `Finding` of its kind."""

    severity: Severity
    #: What was measured, and what to try, both as whole sentences.
    evidence: str
    advice: str
    #: The layers and the first step that it concerns. None for the whole run.
    where: FlaggedLayers | None = None
    #: The share of training time that following the advice could save at most.
    time_at_stake: float | None = None


CheckFunction = Callable[[RunStatistics], Iterator[Observation]]


@dataclass(frozen=True)
class Check:
    """Looks for one kind of finding in a run, and says how that kind is shown."""

    kind: str
    title: str
    #: The statistic whose heat map shows the evidence. None if the timing page does.
    statistic: str | None
    function: CheckFunction

    def findings(self, run: RunStatistics) -> Iterator[Finding]:
        for seen in self.function(run):
            where = seen.where or FlaggedLayers((), run.first_step)
            yield Finding(
                kind=self.kind,
                severity=seen.severity,
                layers=where.layers,
                evidence=seen.evidence,
                advice=seen.advice,
                first_step=where.first_step,
                time_at_stake=seen.time_at_stake,
            )


def check(title: str, *, statistic: str | None = None) -> Callable[[CheckFunction], Check]:
    """Make a `Check` of a function. The function's name is the `kind`, which is public."""
    return lambda function: Check(function.__name__, title, statistic, function)
