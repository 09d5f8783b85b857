"""How a check is defined: a function that yields what it observes, with its labels."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from gradsift.advisor.findings.run_statistics import FlaggedLayers, RunStatistics
from gradsift.records import Event, Finding, Severity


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
    #: When it may have begun, if that is before the first step that shows it.
    earliest: int | None = None
    #: The last step at which an effect of it could begin, if it has passed.
    until: int | None = None


CheckFunction = Callable[[RunStatistics], Iterator[Observation]]


@dataclass(frozen=True)
class Check:
    """Looks for one kind of finding in a run, and says how that kind is shown."""

    kind: str
    title: str
    #: What shows the evidence: a statistic, or another quantity that a dashboard page draws.
    statistic: str
    function: CheckFunction
    #: For a kind that the profiler stores an event of: words that event alone.
    of_event: Callable[[Event], Observation] | None = None
    #: A second quantity that bears on it.
    also: str | None = None

    def finding(self, seen: Observation, first_step: int) -> Finding:
        where = seen.where or FlaggedLayers((), first_step)
        return Finding(
            kind=self.kind,
            severity=seen.severity,
            layers=where.layers,
            evidence=seen.evidence,
            advice=seen.advice,
            first_step=where.first_step,
            time_at_stake=seen.time_at_stake,
        )


def check(
    title: str, *, statistic: str, also: str | None = None
) -> Callable[[CheckFunction], Check]:
    """Make a `Check` of a function. The function's name is the `kind`, which is public."""
    return lambda function: Check(function.__name__, title, statistic, function, also=also)


def event_check(
    title: str, *, statistic: str, also: str | None = None
) -> Callable[[Callable[[Event], Observation]], Check]:
    """Make a `Check` of a function that words the event with the function's name."""

    def make(function: Callable[[Event], Observation]) -> Check:
        def of_event(event: Event) -> Observation:
            return dataclasses.replace(
                function(event), where=FlaggedLayers(event.layers, event.step)
            )

        def of_run(run: RunStatistics) -> Iterator[Observation]:
            return (of_event(one) for one in run.data.events if one.kind == function.__name__)

        return Check(function.__name__, title, statistic, of_run, of_event, also)

    return make
