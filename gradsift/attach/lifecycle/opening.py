"""Opens a run's place in the store. Of several processes, one writes."""

from __future__ import annotations

import multiprocessing
from typing import Any

import torch.distributed as dist

from gradsift.attach.compat import engines
from gradsift.attach.distributed.channel import RankChannel
from gradsift.attach.model.target import Target
from gradsift.errors import StoreError
from gradsift.records import RunData, RunKind
from gradsift.store import Location, Writer, locate, read_run, run_name

_LONGEST_OUTAGE_S = 600.0


class NullWriter:
    """Stands in for the writer in a process that stores nothing."""

    stored = False

    def __init__(self, name: str, channel: RankChannel | None) -> None:
        self.name = name
        self._channel = channel

    @property
    def id(self) -> int:
        return 0 if self._channel is None else self._channel.run_id()

    def _ignore(self, _: object) -> None:
        pass

    put = put_later = note = set_device = flush = close = _ignore


AnyWriter = Writer | NullWriter


def open_run(
    target: Target, db: Location, kind: RunKind, name: str | None, **details: Any
) -> tuple[AnyWriter, RankChannel | None]:
    path, model = locate(db), target.describe()
    # A spawned DataLoader worker runs the script's top level again.
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        return NullWriter(run_name(name, model, kind), None), None
    ranks = target.parallelism.ranks if target.parallelism else ()
    if ranks and dist.get_rank() != ranks[0]:
        name = run_name(name, model, kind)
        channel = RankChannel(ranks, kind, 0)
        return NullWriter(name, channel), channel
    writer = Writer(path, kind=kind, name=name, model=model, device=target.device_name(), **details)
    if not ranks and engines.world_size() > 1:
        writer.note(
            f"This is rank {dist.get_rank()} of {engines.world_size()} alone: when the run began, "
            "the model was under neither DDP nor FSDP2."
        )
    return writer, RankChannel(ranks, kind, writer.id) if len(ranks) > 1 else None


def read_back(writer: AnyWriter) -> RunData:
    """A run that has ended, for a caller who cannot go on without it."""
    if not isinstance(writer, Writer) or not writer.flush(_LONGEST_OUTAGE_S):
        raise StoreError(f"The run {writer.name} could not be stored. Check its database.")
    return read_run(writer.path, writer.id)
