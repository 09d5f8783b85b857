"""Pure functions from a run's report to the page's text."""

from __future__ import annotations

import dataclasses
from typing import Any

import dash_mantine_components as dmc

from gradsift.advisor import Report
from gradsift.records import Finding, RunInfo, label, some_of

_SEVERITY_COLOURS = {"error": "red", "warning": "orange", "info": "gray"}
_STATUS_COLOURS = {"running": "teal", "finished": "gray"}
_PROFILE = "with gradsift.profile(model, optimizer):\n    ...  # your training loop, unchanged"
APPLY = """with gradsift.apply(
    model, optimizer, "policy.yaml", total_steps=N
):
    ...  # the same loop"""


def run_label(info: RunInfo) -> str:
    return f"{info.id}: {info.name} ({info.kind}, {info.status})"


def first_run() -> dmc.Alert:
    text = dmc.Text("Wrap a training loop, or run gradsift demo. The run shows here as it starts.")
    return dmc.Alert(dmc.Stack([text, dmc.Code(_PROFILE, block=True)]), title="No runs yet")


def problem(message: str) -> dmc.Alert:
    return dmc.Alert(message, title="Nothing to show", color="red")


def summary(report: Report) -> dmc.Paper:
    info = report.run
    heading = dmc.Group(
        [
            dmc.Badge(info.status, color=_STATUS_COLOURS.get(info.status, "red"), variant="light"),
            dmc.Text(f"{info.name}: {info.model} on {info.device}", size="sm", c="gray.7"),
        ],
        gap="xs",
    )
    return dmc.Paper(
        dmc.Stack(
            [
                heading,
                dmc.Text(report.verdict, id="verdict", size="xl", fw=600, lh=1.35),
                dmc.Group([_tile(*pair) for pair in _figures(report).items()], gap=48),
                *map(_finding, report.findings),
                *(_remark("note", "gray", [note]) for note in report.notes),
            ],
            gap="sm",
        ),
        withBorder=True,
        p="md",
    )


def layer_rows(report: Report) -> list[dict[str, Any]]:
    bounds = {kernels.layer: kernels.bound for kernels in report.kernels}
    return [
        dataclasses.asdict(s) | {"layer": label(s.layer), "bound": bounds.get(s.layer) or "–"}
        for s in report.layers
    ]


def policy_hint(report: Report) -> str:
    if report.run.kind == "apply":
        return "The policy that this run applied." if report.policy else "This run had no rules."
    if report.policy is None:
        return "This run supports no recommendation; the verdict says why."
    return "Recommended from this profile. Download it, and wrap the next run as shown below it."


def _figures(report: Report) -> dict[str, str]:
    info, time = report.run, report.time
    planned = f" of {info.planned_steps}" if info.planned_steps not in (None, info.steps) else ""
    figures = {"Steps": f"{info.steps}{planned}"}
    if report.policy is not None and report.policy.predicted is not None:
        figures["Predicted saving"] = f"{report.policy.predicted.time_saved:.0%}"
    if report.time_saved is not None:
        figures["Saved, by its full steps"] = f"{report.time_saved:.0%}"
    if time is not None:
        parts = {"a step": time.step_ms} | time.parts()
        figures |= {name.capitalize(): f"{ms:.1f} ms" for name, ms in parts.items()}
        figures["gradsift's own cost"] = f"{time.overhead:.1%}"
    return figures


def _tile(name: str, value: str) -> dmc.Stack:
    return dmc.Stack(
        [dmc.Text(name, size="xs", c="gray.7"), dmc.Text(value, size="lg", fw=600)], gap=0
    )


def _finding(finding: Finding) -> dmc.Group:
    where = f"{some_of(finding.layers) or 'The loop'}, from step {finding.first_step}. "
    parts = [
        dmc.Text(where, span=True, fw=600, inherit=True),
        f"{finding.evidence} {finding.advice}",
    ]
    return _remark(finding.kind.replace("_", " "), _SEVERITY_COLOURS[finding.severity], parts)


def _remark(kind: str, colour: str, parts: list[Any]) -> dmc.Group:
    badge = dmc.Badge(kind, color=colour, variant="light", flex="none")
    return dmc.Group([badge, dmc.Text(parts, size="sm")], gap="xs", wrap="nowrap", align="start")
