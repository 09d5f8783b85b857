"""`gradsift.profile`."""

from __future__ import annotations

import contextlib
import shlex
import time
import typing
from collections.abc import Callable

import numpy as np
from torch import Tensor

from gradsift import advisor
from gradsift.attach.run import Draft, Run
from gradsift.attach.target import Modules, Optimizers, Target
from gradsift.errors import GradsiftError, say, warn, whole_number
from gradsift.profiler import plan
from gradsift.profiler.plan import Detail
from gradsift.profiler.statistics import Statistics
from gradsift.profiler.tracer import Tracer
from gradsift.profiler.weights import with_history
from gradsift.records import Status
from gradsift.store import Location, Writer, locate, read_run


def profile(
    model: Modules,
    optimizer: Optimizers,
    *,
    db: Location = None,
    name: str | None = None,
    steps: int = 1000,
    detail: Detail = "standard",
    probes: bool = True,
    start_step: int = 0,
) -> ProfileRun:
    """Watch the next `steps` weight updates, then take every hook off.

    Training is left bit for bit as it was. Bad arguments raise `GradsiftError` here; after that,
    a failure of the profiler is one warning, and training goes on.

    Args:
        model: A module, or a dict of named modules.
        optimizer: One optimizer or a list. A step is one update by the first.
        db: A path or an SQLite URL. The default is `GRADSIFT_DB`, or else `gradsift.db`.
        name: A name for the run, not all digits.
        steps: How many steps to watch.
        detail: "light" is gradient norms alone. "standard" adds sampled statistics on some steps,
            timings and kernels. "full" computes every statistic exactly at every step.
        probes: False forbids extra backward passes. This version makes none either way.
        start_step: The number of the first step, when training resumes.
    """
    steps = whole_number("steps", steps, 1)
    start_step = whole_number("start_step", start_step, 0)
    if detail not in typing.get_args(Detail):
        raise GradsiftError(f"detail must be 'light', 'standard' or 'full', not {detail!r}.")
    target = Target(model, optimizer)
    writer = Writer(
        locate(db),
        kind="profile",
        name=name,
        model=target.describe(),
        device=target.device_name(),
        planned_steps=steps,
        detail=detail,
    )
    return ProfileRun(target, writer, range(start_step, start_step + steps), detail)


class ProfileRun(Run):
    def __init__(self, target: Target, writer: Writer, steps: range, detail: Detail) -> None:
        super().__init__(target, writer, steps.start)
        self._steps = steps
        self._detail = detail
        self._broke = False
        self._statistics = Statistics(target, exact=detail == "full")
        self._tracer = Tracer(target, writer)
        self._guarded(self._tracer.begin, plan.tracing(detail, 0))

    def _on_backward(self, roots: list[Tensor]) -> Callable[[], None] | None:
        return self._tracer.on_backward(roots)

    def _before_update(self, optimizer: int, draft: Draft) -> None:
        if optimizer not in draft.updated:
            reading = plan.reading(self._detail, draft.step - self._steps.start)
            with np.errstate(all="ignore"):
                self._statistics.before_update(optimizer, draft.step, reading, draft.series)

    def _after_update(self, optimizer: int, draft: Draft) -> None:
        started = time.perf_counter()
        self._statistics.after_update(draft.series)
        if optimizer != 0:
            return
        self._tracer.end(draft, time.perf_counter() - started)
        if draft.step == self._steps.start:
            # Lazy parameters have their sizes by now, and the model may have moved.
            model = self._tracer.model or self._target.describe()
            self._writer.put(with_history(model, self._target))
            self._writer.set_device(self._target.device_name())
        if draft.step + 1 in self._steps:
            self._tracer.begin(plan.tracing(self._detail, draft.step + 1 - self._steps.start))

    def _on_stored(self, draft: Draft) -> None:
        if draft.step + 1 not in self._steps:
            self._end("finished")

    def _on_error(self, error: Exception) -> None:
        message = (
            f"The profiler stopped at step {self._open.step} on an error of its own "
            f"({type(error).__name__}: {error}). Training is not affected."
        )
        self._broke = True
        self._writer.note(message)
        with contextlib.suppress(Exception):
            self._end("finished")
        warn(message)

    def _detach(self) -> None:
        self._tracer.remove()
        self._statistics.release()

    def _end(self, status: Status) -> None:
        first_time = not self._ended
        super()._end(status)
        if first_time and status == "finished" and not self._broke:
            self._sum_up()

    def _sum_up(self) -> None:
        path = self._writer.path
        with contextlib.suppress(Exception):  # The writer has reported any trouble with the store.
            data = read_run(path, self.id)
            verdict = advisor.report(data).verdict
            say(f"profiled {data.info.steps} steps as run {self.id} ({self.name}).")
            say(verdict)
            say(f"see it with: gradsift dashboard --db {shlex.quote(str(path))}")
