"""A callback for Transformers' `Trainer` that profiles a run, or applies a policy to it."""

from __future__ import annotations

import base64
import functools
import io
import json
import weakref
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import TrainerCallback, TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from gradsift.errors import GradsiftError, warn
from gradsift.files import write_text
from gradsift.integrations._job import GivenPolicy, Job
from gradsift.integrations._trainer_logs import numbers_in
from gradsift.store import Location

__all__ = ["GradsiftCallback"]

_KEY = "gradsift"


class GradsiftCallback(TrainerCallback):
    """Profiles the first `steps` of `Trainer.train`, or applies `policy` to all of it.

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
        steps: int = 1000,
    ) -> None:
        self._job = Job(policy, db, name, steps)
        # The trainer tells no callback of an exception, so the run ends with the trainer.
        weakref.finalize(self, self._job.end, RuntimeError()).atexit = False

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: Any, **given: Any
    ) -> None:
        self._job.end(RuntimeError())  # An earlier `train` that never reached its end.
        callbacks: Any = state.stateful_callbacks
        packed, saved = callbacks.pop(_KEY, None), None
        if packed is not None and self._job.policy is not None:
            saved = torch.load(io.BytesIO(base64.b64decode(packed)), "cpu", weights_only=True)
        model = given["model"]
        self._job.start(model, given["optimizer"], state.max_steps, state.global_step, saved)
        if self._job.policy is not None and self._job.policy.rules and _needlessly_forced(model):
            model.disable_input_require_grads()
            self._job.on_end(functools.partial(_force_again, model))

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: Any, **given: Any
    ) -> None:
        self._job.log(numbers_in(given["logs"]))

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: Any, **given: Any
    ) -> None:
        """The trainer's state file is all that a callback is given when training resumes."""
        if not args.should_save or not (ours := self._job.state()):
            return
        torch.save(ours, packed := io.BytesIO())
        folder = Path(args.output_dir or "") / f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}"
        file = folder / TRAINER_STATE_NAME
        try:
            saved = json.loads(file.read_text("utf-8"))
            saved["stateful_callbacks"][_KEY] = base64.b64encode(packed.getvalue()).decode()
            write_text(file, json.dumps(saved, indent=2, sort_keys=True) + "\n", replace=True)
        except (OSError, GradsiftError) as error:
            warn(
                f"The policy's state could not be added to {folder} ({error}). A run that resumes "
                "from there starts the policy's averages and guards afresh."
            )

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: Any, **given: Any
    ) -> None:
        self._job.end()


def _force_again(model: Any) -> None:
    # A later `train` has already done so, if it is what ends a run that an exception left open.
    if not model._require_grads_hooks:
        model.enable_input_require_grads()


def _needlessly_forced(model: nn.Module) -> bool:
    """Whether checkpointing makes the embedding's output require a gradient, for no need.

    Only a reentrant checkpoint needs that, and it makes the forward pass record frozen layers.
    """
    functions = (vars(module).get("_gradient_checkpointing_func") for module in model.modules())
    reentrant = [
        getattr(one, "keywords", {}).get("use_reentrant", True) for one in functions if one
    ]
    return bool(getattr(model, "_require_grads_hooks", None) and reentrant and not any(reentrant))
