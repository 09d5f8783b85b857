"""A callback for Transformers' `Trainer` that profiles a run, or applies a policy to it."""

from __future__ import annotations

import base64
import functools
import io
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import TrainerCallback, TrainerState, TrainingArguments

from gradsift.attach.compat import engines
from gradsift.attach.compat.patches import trainer_patch
from gradsift.integrations._job import GivenPolicy, Job
from gradsift.integrations._trainer_logs import numbers_in
from gradsift.store import Location

__all__ = ["GradsiftCallback"]

_KEY = "gradsift"
# The trainer's state file is all that a callback is given when training resumes. It is not told
# where that file is saved, which in a hyperparameter search is up to the search's back end.
_STATE_SAVING = trainer_patch(TrainerState, "save_to_json")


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
        steps: int | None = 1000,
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
        # With several GPUs in one process, the trainer has wrapped the model that it shows us.
        trained = engines.data_parallel_of(model) if args.n_gpu > 1 else model
        optimizer = given["optimizer"]
        self._job.start_or_warn(trained, optimizer, state.max_steps, state.global_step, saved)
        if self._job.policy is None:
            return
        adding = functools.partial(_add_state, self._job, state)
        _STATE_SAVING.listen(adding)
        self._job.on_end(functools.partial(_STATE_SAVING.stop, adding))
        if self._job.policy.rules and _needlessly_forced(model):
            model.disable_input_require_grads()
            self._job.on_end(functools.partial(_force_again, model))

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: Any, **given: Any
    ) -> None:
        self._job.log(numbers_in(given["logs"]))

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: Any, **given: Any
    ) -> None:
        self._job.end()


def _add_state(
    job: Job, trainers: TrainerState, saving: TrainerState, *_: Any, **__: Any
) -> Callable[[], Any] | None:
    """Put the policy's state into the trainer's, for as long as that is being saved."""
    if saving is not trainers:
        return None
    torch.save(job.state(), packed := io.BytesIO())
    callbacks: Any = saving.stateful_callbacks
    callbacks[_KEY] = base64.b64encode(packed.getvalue()).decode()
    return functools.partial(callbacks.pop, _KEY, None)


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
