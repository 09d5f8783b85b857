"""Messages between the ranks of one run, through the key-value store that they met through.

A collective of our own would hang the job as soon as one rank's run had stopped, or never begun.
"""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import struct
import time
from typing import Any, TypeVar

import torch.distributed as dist

from gradsift.attach.compat.engines import key_value_store
from gradsift.errors import GradsiftError
from gradsift.records import RunKind

_T = TypeVar("_T")
# A frame's sender and length. The store takes 8 MB at once.
_HEAD, _FRAME = struct.Struct("<II"), 4 << 20
#: What a store raises when it is gone, as after `destroy_process_group`.
GONE = (RuntimeError, ValueError, OSError)


class RankChannel:
    """Creating one takes this rank's seat. Each rank's n-th run of a kind meets the others'."""

    def __init__(self, ranks: tuple[int, ...], kind: RunKind, run_id: int) -> None:
        self.ranks = ranks
        self.rank = dist.get_rank()
        self._complete = False
        self._left = False
        self._exchanges = 0
        self._run_id = run_id
        store, attempt = key_value_store(), os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        family = f"gradsift/{attempt}/{ranks[0]}+{len(ranks)}/{kind}"
        self._counter = f"{family}/runs/{self.rank}"
        self._prefix = f"{family}/{store.add(self._counter, 1)}/"
        if self.leads:
            store.set(self._prefix + "id", str(run_id))
        self._count("seats", 1)

    @property
    def leads(self) -> bool:
        return self.rank == self.ranks[0]

    def run_id(self) -> int:
        """The first rank's. 0 until every rank has attached."""
        with contextlib.suppress(*GONE):
            if not self._run_id and self.complete():
                self._run_id = int(key_value_store().get(self._prefix + "id"))
        return self._run_id

    def complete(self) -> bool:
        """Whether every rank has attached. After one of the engine's collectives, that is final."""
        if not self._complete and not self._left:
            self._complete = self._count("seats") == len(self.ranks)
        return self._complete

    def leave(self) -> None:
        with contextlib.suppress(*GONE):
            if self._left:
                return
            if self.complete():
                self.signal("left")
            else:  # The ranks that never came must find us in step when they start a run.
                self._count("seats", -1)
                key_value_store().add(self._counter, -1)
        self._left = True

    def signal(self, name: str) -> None:
        self._count(name, 1)

    def signalled(self, name: str) -> bool:
        return self._count(name) > 0

    def post(self, box: str, message: object) -> None:
        store, packed = key_value_store(), pickle.dumps(message)
        for start in range(0, len(packed), _FRAME):
            frame = packed[start : start + _FRAME]
            store.append(self._prefix + box, _HEAD.pack(self.rank, len(frame)) + frame)
        self._count(f"{box}/posted", 1)

    def wait_for(self, box: str, senders: int, timeout_s: float) -> bool:
        """False if they have not all posted by then, or one never will."""
        started = time.monotonic()
        while self._count(f"{box}/posted") < senders:
            waited = time.monotonic() - started
            if waited >= timeout_s or self.signalled("left"):
                return self._count(f"{box}/posted") >= senders
            time.sleep(min(0.01, max(5e-5, waited / 8)))
        return True

    def collect(self, box: str, readers: int = 1) -> dict[int, Any]:
        """The messages by rank, in order. The last reader removes them."""
        store = key_value_store()
        stream = io.BytesIO(store.get(self._prefix + box))
        if readers == 1 or self._count(f"{box}/read", 1) == readers:
            for key in (box, f"{box}/posted", f"{box}/read")[: 2 + (readers > 1)]:
                store.delete_key(self._prefix + key)
        frames: dict[int, list[bytes]] = {}
        while head := stream.read(_HEAD.size):
            rank, length = _HEAD.unpack(head)
            frames.setdefault(rank, []).append(stream.read(length))
        return {rank: pickle.loads(b"".join(frames[rank])) for rank in self.ranks if rank in frames}

    def exchange(self, message: _T) -> list[_T]:
        """Every rank's message, for every rank. It waits as long as a collective would."""
        self._exchanges += 1
        box, size = f"all/{self._exchanges}", len(self.ranks)
        self.post(box, message)
        if not self.wait_for(box, size, key_value_store().timeout.total_seconds()):
            raise GradsiftError(
                "Another rank has stopped applying the policy, so this one cannot go on. "
                "Keep the run open for the same steps on every rank."
            )
        return list(self.collect(box, size).values())

    def _count(self, name: str, more: int = 0) -> int:
        return key_value_store().add(self._prefix + name, more)
