"""Hand-written policies, which test the prediction and the cost of `apply`."""

import random

from gradsift import Policy
from gradsift.advisor.analysis.thresholds import thresholds
from gradsift.advisor.cost.estimates import prefixes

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


def bottom_half(profile):
    return _freeze([_prefix(profile, 0.5)], warmup=0)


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
