"""What every integration does once it has found a model and its optimizers."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any, SupportsFloat

from gradsift.attach.compat import engines
from gradsift.attach.lifecycle.run import Run
from gradsift.attach.model.target import Modules, Optimizers
from gradsift.errors import UnsupportedError, warn, whole_number
from gradsift.perforate.run import AppliedRun, apply
from gradsift.policy import Policy
from gradsift.policy.schema import as_policy
from gradsift.profiler import profile
from gradsift.profiler.trackers import LogTo, check_log_to
from gradsift.store import Location, locate

GivenPolicy = Policy | str | os.PathLike[str] | None


class Job:
    """A profile, or with a policy an applied run. Bad options raise here, before any training."""

    def __init__(
        self,
        policy: GivenPolicy,
        db: Location,
        name: str | None,
        steps: int | None,
        log_to: LogTo = None,
    ) -> None:
        self.policy = None if policy is None else as_policy(policy)
        self.run: Run | None = None
        # Now, as a trainer or a script may change the working directory.
        self.db = locate(db)
        self._name = name
        self._steps = None if steps is None else whole_number("steps", steps, 1)
        check_log_to(log_to)
        self._log_to = log_to

    def start(
        self,
        model: Modules,
        optimizers: Optimizers,
        total_steps: int | None,
        start_step: int,
        state: Mapping[str, Any] | None = None,
        suffix: str = "",
    ) -> None:
        """End the run before, and start another. `suffix` is added to a name that the user gave."""
        self.end()
        engines.refuse_deepspeed(optimizers)
        name = self._name and self._name + suffix if suffix else self._name
        where: dict[str, Any] = {"db": self.db, "name": name, "start_step": start_step}
        if self.policy is None:
            steps = self._steps
            if steps is not None and total_steps is not None:
                steps = min(steps, max(1, total_steps - start_step))
            self.run = profile(model, optimizers, steps=steps, log_to=self._log_to, **where)
            self.run._lasting_log.count_steps()
            return
        self.run = run = apply(model, optimizers, self.policy, total_steps=total_steps, **where)
        if state:
            try:
                run.load_state_dict(state)
            except Exception as error:
                self.end(error)
                raise

    def start_or_warn(self, *arguments: Any) -> None:
        """As `start`, but a trainer that was only to be profiled goes on if it cannot be."""
        try:
            self.start(*arguments)
        except UnsupportedError as error:
            if self.policy is not None:
                raise
            self.run = None
            warn(f"{error} Training goes on, unprofiled.")

    def on_end(self, action: Callable[[], None]) -> None:
        """Have this called when the run that has just started ends, in whatever way."""
        assert self.run is not None
        if self.run._closer.ended:
            action()
        else:
            self.run._closer.finally_call.append(action)

    @property
    def watching(self) -> bool:
        """False before the first run, and once a profile has seen its steps."""
        return self.run is not None and not self.run._closer.ended

    def log(self, values: Mapping[str, SupportsFloat]) -> None:
        """Store values with the latest run, even if it has ended."""
        if self.run is not None and values:
            self.run._lasting_log.log(values)

    def state(self) -> dict[str, Any]:
        """Empty for a profile, which has nothing to resume."""
        return self.run.state_dict() if isinstance(self.run, AppliedRun) else {}

    def end(self, error: BaseException | None = None) -> None:
        if self.run is not None:
            self.run.__exit__(None if error is None else type(error), error, None)
