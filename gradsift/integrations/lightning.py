"""A Lightning callback that profiles a run, or applies a policy to it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from gradsift.integrations._job import GivenPolicy, Job
from gradsift.integrations._trainer_logs import lightning_logs, numbers_in
from gradsift.store import Location

__all__ = ["GradsiftCallback"]


class GradsiftCallback(Callback):
    """Profiles the first `steps` of `Trainer.fit`, or applies `policy` to all of it.

    It stores every number that the trainer logs, also after the profiled steps. The total steps
    come from the trainer, and the policy's state goes into its checkpoints. `db` and `name` are as
    for `gradsift.profile`.
    """

    def __init__(
        self,
        policy: GivenPolicy = None,
        *,
        db: Location = None,
        name: str | None = None,
        steps: int | None = 1000,
    ) -> None:
        self._job = Job(policy, db, name, steps)
        self._loaded: dict[str, Any] | None = None
        self._has_loss = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        lightning_logs("lightning.pytorch").listen(self._on_log)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        lightning_logs("lightning.pytorch").stop(self._on_log)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # With several optimizers Lightning counts the steps of all, and we those of the first.
        count = len(trainer.optimizers)
        total = trainer.estimated_stepping_batches
        total_steps = int(total) if 0 < total < math.inf else None
        if total_steps is not None and total_steps == trainer.max_steps:
            total_steps = math.ceil(total_steps / count)
        # A second `fit` with no checkpoint goes on from where the first one ended.
        state = self._loaded or (self._job.state() if trainer.global_step else None)
        self._loaded = None
        self._job.start_or_warn(
            pl_module, trainer.optimizers, total_steps, trainer.global_step // count, state
        )

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, Tensor) and self._job.run is not None:
            self._has_loss = True
            # Lightning has divided it among the micro-batches.
            self._job.run.log(loss=loss.detach() * trainer.accumulate_grad_batches)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._job.end()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self.teardown(trainer, pl_module, "")
        # After SIGTERM, Lightning leaves by an exit with no error code.
        self._job.end(KeyboardInterrupt() if trainer.received_sigterm else exception)

    def state_dict(self) -> dict[str, Any]:
        return self._loaded or self._job.state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict if self._job.policy is not None else None

    def _on_log(self, connector: Any, metrics: Mapping[str, Any], *_: Any, **__: Any) -> None:
        if self in connector.trainer.callbacks:
            values = numbers_in(metrics)
            if self._has_loss and self._job.watching:
                values.pop("loss", None)  # Every micro-batch's is stored already.
            self._job.log(values)
