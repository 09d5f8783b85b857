"""Opens a run's place in the store. Of several processes, one writes."""

from __future__ import annotations

import multiprocessing
from typing import Any

import torch.distributed as dist

from gradsift.attach.compat import engines
from gradsift.attach.distributed.channel import Team
from gradsift.attach.model.target import Target
from gradsift.errors import StoreError
from gradsift.records import RunData, RunKind
from gradsift.store import Location, Writer, locate, read_run, run_name

_LONGEST_OUTAGE_S = 600.0


class Unwritten:
    """Stands in for the writer in a process that stores nothing."""

    stored = False

    def __init__(self, name: str, team: Team | None) -> None:
        self.name = name
        self._team = team

    @property
    def id(self) -> int:
        return 0 if self._team is None else self._team.run_id()

    def _ignore(self, _: object) -> None:
        pass

    put = note = set_device = flush = close = _ignore


Sink = Writer | Unwritten


def open_run(
    target: Target, db: Location, kind: RunKind, name: str | None, **details: Any
) -> tuple[Sink, Team | None]:
    path, model = locate(db), target.describe()
    # A spawned DataLoader worker runs the script's top level again.
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        return Unwritten(run_name(name, model, kind), None), None
    ranks = target.spread.ranks if target.spread else ()
    if ranks and dist.get_rank() != ranks[0]:
        name = run_name(name, model, kind)
        team = Team(ranks, kind, 0)
        return Unwritten(name, team), team
    writer = Writer(path, kind=kind, name=name, model=model, device=target.device_name(), **details)
    if not ranks and engines.world_size() > 1:
        writer.note(
            f"This is rank {dist.get_rank()} of {engines.world_size()} alone: when the run began, "
            "the model was under neither DDP nor FSDP2."
        )
    return writer, Team(ranks, kind, writer.id) if len(ranks) > 1 else None


def read_back(writer: Sink) -> RunData:
    """A run that has ended, for a caller who cannot go on without it."""
    if not isinstance(writer, Writer) or not writer.flush(_LONGEST_OUTAGE_S):
        raise StoreError(f"The run {writer.name} could not be stored. Check its database.")
    return read_run(writer.path, writer.id)
