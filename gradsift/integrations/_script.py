"""`gradsift run`: runs a script in this process as `python` would, and attaches to its training."""

from __future__ import annotations

import importlib.abc
import importlib.machinery
import sys
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradsift.errors import say
from gradsift.policy import Policy
from gradsift.store import Database

if TYPE_CHECKING:
    from torch.optim import Optimizer

    from gradsift.attach.model.target import Modules
    from gradsift.integrations._job import Job


@dataclass
class Script:
    """A training script, and the options of `gradsift run` that say what to attach to it."""

    file: Path
    arguments: Sequence[str]
    policy: Policy | None
    db: Database
    name: str | None
    steps: int
    total_steps: int | None
    start_step: int
    models: Sequence[str]
    _job: Job | None = None
    _decided: bool = False

    def run(self) -> None:
        """The script's own exit, or its exception, ends the process as it would have."""
        main = types.ModuleType("__main__")
        main.__file__ = str(self.file.absolute())
        sys.argv, sys.path[0] = [str(self.file), *self.arguments], str(self.file.resolve().parent)
        # Ours is kept alive. A spawned worker finds the script through the new one.
        self._replaced, sys.modules["__main__"] = sys.modules["__main__"], main
        _after_import("torch", self._watch)
        try:
            exec(compile(self.file.read_bytes(), main.__file__, "exec"), vars(main))
        except BaseException as error:
            self._end(error)
            raise
        self._end(None)

    def _watch(self) -> None:
        from gradsift.integrations._finder import Finder

        self._finder = Finder(self.models, self._attach, self._give_up)

    def _attach(self, model: Modules, optimizers: list[Optimizer]) -> None:
        from gradsift.attach.compat.patches import BACKWARD
        from gradsift.integrations._job import Job

        self._decided = True
        self._job = Job(self.policy, self.db, self.name, self.steps)
        self._job.start(model, optimizers, self.total_steps, self.start_step)
        assert self._job.run is not None
        listener = self._job.run._target.error_handler.wrap(self._log_loss)
        BACKWARD.listen(listener)
        self._job.on_end(lambda: BACKWARD.stop(listener))

    def _log_loss(self, *args: Any, **kwargs: Any) -> None:
        from gradsift.attach.graph.ops import Backward

        assert self._job is not None
        if (loss := Backward.of(*args, **kwargs).loss()) is not None:
            self._job.log(loss=loss)

    def _give_up(self, error: Exception) -> None:
        self._decided = True
        if self.policy is not None:  # Training on without it would waste the run.
            raise error
        say(f"{error} The script runs on, unprofiled.")

    def _end(self, error: BaseException | None) -> None:
        if self._job is not None:
            self._job.end(error)
        elif not self._decided and (error is None or isinstance(error, SystemExit)):
            say(
                f"found no training in {self.file}: no torch.optim optimizer's model was run with "
                "gradients in this process. Nothing was stored."
            )


def _after_import(name: str, action: Callable[[], None]) -> None:
    """The script must be the one to import torch: it may set OMP_NUM_THREADS or such first."""
    if name in sys.modules:
        action()
        return

    class Waiting(importlib.abc.MetaPathFinder):
        """Lets the other finders find the module, and calls `action` once it has loaded."""

        def find_spec(
            self, fullname: str, *_: Any, **__: Any
        ) -> importlib.machinery.ModuleSpec | None:
            if fullname != name:
                return None
            others = (one.find_spec(name, None) for one in sys.meta_path if one is not self)
            spec = next((found for found in others if found is not None), None)
            if spec is not None and spec.loader is not None:
                loader: Any = spec.loader
                load = loader.exec_module

                def load_and_act(module: types.ModuleType) -> None:
                    del loader.exec_module
                    load(module)
                    sys.meta_path.remove(self)
                    action()

                loader.exec_module = load_and_act
            return spec

    sys.meta_path.insert(0, Waiting())
