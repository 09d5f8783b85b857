"""Matching a rule's layer names against a model's."""

from __future__ import annotations

import difflib
import functools
import re
from collections.abc import Callable, Collection, Iterable, Sequence

from gradsift.records import Model, ancestors, label

_FEW = 2


def _regex(pattern: str) -> str:
    first, *middle, last = map(re.escape, re.split(r"\*+", pattern))
    # A part's first place is always its best, and trying the others takes exponential time.
    return first + "".join(f"(?>[^.]*?{part})" for part in middle) + f"[^.]*{last}"


@functools.lru_cache(maxsize=1024)
def matcher(patterns: tuple[str, ...]) -> Callable[[str], bool]:
    """Tells whether any pattern is a given name, or stands above it."""
    plain = frozenset(patterns)  # A large policy has hundreds of these.
    choices = "|".join(_regex(pattern) for pattern in patterns if "*" in pattern)
    wild = re.compile(rf"(?:{choices})(?:\.|\Z)") if choices else None
    return lambda name: bool(wild and wild.match(name)) or not plain.isdisjoint(ancestors(name))


def covers(patterns: Iterable[str], names: Collection[str]) -> bool:
    """Whether any pattern is one of the names, or stands above it."""
    patterns = tuple(patterns)
    return bool(patterns) and any(map(matcher(patterns), names))


def unmatched(patterns: Iterable[str], names: Collection[str]) -> list[str]:
    """The patterns that cover none of the names."""
    known = {above for name in names for above in ancestors(name)}
    return [one for one in patterns if not (covers([one], names) if "*" in one else one in known)]


def all_names(model: Model) -> list[str]:
    """Every name that a rule may use. Parameters count, as the root module has no name."""
    below = (name for parameter in model.parameters for name in parameter.names)
    return [name for name in (*model.modules, *below) if name]


def nearest(pattern: str, names: Sequence[str]) -> str:
    return ", ".join(difflib.get_close_matches(pattern, names, n=3, cutoff=0))


def shortest(chosen: Sequence[str], others: Iterable[str]) -> list[str]:
    """The fewest names that cover all of `chosen` and none of `others`."""
    taken = {"", *(above for name in others for above in ancestors(name))}
    highest = (
        [above for above in ancestors(name) if above not in taken] or [name] for name in chosen
    )
    return list(dict.fromkeys(free[-1] for free in highest))


def names_for(model: Model, chosen: frozenset[int]) -> tuple[str, ...]:
    """The fewest names for these parameters, in execution order. They may cover untrained ones."""
    order = {name: position for position, name in enumerate(model.layers)}
    numbers = sorted(chosen, key=lambda number: (order[model.parameters[number].layer], number))
    others = (p for n, p in enumerate(model.parameters) if n not in chosen and p.trainable)
    return tuple(
        shortest(
            [name for number in numbers for name in model.parameters[number].names],
            [name for parameter in others for name in parameter.names],
        )
    )


def in_words(model: Model, prefix: frozenset[int]) -> str:
    """How many of the layers that train a prefix holds, or else the few that it leaves."""
    learning, columns = model.learning_parameters(), model.columns_by_layer()
    layers = {name: own for name in columns if (own := learning.intersection(columns[name]))}
    rest = [name for name, own in layers.items() if not own <= prefix]
    if len(rest) <= min(_FEW, len(layers) // 2):
        return f"every layer but {' and '.join(map(label, rest))}"
    return f"the first {len(layers) - len(rest)} of {len(layers)} layers"
