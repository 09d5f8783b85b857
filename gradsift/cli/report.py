"""A run's report in the terminal."""

from __future__ import annotations

from collections.abc import Sequence

from gradsift.advisor import Report
from gradsift.advisor.findings import check_of
from gradsift.advisor.recommendation.choice import Considered
from gradsift.cli.printing import line, number, table
from gradsift.records import Finding, label, some_of
from gradsift.units import milliseconds, size

_LAYERS_SHOWN = 10
_KERNELS_SHOWN = 5
_STYLES = {"error": "bold red", "warning": "bold yellow", "info": "bold"}
_LAYER_COLUMNS = """\
saved: the activations that the module keeps for the backward pass.
cosine: how similar the gradient is to the previous step's, from -1 to 1.
update ratio: the norm of a step's weight change, over the weights' norm.
loss decrease: the layer's estimated share of the decrease in the loss.
redundancy: 0% if that share is at least the layer's share of backward time,
  rising to 100% if the layer does not lower the loss at all."""
_ZERO_ROWS = """\
zero rows: the share of a linear layer's gradient rows that are all zero, as for
  padding. The rows rule leaves them out, and the gradients stay the same."""


def print_report(report: Report) -> None:
    info = report.run
    line(
        f"Run {info.id} ({info.name}): {info.model} on {info.device}, "
        f"{info.steps} steps, {info.status}"
    )
    line(f"\n{report.verdict}\n", "bold")
    if time := report.time:
        parts = ", ".join(f"{name} {milliseconds(ms)}" for name, ms in time.parts().items())
        line(f"A typical step takes {milliseconds(time.step_ms)}, including {parts}.")
        if time.backward_share is not None:
            line(f"The backward pass is {time.backward_share:.0%} of a step.")
        if time.backward_ms and time.unplaced_ms is not None:
            share = time.unplaced_ms / time.backward_ms
            line(f"{share:.1%} of the backward pass is spent outside any module, as in the loss.")
        if time.evaluation >= 0.005:
            line(
                f"Besides the steps, {time.evaluation:.0%} of the run's time goes on forward "
                "passes without gradients, as in evaluation and rollouts."
            )
        line(f"gradsift itself added {time.overhead:.1%} to the run's time.")
    _print_memory(report)
    for finding in report.findings:
        _print_finding(finding)
    if report.is_sick:
        line(f"\nTraining time: {report.advice}")
    for note in (*report.remarks, *report.notes):
        line(f"\nnote: {note}")
    print_weighed(report.weighed)
    _print_layers(report)
    _print_kernels(report)


def print_weighed(weighed: Sequence[Considered]) -> None:
    if weighed:
        line(
            "\nThe best policy found with each kind of rule. A policy is worth using only if it "
            "loses less quality than a shorter run that saves the same time.\n"
        )
        table(
            ["rules", "time saved", "quality lost (an estimate)"],
            [
                (
                    one.rules + (" (chosen)" if one.chosen else ""),
                    f"{one.time_saved:.1%}",
                    _against_shorter_run(one.harm_against_control),
                )
                for one in weighed
            ],
        )


def _print_memory(report: Report) -> None:
    if (memory := report.memory) is None:
        return
    line(
        f"A step's tensors take {_size(memory.peak)} at their peak, without temporary ones. The "
        f"weights take {_size(memory.weights)}, their gradients {_size(memory.gradients)}, the "
        f"optimizer's state {_size(memory.optimizers)}, and the activations that are saved for the "
        f"backward pass {_size(memory.saved)}."
    )
    if report.freed_bytes:
        line(f"By its end, the policy frees {_size(report.freed_bytes)} of those activations.")


def _size(count: int | None) -> str:
    return "–" if count is None else size(count)


def _print_finding(finding: Finding) -> None:
    heading = f"{finding.severity}: {check_of(finding).title} [{finding.kind}]"
    line(f"\n{heading}, from step {finding.first_step}", _STYLES[finding.severity])
    if finding.layers:
        line(f"Layers: {some_of(finding.layers)}")
    line(finding.evidence)
    line(finding.advice)
    if finding.time_at_stake is not None:
        line(f"Fixing this could save at most {finding.time_at_stake:.0%} of training time.")


def _against_shorter_run(ratio: float | None) -> str:
    if ratio is None:
        return "–"
    return f"{ratio:.{2 if ratio < 1 else 1}f} times a shorter run's" if ratio else "none"


def _print_layers(report: Report) -> None:
    costliest = sorted(report.layers, key=lambda s: (-(s.backward_ms or 0), -(s.grad_norm or 0)))
    if not costliest:
        return
    eager = " (timed eagerly)" if report.time and report.time.layers_timed_eagerly else ""
    heading = "Modules,"
    frozen = sum(s.elements for s in costliest if not s.trains)
    if frozen > sum(s.elements for s in costliest if s.trains):  # As with LoRA.
        costliest.sort(key=lambda s: not s.trains)
        heading = "Modules: first those that train,"
    line(f"\n{heading} with the slowest backward pass first{eager}", "bold")
    padded = any(s.zero_rows for s in costliest)
    table(
        [
            "module",
            "backward\n(ms)",
            "saved",
            "gradient\nnorm",
            "cosine",
            "update\nratio",
            "loss\ndecrease",
            "redundancy",
            *["zero\nrows"] * padded,
        ],
        [
            (
                label(s.layer),
                number(s.backward_ms, ".2f"),
                _size(s.saved_bytes),
                number(s.grad_norm, ".1e"),
                number(s.cosine, ".2f"),
                number(s.update_ratio, ".1e"),
                number(s.progress, ".1%"),
                number(s.redundancy, ".0%"),
                *[number(s.zero_rows, ".0%")] * padded,
            )
            for s in costliest[:_LAYERS_SHOWN]
        ],
    )
    if len(costliest) > _LAYERS_SHOWN:
        line(
            f"These are {_LAYERS_SHOWN} of {len(costliest)} rows. --json has them all, and "
            "--group merges repeated ones."
        )
    line(f"\n{_LAYER_COLUMNS}" + f"\n{_ZERO_ROWS}" * padded)


def _print_kernels(report: Report) -> None:
    if report.kernels:
        line("\nModules with the slowest backward kernels", "bold")
        table(
            ["module", "slowest kernel", "limited by", "all its kernels (ms)"],
            [
                (label(k.layer), k.costliest, k.bound or "–", f"{k.total_ms:.2f}")
                for k in report.kernels[:_KERNELS_SHOWN]
            ],
            text=3,
        )
