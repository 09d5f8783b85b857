"""What a profile prints when it has ended."""

from __future__ import annotations

import shlex

from gradsift import advisor
from gradsift.attach.graph.garbage import collector_paused
from gradsift.attach.hooks.errors import reraise_if_users
from gradsift.errors import say, warn
from gradsift.records import DETAILED_STEPS, Finding
from gradsift.store import Writer, read_run

# Summing up reads the run into the training process: some 70 bytes for each step and parameter.
_MOST_SUMMED_UP = 1_000_000


def print_summary(
    writer: Writer, steps: int, parameters: int, *, always_read: bool
) -> tuple[Finding, ...]:
    """Returns the run's findings, unless it was too large to read."""
    where, findings = f"--db {shlex.quote(str(writer.path))}", tuple[Finding, ...]()
    said = f"profiled {steps} steps as run {writer.id} ({writer.name})."
    try:
        if steps > DETAILED_STEPS and steps * parameters > _MOST_SUMMED_UP and not always_read:
            say(f"{said} For its findings and advice, run: gradsift report {where}")
        else:
            with collector_paused():
                report = advisor.report(read_run(writer.path, writer.id))
            findings = report.findings
            kinds = [finding.kind for finding in findings if finding.severity != "info"]
            say(f"{said} Look at these findings: {', '.join(kinds)}." if kinds else said)
            say(report.verdict)
        say(f"see it with: gradsift dashboard {where}")
    except Exception as error:
        reraise_if_users(error)
        warn(
            f"Run {writer.id} ({writer.name}) is stored, but gradsift could not summarize it "
            f"({type(error).__name__}: {error}). Training is not affected. "
            f"To see the run: gradsift dashboard {where}"
        )
    return findings
