"""The values that `gradsift run` collects from a script: its loss, its output and its trainer's."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any, SupportsFloat

from torch import Tensor

from gradsift.attach.compat.patches import FunctionPatch, Listener, trainer_patch
from gradsift.attach.graph.ops import Backward
from gradsift.integrations._job import Job
from gradsift.integrations._trainer_logs import lightning_logs, numbers_in


class ScriptValues:
    """Holds a script's latest values until its next backward pass, and then stores them.

    So of two evaluations with no training between them the later one counts, and a `loss` that
    the script reports itself replaces the one that it called `backward` on.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._held: dict[str, SupportsFloat] = {}
        self._loss: Tensor | None = None
        # For each library in use: the number of micro-batches that it divides the loss by.
        self._divisors: dict[str, Callable[[], int]] = {}
        self._listening: list[tuple[FunctionPatch, Listener]] = []

    def add(self, values: Mapping[str, SupportsFloat]) -> None:
        """It may be called from any thread."""
        if self._job.run is not None:
            self._held.update(values)

    def take_loss(self, backward: Backward) -> None:
        if self._job.watching and (loss := backward.loss()) is not None:
            # Transformers' trainer may leave the division to Accelerate.
            self._loss = loss * max((divisor() for divisor in self._divisors.values()), default=1)

    def store(self) -> None:
        held, self._held = self._held, {}
        loss, self._loss = self._loss, None
        self._job.log(held)
        run = self._job.run
        if run is not None and loss is not None and "loss" not in run._lasting_log.logged:
            run._lasting_log.store({"loss": loss})

    def listen_to(self, module_name: str) -> None:
        """Follow the trainer in a module that the script has imported."""
        module = sys.modules[module_name]
        if module_name.startswith("accelerate"):
            self._listen(trainer_patch(module.Accelerator, "backward"), self._on_accelerate)
        elif module_name.startswith("transformers"):
            self._listen(trainer_patch(module.CallbackHandler, "call_event"), self._on_event)
        else:
            self._listen(trainer_patch(module.Trainer, "fit"), self._on_fit)
            self._listen(lightning_logs(module_name), self._on_log)

    def stop(self) -> None:
        for patch, listener in self._listening:
            patch.stop(listener)

    def _listen(self, patch: FunctionPatch, listener: Listener) -> None:
        patch.listen(listener)
        self._listening.append((patch, listener))

    def _divide(self, library: str, divisor: Callable[[], int]) -> Callable[[], Any]:
        """Returns what ends it."""
        self._divisors[library] = divisor
        return lambda: self._divisors.pop(library, None)

    def _on_accelerate(self, accelerator: Any, *_: Any, **__: Any) -> Callable[[], None]:
        return self._divide("accelerate", lambda: accelerator.gradient_accumulation_steps)

    def _on_fit(self, trainer: Any, *_: Any, **__: Any) -> Callable[[], None]:
        return self._divide("lightning", lambda: trainer.accumulate_grad_batches)

    def _on_event(self, handler: Any, event: str, args: Any, *_: Any, **given: Any) -> None:
        if event == "on_train_begin":
            self._divide("transformers", lambda: args.gradient_accumulation_steps)
        elif event == "on_train_end":
            self._divisors.pop("transformers", None)
        elif event == "on_log":
            self._on_log(handler, given["logs"])

    def _on_log(self, _: Any, metrics: Mapping[str, Any], *__: Any, **___: Any) -> None:
        values = numbers_in(metrics)
        if self._job.watching or self._loss is not None:
            values.pop("loss", None)  # Every step's is stored already.
        self.add(values)
