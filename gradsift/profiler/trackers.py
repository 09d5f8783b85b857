"""Sends a profile's headline statistics and its findings to an experiment tracker."""

from __future__ import annotations

import importlib
import importlib.util
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

from gradsift.advisor.findings import in_words
from gradsift.attach.hooks.errors import reraise_if_users
from gradsift.errors import GradsiftError, warn
from gradsift.profiler.headline import Headline
from gradsift.records import Finding

Values = Mapping[str, float | str]
LogTo = Literal["tensorboard", "wandb", "mlflow"] | Callable[[int, Values], object] | None

_EVERY = 10


class _Tracker:
    """A connection to one library. It is made at the first values, after the user's own set-up."""

    def __init__(self, name: str) -> None:
        raise NotImplementedError

    def log(self, step: int, values: Values) -> None:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError


class _TensorBoard(_Tracker):
    """Writes to a folder of its own under `runs/`, where torch's own writers do."""

    def __init__(self, name: str) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(comment="-gradsift")

    def log(self, step: int, values: Values) -> None:
        for key, value in values.items():
            (self._writer.add_text if isinstance(value, str) else self._writer.add_scalar)(
                key, value, step
            )

    def close(self) -> None:
        self._writer.close()


class _WeightsAndBiases(_Tracker):
    """Joins the user's run if there is one, and never moves its step counter."""

    def __init__(self, name: str) -> None:
        self._wandb = wandb = importlib.import_module("wandb")
        self._own = wandb.run is None
        self._run = wandb.init(name=name, reinit="create_new") if self._own else wandb.run
        self._run.define_metric("gradsift/*", step_metric="gradsift/step")

    def log(self, step: int, values: Values) -> None:
        if not self._own and self._wandb.run is not self._run:  # The script has finished it.
            return
        texts = {key: value for key, value in values.items() if isinstance(value, str)}
        self._run.summary.update(texts)
        if numbers := {key: value for key, value in values.items() if key not in texts}:
            self._run.log({**numbers, "gradsift/step": step}, commit=self._own)

    def close(self) -> None:
        if self._own:
            self._run.finish()


class _MLflow(_Tracker):
    """Joins the active run if there is one. A run of its own never becomes the active one."""

    def __init__(self, name: str) -> None:
        self._mlflow = mlflow = importlib.import_module("mlflow")
        self._client, active = mlflow.MlflowClient(), mlflow.active_run()
        self._own, self._sent = active is None, None
        if active is None:
            experiment = self._client.get_experiment_by_name("gradsift")
            number = (
                experiment.experiment_id
                if experiment
                else self._client.create_experiment("gradsift")
            )
            active = self._client.create_run(number, run_name=name)
        self._id = active.info.run_id

    def log(self, step: int, values: Values) -> None:
        entities, now = self._mlflow.entities, int(1e3 * time.time())
        self._sent = self._client.log_batch(
            self._id,
            [entities.Metric(k, v, now, step) for k, v in values.items() if not isinstance(v, str)],
            tags=[entities.RunTag(k, v) for k, v in values.items() if isinstance(v, str)],
            synchronous=False,
        )

    def close(self) -> None:
        if self._sent is not None:
            self._sent.wait()
        if self._own:
            self._client.set_terminated(self._id)


_TRACKERS = {"tensorboard": _TensorBoard, "wandb": _WeightsAndBiases, "mlflow": _MLflow}


def check_log_to(log_to: Any) -> None:
    if log_to is None or callable(log_to):
        return
    if not isinstance(log_to, str) or log_to not in _TRACKERS:
        raise GradsiftError(
            f"log_to must be {', '.join(map(repr, _TRACKERS))} or a function, not {log_to!r}."
        )
    if importlib.util.find_spec(log_to) is None:
        raise GradsiftError(f"{log_to} is not installed. Install it with: pip install {log_to}")


class TrackerLog:
    """Sends every tenth step, and each finding as it changes. After a failure it sends nothing."""

    def __init__(self, log_to: LogTo, name: str) -> None:
        self._log_to, self._name = log_to, name
        self._tracker: _Tracker | None = None
        self._step = 0
        self._sent: dict[str, str] = {}

    @property
    def on(self) -> bool:
        return self._log_to is not None

    def add_step(self, step: int, headline: Headline) -> None:
        self._step = step
        if step % _EVERY == 0:
            pairs = headline._asdict().items()
            self._send({f"gradsift/{name}": value for name, value in pairs if value is not None})

    def add_findings(self, findings: Iterable[Finding]) -> None:
        texts = {f"gradsift/findings/{one.kind}": in_words(one) for one in findings}
        if new := {key: text for key, text in texts.items() if self._sent.get(key) != text}:
            self._sent |= new
            self._send(new)

    def close(self) -> None:
        if self._tracker is not None:
            self._attempt(self._tracker.close)
        self._log_to = self._tracker = None

    def _send(self, values: Values) -> None:
        def send() -> None:
            if callable(self._log_to):
                self._log_to(self._step, values)
            elif self._log_to is not None:
                self._tracker = self._tracker or _TRACKERS[self._log_to](self._name)
                self._tracker.log(self._step, values)

        self._attempt(send)

    def _attempt(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            reraise_if_users(error)
            if self._log_to is not None:
                warn(
                    f"gradsift could not log to the tracker ({type(error).__name__}: {error}), and "
                    "sends it nothing more. Training and the profile are not affected."
                )
            self._log_to = None
