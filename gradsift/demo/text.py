"""English text that needs no download: the language reference that ships with Python."""

from __future__ import annotations

from dataclasses import dataclass
from pydoc_data.topics import topics

import torch
from torch import Tensor


@dataclass(frozen=True)
class Text:
    """Character ids to train on and to evaluate on, and how many distinct ids there are."""

    train: Tensor
    held_out: Tensor
    vocabulary: int


def python_reference() -> Text:
    # Topics repeat each other's paragraphs, which would leak into the held-out part.
    paragraphs = dict.fromkeys(p for name in sorted(topics) for p in topics[name].split("\n\n"))
    parts: tuple[list[str], list[str]] = ([], [])
    for number, paragraph in enumerate(paragraphs):
        parts[number // 10 % 10 == 9].append(paragraph)
    train, held_out = ("\n\n".join(part) for part in parts)
    ids = {character: n for n, character in enumerate(sorted(set(train + held_out)))}
    return Text(
        train=torch.tensor([ids[character] for character in train]),
        held_out=torch.tensor([ids[character] for character in held_out]),
        vocabulary=len(ids),
    )
