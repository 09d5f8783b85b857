"""Follows a script from one optimizer or model to the next, with a run for each."""

from __future__ import annotations

import os
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from gradsift.attach.compat import autograd
from gradsift.attach.compat.patches import BACKWARD, OPTIMIZER_INIT
from gradsift.attach.graph.ops import Backward
from gradsift.attach.hooks.errors import reraise_if_users
from gradsift.attach.lifecycle.run import Run
from gradsift.attach.model.target import Modules, Target
from gradsift.errors import say
from gradsift.integrations import _by_hand
from gradsift.integrations._by_hand import HandUpdates
from gradsift.integrations._finder import Finder, held_by, owned_by, trains_weights
from gradsift.integrations._job import Job
from gradsift.integrations._script_values import ScriptValues
from gradsift.profiler.run import ProfileRun
from gradsift.store import Writer, delete_run

# An older optimizer has taken over after this many updates in a row. A GAN's critic makes five.
_TAKEOVER_UPDATES = 10
# A script may make an optimizer for every batch, and each search for a model walks the heap.
_MOST_SEARCHES = 50
# More backward passes than gradient accumulation explains: usually, and at the very most.
_MANY_PASSES, _MOST_PASSES = 32, 1024


class Follower:
    """Keeps a job attached to whatever the script is training now, and says what it missed.

    One run is open at a time. A new optimizer starts a new run at its model's next training pass.
    """

    def __init__(
        self,
        job: Job,
        models: Sequence[str],
        total_steps: int | None,
        start_step: int,
        on_start: Callable[[Run], None] | None,
    ) -> None:
        self.values = ScriptValues(job)
        #: The ids of the runs so far. They are 0 on every rank but the first.
        self.run_ids: list[int] = []
        #: Why the latest attempt to attach failed.
        self.failure: str | None = None
        self._job = job
        self._on_start = on_start
        self._total_steps = total_steps
        self._start_step = start_step
        self._pid = os.getpid()
        self._searches = 0
        self._said: set[str] = set()
        self._by_hand: HandUpdates | None = None
        self._tries_by_hand = True
        self._updates: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        # Since the run's first optimizer last updated: the others' updates by id, and the passes.
        self._in_a_row: Counter[int] = Counter()
        self._idle_passes = 0
        self._missed: Counter[str] = Counter()
        self._stopped = False
        self._finder = Finder(models, self._on_found, self._on_failure)
        OPTIMIZER_INIT.listen_to_results(self._on_creation)
        BACKWARD.listen(self._on_backward)

    @property
    def run(self) -> Run | None:
        return self._job.run

    @property
    def stores(self) -> bool:
        """Whether this process has a run, and is the one that writes it."""
        return self.run is not None and isinstance(self.run._writer, Writer)

    @property
    def by_hand(self) -> bool:
        """Whether the run is of a script that updates its weights without an optimizer."""
        return self.run is not None and isinstance(self.run._target.optimizers[0], HandUpdates)

    def end(self, error: BaseException | None) -> bool:
        """Returns False if the script neither trained nor was told why it could not be followed."""
        if os.getpid() != self._pid:
            return True
        self._stop()
        self._end_run(error)
        if self.stores and self._missed:
            counts = ", ".join(f"{count} by {name}" for name, count in self._missed.items())
            say(f"some weight updates are in no run: {counts}. A run follows one model at a time.")
        if self.stores and self._idle_passes > _MANY_PASSES:
            say(
                f"the last {self._idle_passes} backward passes are in no run, because no "
                "optimizer's step() followed them."
            )
        return bool(self.run_ids or self._said)

    def _stop(self) -> None:
        self._stopped = True
        self._finder.stop()
        self.values.stop()
        OPTIMIZER_INIT.stop(self._on_creation)
        BACKWARD.stop(self._on_backward)

    # Optimizers.

    def _on_creation(self, _: None, optimizer: Optimizer, *__: Any, **___: Any) -> None:
        if not isinstance(optimizer, HandUpdates) and trains_weights(optimizer):
            self._tries_by_hand = False
            self._updates[optimizer] = 0
            optimizer.register_step_post_hook(torch.compiler.disable(self._on_update))

    def _on_update(self, optimizer: Optimizer, *_: Any) -> None:
        self._updates[optimizer] = self._updates.get(optimizer, 0) + 1
        self._idle_passes = 0
        if self.run is None or self._stopped:
            return
        first, *others = self.run._target.optimizers
        if optimizer is first:
            self._in_a_row.clear()
            return
        if optimizer not in others:
            self._missed[type(optimizer).__name__] += 1
        self._in_a_row[id(optimizer)] += 1
        if self._in_a_row[id(optimizer)] == _TAKEOVER_UPDATES and self._searches < _MOST_SEARCHES:
            if optimizer in others:
                self._missed[type(optimizer).__name__] += _TAKEOVER_UPDATES
            self._finder.look_for(optimizer)

    def _on_found(self, model: Modules, optimizers: list[Optimizer]) -> None:
        self._count_search()
        if self._by_hand is not None:
            self._end_run(None)
        if self.run is None:
            self._start(model, optimizers, self._start_step)
            return
        before = self.run._target
        if not owned_by(model).isdisjoint(map(id, before.parameters)):
            step = self.run._lasting_log.next_step
            # Having trained for all its steps, the model is being reused for another fold.
            step = 0 if self._total_steps and step >= self._total_steps else step
            taken = set[int]().union(*map(held_by, optimizers))
            optimizers += [
                one
                for one in before.optimizers
                if not isinstance(one, HandUpdates)
                and taken.isdisjoint(held_by(one))
                and not owned_by(model).isdisjoint(held_by(one))
            ]
            self._start(model, optimizers, step, "with another optimizer")
        elif self._job.policy is None or _layers(Target(model, optimizers)) == _layers(before):
            self._start(model, optimizers, self._updates.get(optimizers[0], 0), "another model")
        else:
            self._say_once(
                "the script also trains a model with other layers. The policy is not applied to it."
            )

    def _on_failure(self, error: Exception) -> None:
        reraise_if_users(error)
        self.failure = str(error)
        self._count_search()
        self._tries_by_hand = False
        if self._job.policy is not None and not self._job.watching:
            self._said.add(str(error))
            raise error  # Training on without the policy would waste the run.
        rest = (
            "That model is left alone." if self._job.watching else "The script runs on, unprofiled."
        )
        self._say_once(f"{error} {rest}")

    def _count_search(self) -> None:
        self._searches += 1
        if self._searches == _MOST_SEARCHES:
            self._finder.stop()
            self._tries_by_hand = False
            say(
                f"the script has changed what it trains {_MOST_SEARCHES} times. No more runs start."
            )

    # Backward passes.

    def _on_backward(self, *args: Any, **kwargs: Any) -> Callable[[], None] | None:
        if os.getpid() != self._pid or autograd.in_backward():
            return None
        try:
            backward = Backward.of(*args, **kwargs)
            self._idle_passes += self._by_hand is None
            self.values.store()
            if self._by_hand is not None:
                self._by_hand.look_for_update()
            if self._tries_by_hand and backward.plain and not self._finder.looking:
                self._follow_by_hand(backward)
            self.values.take_loss(backward)
        except Exception as error:
            self._on_failure(error)
        return None if self._by_hand is None else self._after_backward

    def _after_backward(self) -> None:
        try:
            if self._by_hand is not None:
                self._by_hand.after_backward()
        except Exception as error:
            self._end_run(None)
            self._on_failure(error)

    def _follow_by_hand(self, backward: Backward) -> None:
        """With no optimizer, the script either updates its weights itself or does not train."""
        current = self._by_hand
        if current is not None and current.passes > _MOST_PASSES:
            self._tries_by_hand = False
            self._end_run(None)
            return
        if current is not None and current.in_use:
            return
        reached = _by_hand.parameters_behind(backward.roots)
        if not reached or (current is not None and current.holds_any(reached)):
            return
        if self._job.policy is not None:
            self._tries_by_hand = False
            self._say_once(
                "the script calls backward() before it has made a torch.optim optimizer. "
                "The policy is not applied until it makes one."
            )
            return
        model = self._finder.model_of(reached)
        self._count_search()
        roots = [model] if isinstance(model, nn.Module) else model.values()
        stand_in = HandUpdates([*dict.fromkeys(p for root in roots for p in root.parameters())])
        self._end_run(None)
        self._start(model, [stand_in], 0 if self.run else self._start_step, "another model")
        assert isinstance(self.run, ProfileRun)
        self.run._trace_from_second_step()
        self.run._writer.note(_by_hand.NOTE)
        self._by_hand = stand_in

    # Runs.

    def _start(
        self, model: Modules, optimizers: list[Optimizer], step: int, what: str = ""
    ) -> None:
        self._end_run(None)
        suffix = f"-{len(self.run_ids) + 1}" if self.run_ids else ""
        self._job.start(model, optimizers, self._total_steps, step, suffix=suffix)
        assert self.run is not None
        if self.run_ids and self.stores:
            say(f"the script now trains {what}, which is run {self.run.id} ({self.run.name}).")
        self.run_ids.append(self.run.id)
        self._in_a_row.clear()
        self._idle_passes = 0
        if self._on_start is not None:
            self._on_start(self.run)

    def _end_run(self, error: BaseException | None) -> None:
        by_hand, self._by_hand = self._by_hand, None
        self.values.store()
        if by_hand is not None:
            by_hand.look_for_update()
        if by_hand is None or by_hand.updates:
            self._job.end(error)
            return
        # The passes were not training. Only a run that finished is summed up.
        self._job.end(KeyboardInterrupt())
        run_id, stored = self.run_ids.pop(), self.stores
        self._job.run = None
        if stored:
            try:
                delete_run(self._job.db, run_id)
            except Exception as failure:
                reraise_if_users(failure)
                say(f"run {run_id} has no steps, and could not be removed. {failure}")

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            say(message)


def _layers(target: Target) -> list[str]:
    return [parameter.name for parameter in target.describe().parameters]
