"""`gradsift run`: runs a script in this process as `python` would, and attaches to its training."""

from __future__ import annotations

import functools
import importlib.abc
import importlib.machinery
import sys
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradsift.errors import say
from gradsift.integrations._printed import Pattern, PrintedValues
from gradsift.policy import Policy
from gradsift.store import Database

if TYPE_CHECKING:
    from gradsift.attach.lifecycle.run import Run
    from gradsift.integrations._follower import Follower
    from gradsift.profiler.trackers import LogTo

#: The modules of other libraries whose trainers log metrics or divide the loss.
_TRAINERS = (
    "lightning.pytorch",
    "pytorch_lightning",
    "transformers.trainer_callback",
    "accelerate.accelerator",
)


@dataclass
class Script:
    """A training script, and the options of `gradsift run` that say what to attach to it."""

    file: Path
    arguments: Sequence[str]
    policy: Policy | None
    db: Database
    name: str | None
    steps: int | None
    total_steps: int | None
    start_step: int
    models: Sequence[str]
    pattern: Pattern | None = None
    #: Called with each run as it starts.
    on_start: Callable[[Run], None] | None = None
    log_to: LogTo = None
    #: None until the script has imported torch.
    follower: Follower | None = None

    def run(self) -> None:
        """The script's own exit, or its exception, ends the process as it would have."""
        main = types.ModuleType("__main__")
        main.__file__ = str(self.file.absolute())
        sys.argv, sys.path[0] = [str(self.file), *self.arguments], str(self.file.resolve().parent)
        # Ours is kept alive. A spawned worker finds the script through the new one.
        self._replaced, sys.modules["__main__"] = sys.modules["__main__"], main
        printed = self.pattern and PrintedValues(self.pattern, self._on_printed)
        after_import("torch", self._watch)
        try:
            exec(compile(self.file.read_bytes(), main.__file__, "exec"), vars(main))
        except BaseException as error:
            self._end(error, printed)
            raise
        self._end(None, printed)

    def _watch(self) -> None:
        from gradsift.integrations._follower import Follower
        from gradsift.integrations._job import Job

        job = Job(self.policy, self.db, self.name, self.steps, self.log_to)
        self.follower = Follower(job, self.models, self.total_steps, self.start_step, self.on_start)
        for name in _TRAINERS:
            after_import(name, functools.partial(self.follower.values.listen_to, name))

    def _on_printed(self, name: str, value: float) -> None:
        if self.follower is not None:
            self.follower.values.add({name: value})

    def _end(self, error: BaseException | None, printed: PrintedValues | None) -> None:
        if printed is not None:
            printed.stop()
        found = self.follower is not None and self.follower.end(error)
        if error is not None and not isinstance(error, SystemExit):
            return
        if not found:
            say(
                f"found no training in {self.file}: no model's weights were updated from their "
                "gradients in this process. Nothing was stored."
            )
        elif printed is not None and self.follower is not None and self.follower.stores:
            printed.say_if_none_matched()


def after_import(name: str, action: Callable[[], None]) -> None:
    """The script must be the one to import torch: it may set OMP_NUM_THREADS or such first."""
    if name in sys.modules:
        action()
        return

    class Waiting(importlib.abc.MetaPathFinder):
        """Lets the other finders find the module, and calls `action` once it has loaded."""

        def find_spec(
            self, fullname: str, path: Any = None, target: Any = None
        ) -> importlib.machinery.ModuleSpec | None:
            if fullname != name:
                return None
            # Those before this one have had their turn.
            others = sys.meta_path[sys.meta_path.index(self) + 1 :]
            spec = next(filter(None, (one.find_spec(name, path) for one in others)), None)
            if spec is not None and spec.loader is not None:
                loader: Any = spec.loader
                load = loader.exec_module

                def load_and_act(module: types.ModuleType) -> None:
                    vars(loader).pop("exec_module", None)
                    load(module)
                    sys.meta_path.remove(self)
                    action()

                loader.exec_module = load_and_act
            return spec

    sys.meta_path.insert(0, Waiting())
