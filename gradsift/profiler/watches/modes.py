"""Notices a model that trains in eval mode."""

from __future__ import annotations

from torch import nn

from gradsift.attach.graph.ops import Backward
from gradsift.attach.lifecycle.pending_step import PendingStep
from gradsift.profiler.watches.base import Watch, WatchContext
from gradsift.profiler.watches.events import users_line
from gradsift.records import Event

_STEPS = 10
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)


class EvalModeWatch(Watch):
    """Goes by the layers that train. A frozen part or the batch norms may rightly be in eval."""

    def __init__(self, context: WatchContext) -> None:
        super().__init__(context)
        # By optimizer: one of its layers, which is all that a healthy step reads.
        self._sampled: dict[int, nn.Module] = {}
        # The optimizers whose layer was in train mode for a backward pass since their update.
        self._trained: set[int] = set()
        self._ever_trained: set[int] = set()
        self._in_eval: dict[int, list[int]] = {}
        self._line: str | None = None

    def on_model_changed(self) -> None:
        self._sampled.clear()

    def on_backward(self, backward: Backward) -> None:
        for optimizer, layer in self._sampled.items():
            if layer.training:
                self._trained.add(optimizer)
            elif len(self._in_eval.get(optimizer, ())) == _STEPS - 1:
                self._line = users_line()

    def before_update(self, optimizer: int, pending: PendingStep) -> None:
        if optimizer not in self._sampled:
            layers = self._layers(optimizer)
            self._sampled[optimizer] = layers[len(layers) // 2] if layers else nn.Identity()
        if optimizer in self._trained or self._sampled[optimizer].training:
            self._trained.discard(optimizer)
            self._ever_trained.add(optimizer)
            self._in_eval.pop(optimizer, None)
        elif len(steps := self._in_eval.setdefault(optimizer, [])) < _STEPS:
            steps.append(pending.step)
            if len(steps) == _STEPS and "eval_mode" not in self._events:
                self._report(optimizer, steps[0])

    def _layers(self, optimizer: int) -> list[nn.Module]:
        target = self._target
        owners = dict.fromkeys(
            target.owners[n] for n in target.gradients(target.held_by(optimizer))
        )
        return [target.modules[n] for n in owners if not _depends_on_mode(target.modules[n])]

    def _report(self, optimizer: int, step: int) -> None:
        target, layers = self._target, self._layers(optimizer)
        if any(layer.training for layer in layers):
            return
        # Only beside those layers: a frozen backbone's or a teacher's are in eval mode on purpose.
        names = [target.module_names[target.module_number(layer) or 0] for layer in layers]
        parents = {name.rpartition(".")[0] for name in names}
        affected = tuple(
            name
            for name, module in zip(target.module_names, target.modules, strict=True)
            if not module.training and _depends_on_mode(module)
            if name.rpartition(".")[0] in parents
        )
        if affected:
            numbers = {"trained_before": float(optimizer in self._ever_trained)}
            self._events.put(Event("eval_mode", step, affected, self._line, numbers))


def _depends_on_mode(module: nn.Module) -> bool:
    if isinstance(module, _DROPOUTS):
        return module.p > 0
    return bool(getattr(module, "track_running_stats", False))
