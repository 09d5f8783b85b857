"""A run's report in the terminal."""

from __future__ import annotations

from collections.abc import Sequence

from gradsift.advisor import Report
from gradsift.advisor.recommendation.choice import Weighed
from gradsift.cli.printing import line, number, table
from gradsift.records import label, some_of

_LAYERS_SHOWN = 10
_KERNELS_SHOWN = 5
_STYLES = {"error": "bold red", "warning": "bold yellow", "info": "bold"}


def print_report(report: Report) -> None:
    info = report.run
    line(
        f"Run {info.id} ({info.name}): {info.model} on {info.device}, "
        f"{info.steps} steps, {info.status}"
    )
    line(f"\n{report.verdict}\n", "bold")
    if time := report.time:
        parts = ", ".join(f"{name} {ms:.1f} ms" for name, ms in time.parts().items())
        line(f"A step takes {time.step_ms:.1f} ms: {parts}.")
        if time.backward_ms and time.unplaced_ms is not None:
            share = time.unplaced_ms / time.backward_ms
            line(f"Of the backward time, {share:.1%} is unplaced: in no module.")
        line(f"gradsift itself added {time.overhead:.1%}.")
    for finding in report.findings:
        where = f" in {some_of(finding.layers)}" if finding.layers else ""
        heading = f"\n{finding.severity}: {finding.kind}{where}, from step {finding.first_step}"
        if finding.time_at_stake is not None:
            heading += f", up to {finding.time_at_stake:.0%} of the time at stake"
        line(heading, _STYLES[finding.severity])
        line(f"{finding.evidence} {finding.advice}")
    if report.highway is not None and report.highway.sentence not in report.notes:
        line(f"\n{report.highway.sentence}")
    for note in report.notes:
        line(f"\nnote: {note}")
    print_weighed(report.weighed)
    _print_layers(report)
    _print_kernels(report)


def print_weighed(weighed: Sequence[Weighed]) -> None:
    if weighed:
        line()
        table(
            ["best found with", "time saved", "likely harm, of a shorter run's"],
            [
                (
                    w.rules + (" (chosen)" if w.chosen else ""),
                    f"{w.time_saved:.1%}",
                    number(w.harm_against_control, ".0%"),
                )
                for w in weighed
            ],
        )


def _print_layers(report: Report) -> None:
    costliest = sorted(report.layers, key=lambda s: (-(s.backward_ms or 0), -(s.grad_norm or 0)))
    if not costliest:
        return
    line()
    table(
        ["layer", "backward ms", "norm", "cosine", "update ratio", "progress", "redundancy"],
        [
            (
                label(s.layer),
                number(s.backward_ms, ".2f"),
                number(s.grad_norm, ".1e"),
                number(s.cosine, ".2f"),
                number(s.update_ratio, ".1e"),
                number(s.progress, ".1%"),
                number(s.redundancy, ".0%"),
            )
            for s in costliest[:_LAYERS_SHOWN]
        ],
    )
    if len(costliest) > _LAYERS_SHOWN:
        line(f"The {_LAYERS_SHOWN} costliest of {len(costliest)} layers; --json has all.")


def _print_kernels(report: Report) -> None:
    if report.kernels:
        line()
        table(
            ["module", "costliest backward kernel", "bound by", "all its kernels, ms"],
            [
                (label(k.layer), k.costliest, k.bound or "–", f"{k.total_ms:.2f}")
                for k in report.kernels[:_KERNELS_SHOWN]
            ],
            text=3,
        )
