"""What Highway-BP does to a step's time, from the probes' own timings."""

from __future__ import annotations

import math
import statistics
from collections.abc import Collection

from gradsift.advisor.analysis.layers import module_times
from gradsift.policy import Highway, Skipped
from gradsift.policy.resolved import ResolvedRule
from gradsift.policy.rules import CHECK_EVERY
from gradsift.records import RecurrentTiming, RunData, ancestors

# Where nothing timed them: the input gradients' share of a backward pass, and its share of a step.
_INPUT_SHARE, _BACKWARD_SHARE = 0.63, 0.6
# A projected speed-up under this is not worth devices.
_PAYS = 1.05


class Speeds:
    """Speed-ups over stock. Each probe's times are compared within it, as a machine drifts."""

    def __init__(self, data: RunData) -> None:
        self._data = data
        self._races: dict[str, list[RecurrentTiming]] = {}
        for race in (race for probe in data.probes for race in probe.races):
            self._races.setdefault(race.layer, []).append(race)
        #: The recurrent layers that were timed.
        self.layers = list(self._races)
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
            stock = statistics.median(race.stock_ms for race in self._races[layer])
            before += stock
            after += stock * (self._pace(layer, k) if taking is None or layer in taking else 1.0)
        return before / after

    def of_depth(self, k: int, devices: int = 1) -> float:
        """A whole step, against sharding the layers in sequence over as many devices."""
        share = math.ceil(self._length / devices) / self._length
        backward = share * (1 + k * self._input) + (k + 1) * self._trunk
        return 1 / (1 - self._backward + self._backward * backward)

    def devices_to_pay(self, k: int) -> int | None:
        counts = range(2, self._length + 1)
        return next((count for count in counts if self.of_depth(k, count) >= _PAYS), None)

    def saving(self, plan: Skipped) -> float:
        """The share of a step that a plan's `highway` rules save. Through joins it is negative."""
        return min(1.0, sum(self._saving(fitted, plan) for fitted in plan.highways))

    def _saving(self, fitted: ResolvedRule[Highway], plan: Skipped) -> float:
        k = fitted.rule.level.k
        if fitted.recurrent is None:
            return 0.0 if k is None or not fitted.branches else 1 - 1 / self.of_depth(k)
        # A check is two more backward passes, which take no longer than two calls.
        checks = 0.0 if k is None or fitted.rule.min_cosine is None else 2 / CHECK_EVERY
        return sum(
            self._shares[layer] * (1 - (1 + checks) * self._pace(layer, k))
            for layer in fitted.recurrent
            if layer in self._shares and not self._frozen(layer, plan)
        )

    def _frozen(self, layer: str, plan: Skipped) -> bool:
        """Its saving is then the freezing rule's."""
        parameters = enumerate(self._data.model.parameters) if plan.frozen else ()
        own = {number for number, one in parameters if layer in ancestors(one.layer)}
        return bool(own) and own <= plan.frozen

    def _pace(self, layer: str, k: int | None) -> float:
        return statistics.median(race.ms(k) / race.stock_ms for race in self._races[layer])


def _median(values: list[float], otherwise: float) -> float:
    return statistics.median(values) if values else otherwise
