"""A trial under `torchrun`. The first rank conducts it, and every rank starts each of its runs."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gradsift.errors import GradsiftError
from gradsift.trials.messages import Request
from gradsift.trials.process import RunProcess

_POLL_S = 0.05


class Ranks:
    """The processes that were each given the trial's command. Without a launcher, that is one.

    They talk through the key-value store that the launcher's variables name.
    """

    def __init__(self) -> None:
        launched = all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
        self.rank, self.count = 0, 1
        self._store: Any = None
        self._run_store: Any = None
        self._run = 0
        if launched:
            store, self.rank, self.count = next(_distributed().rendezvous("env://"))
            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
            self._store = _distributed().PrefixStore(f"gradsift-trial/{attempt}", store)

    # On the first rank.

    def start(self, request: Request, log: Path) -> RunProcess:
        """Start a run on every rank."""
        if self._store is None:
            return RunProcess(request, log)
        # The launcher's store has the earlier runs' keys, so each run's ranks meet in a new one.
        host = os.environ["MASTER_ADDR"]
        self._run_store = _distributed().TCPStore(host, 0, is_master=True, wait_for_workers=False)
        port = self._run_store.port
        self._run += 1
        # Each rank has been given the database itself. Its URL may hold a password.
        order = {"request": request.model_dump() | {"db": None}, "log": str(log), "port": port}
        self._store.set(self._key("order"), json.dumps(order))
        return RunProcess(request, log, _store_at(port))

    def stop(self) -> None:
        """End the other ranks' processes. Do so first, or they would crash when ours ends."""
        if self._store is not None:
            self._store.set(self._key("stop"), "")
            self.wait()

    def wait(self) -> None:
        """Until the other ranks' processes have ended. After a crash, the launcher ends the job."""
        _until(lambda: self.count == 1 or self._store.add(self._key("done"), 0) == self.count - 1)

    def finish(self) -> None:
        if self._store is not None:
            self._run += 1
            self._store.set(self._key("order"), "null")
            self.wait()

    # On the others.

    def follow(self, db: str | None) -> None:
        """Start the runs that the first rank asks for, until it has finished."""
        while True:
            self._run += 1
            _until(lambda: self._store.check([self._key("order")]))
            if order := json.loads(self._store.get(self._key("order"))):
                request = Request.model_validate(order["request"] | {"db": db})
                self._take_part(request, Path(order["log"]), order["port"])
            self._store.add(self._key("done"), 1)
            if not order:
                return

    def _take_part(self, request: Request, log: Path, port: int) -> None:
        def stopped() -> bool:
            return self._store.check([self._key("stop")])

        log = log.with_suffix(f".rank{self.rank}.log")
        with RunProcess(request, log, _store_at(port)) as process:
            while (code := process.wait()) is None and not stopped():
                pass
        if code and not stopped():
            if process.report.refusal is not None:
                raise GradsiftError(process.report.refusal)
            raise process.crash(f"On rank {self.rank}, the run {request.name}")

    def _key(self, name: str) -> str:
        return f"{self._run}/{name}"


def _distributed() -> Any:
    """Only a trial under a launcher needs torch in this process."""
    import torch.distributed

    return torch.distributed


def _store_at(port: int) -> dict[str, str]:
    return {"MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "True"}


def _until(condition: Callable[[], bool]) -> None:
    """The store's own waiting has a time limit, and cannot be interrupted."""
    while not condition():
        time.sleep(_POLL_S)
