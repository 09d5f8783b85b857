"""Something that the advisor found in a run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning", "info"]


@dataclass(frozen=True)
class Finding:
    """A problem or an opportunity in a run, with its evidence and what to try."""

    kind: str
    severity: Severity
    layers: tuple[str, ...]
    evidence: str
    advice: str
    first_step: int
    #: The share of training time that following the advice could save at most.
    time_at_stake: float | None = None
    #: The kinds of the findings that were left out, because this one is their likely cause.
    explains: tuple[str, ...] = ()
