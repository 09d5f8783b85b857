"""The policies that the recommended one is set beside, and those that test the prediction."""

import random

from gradsift import Policy
from gradsift.advisor.analysis.thresholds import thresholds
from gradsift.advisor.cost.estimates import prefixes
from gradsift.advisor.cost.pricing import predict

PLAIN = Policy(format=1, rules=())


def _policy(*rules, **guards):
    return Policy(format=1, rules=rules, guards=guards)


def _prefix(profile, depth):
    """The names of all the parameters below that share of the residual branches."""
    model = profile.model
    above = set(model.branches[round(depth * len(model.branches))].parameters)
    deepest = [prefix for prefix in prefixes(model) if above.isdisjoint(prefix)][-1]
    return [model.parameters[number].name for number in sorted(deepest)]


def _shuffled(profile, seed):
    """Every layer but the last."""
    layers = list(profile.model.columns_by_layer().values())[:-1]
    random.Random(seed).shuffle(layers)
    return [[profile.model.parameters[number].name for number in layer] for layer in layers]


def _freeze(layers, **guards):
    return _policy({"kind": "freeze", "layers": [n for layer in layers for n in layer]}, **guards)


def article():
    """The usual recipe: skip under 0.01 of the average norm, and fill in the last gradient."""
    return _policy({"kind": "magnitude", "threshold": 0.01, "fill": "stale"})


def bottom_half(profile):
    return _freeze([_prefix(profile, 0.5)], warmup=0)


def random_layers(profile, like, steps, seed):
    """Layers frozen in a random order, until the predicted saving is nearest that of `like`."""
    layers = _shuffled(profile, seed)
    tried = (_freeze(layers[:n], warmup=like.guards.warmup) for n in range(1, len(layers) + 1))
    return min(tried, key=lambda one: abs(predict(one, profile, steps) - like.predicted.time_saved))


def assorted(profile):
    """Every kind of rule, with small and large savings."""
    layers = _shuffled(profile, 0)
    branches = [branch.name for branch in profile.model.branches]
    magnitude = {"kind": "magnitude", "threshold": thresholds(profile)[2].threshold}
    periodic = {"kind": "periodic", "layers": _prefix(profile, 0.75), "skip_every": 2}
    return {
        "freeze a quarter": _freeze([_prefix(profile, 0.25)]),
        "freeze three quarters": _freeze([_prefix(profile, 0.75)]),
        "freeze scattered": _freeze(layers[: len(layers) // 2]),
        "drop all at 0.5": _policy({"kind": "branch_drop", "rate": 0.5}),
        "drop the top at 0.9": _policy(
            {"kind": "branch_drop", "layers": branches[len(branches) // 2 :], "rate": 0.9}
        ),
        "periodic": _policy({"kind": "periodic", "skip_every": 3}),
        "periodic, guards lifted": _policy(periodic, min_gap=2, max_skipped=1),
        "magnitude, stale": _policy(magnitude | {"fill": "stale"}),
        "fisher": _policy({"kind": "fisher", "fraction": 0.4, "update_every": 3}),
    }
