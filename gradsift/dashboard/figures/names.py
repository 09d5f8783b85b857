"""Shorter names for the rows of a chart or a table, which still tell the rows apart."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable

# A word of a module's path or of a kernel's signature, with the punctuation after it.
_PART = re.compile(r"[^.:<>(),]+[.:<>(), ]*|[.:<>(),]+")
_LONG_WORD = 24
_NUMBER = re.compile(r"\d+\.?")


def shortened(names: Iterable[str], longest: int) -> dict[str, str]:
    """A long name loses its commonest words first, and the long words that only it has last.

    It keeps its numbers, and any word in which alone it differs from another name. No two names
    become the same: one that cannot be told apart in `longest` characters stays longer.
    """
    shown = {name: name for name in names}
    if all(len(name) <= longest for name in shown):
        return shown
    parts = {name: _words(name) for name in shown}
    uses = Counter(part for own in parts.values() for part in set(own))
    alike = Counter(_without(own, n) for own in parts.values() for n in range(len(own)))
    taken = set(shown)

    def try_out(name: str, text: str) -> bool:
        if is_free := text not in taken and len(text) <= len(shown[name]):
            taken.add(text)
            shown[name] = text
        return is_free or text == shown[name]

    for name, own in parts.items():
        kept = dict(enumerate(own))
        spare = [n for n in kept if alike[_without(own, n)] == 1 and not _NUMBER.fullmatch(own[n])]
        for place in sorted(
            spare, key=lambda n: (-uses[own[n]], len(own[n]) * (uses[own[n]] == 1))
        ):
            if len(shown[name]) <= longest or len(kept) == 1:
                break
            del kept[place]
            text = re.sub(
                r"[._:<>(), ]*…+", "…", "".join(kept.get(n, "…") for n in range(len(own)))
            )
            if not try_out(name, text):
                kept[place] = own[place]
    cuts = {name: _cut(text, longest) for name, text in shown.items()}
    counts = Counter(cuts.values())
    return {name: cut if counts[cut] == 1 else shown[name] for name, cut in cuts.items()}


def _words(name: str) -> list[str]:
    parts = _PART.findall(name)
    split = (re.findall(r"_*[^_]+_*", one) if len(one) > _LONG_WORD else [] for one in parts)
    return [word for part, words in zip(parts, split, strict=True) for word in words or [part]]


def _without(parts: list[str], place: int) -> tuple[str, str]:
    return "".join(parts[:place]), "".join(parts[place + 1 :])


def _cut(text: str, longest: int) -> str:
    half = (longest - 1) // 2
    return text if len(text) <= longest else f"{text[:half].rstrip('…')}…{text[-half:].lstrip('…')}"
