"""What Highway-BP does to a step's time, from the probes' own timings."""

from __future__ import annotations

import math
import statistics
from collections.abc import Collection

from gradsift.advisor.analysis.layers import module_times
from gradsift.policy import StepPlan, Truncate
from gradsift.policy.actions import CHECK_EVERY
from gradsift.records import RecurrentTiming, RunData, ancestors

# Where nothing timed them: the input gradients' share of a backward pass, and its share of a step.
_INPUT_SHARE, _BACKWARD_SHARE = 0.63, 0.6
# A projected speed-up under this is not worth devices.
_PAYS = 1.05


class Speeds:
    """Highway-BP's speed-ups over PyTorch's own backward pass.

    Each probe's times are compared within that probe, as a machine's speed drifts.
    """

    def __init__(self, data: RunData) -> None:
        self._data = data
        self._timings: dict[str, list[RecurrentTiming]] = {}
        for timing in (timing for probe in data.probes for timing in probe.races):
            self._timings.setdefault(timing.layer, []).append(timing)
        #: The recurrent layers that were timed.
        self.layers = list(self._timings)
        passes = [probe.passes for probe in data.probes if probe.passes and probe.passes.whole_ms]
        self._input = _median([one.input_ms / one.whole_ms for one in passes], _INPUT_SHARE)
        self._trunk = _median([one.trunk_ms / one.whole_ms for one in passes], 0.0)
        self._length = max((p.length for p in data.probes if p.along == "depth"), default=1)
        graph = data.graph
        self._backward = _BACKWARD_SHARE
        self._shares: dict[str, float] = {}
        if graph is not None:
            self._backward = min(1.0, sum(node.ms for node in graph.nodes) / graph.step_ms)
            times = module_times(data) if self.layers else {}
            self._shares = {
                layer: (times[layer].forward + times[layer].backward) / graph.step_ms
                for layer in self.layers
                if layer in times
            }

    def of_layers(
        self,
        k: int | None,
        layers: Collection[str] | None = None,
        *,
        taking: Collection[str] | None = None,
    ) -> float:
        """These recurrent layers together, by default all. If `taking`, only those change."""
        before = after = 0.0
        for layer in self.layers if layers is None else layers:
            native = statistics.median(timing.stock_ms for timing in self._timings[layer])
            before += native
            after += native * (
                self._time_ratio(layer, k) if taking is None or layer in taking else 1.0
            )
        return before / after

    def of_depth(self, k: int, devices: int = 1) -> float:
        """A whole step, against sharding the layers in sequence over as many devices."""
        share = math.ceil(self._length / devices) / self._length
        backward = share * (1 + k * self._input) + (k + 1) * self._trunk
        return 1 / (1 - self._backward + self._backward * backward)

    def devices_to_pay(self, k: int) -> int | None:
        counts = range(2, self._length + 1)
        return next((count for count in counts if self.of_depth(k, count) >= _PAYS), None)

    def saving(self, plan: StepPlan) -> float:
        """The share of a step that a plan's `Truncate` actions save. Along depth it is negative."""
        return min(1.0, sum(self._saving(action, plan) for action in plan.of(Truncate)))

    def _saving(self, action: Truncate, plan: StepPlan) -> float:
        k = action.level.k
        if action.along == "depth":
            return 0.0 if k is None or not action.modules else 1 - 1 / self.of_depth(k)
        # A check is two more backward passes, which take no longer than two calls.
        checks = 2 / CHECK_EVERY if action.checked else 0.0
        return sum(
            self._shares[layer] * (1 - (1 + checks) * self._time_ratio(layer, k))
            for layer in action.modules
            if layer in self._shares and not self._frozen(layer, plan)
        )

    def _frozen(self, layer: str, plan: StepPlan) -> bool:
        """Its saving is then the freezing rule's."""
        parameters = enumerate(self._data.model.parameters) if plan.skipped else ()
        own = {number for number, one in parameters if layer in ancestors(one.layer)}
        return bool(own) and own <= plan.skipped

    def _time_ratio(self, layer: str, k: int | None) -> float:
        return statistics.median(timing.ms(k) / timing.stock_ms for timing in self._timings[layer])


def _median(values: list[float], otherwise: float) -> float:
    return statistics.median(values) if values else otherwise
