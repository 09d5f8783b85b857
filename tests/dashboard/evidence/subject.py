"""The model that the tests of evidence look at, and a way to see a page without a browser."""

import dataclasses

from dash import html
from torch import nn

from gradsift.dashboard.server import router
from gradsift.dashboard.ui.links import Links

BLOCKS = "pretrained_language_model.decoder_with_a_long_name.blocks"
SPIKE, SPIKED = 20, "3.attn.proj"


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.proj = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.proj((self.query(x) @ x.T).softmax(-1) @ x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attn, self.spare = nn.LayerNorm(8), Attention(), nn.Linear(8, 8)

    def forward(self, x):
        return x + self.attn(self.norm(x))


class Subject(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(8, 8)
        blocks = nn.Sequential(*(Block() for _ in range(11)))
        decoder = nn.ModuleDict({"decoder_with_a_long_name": nn.ModuleDict({"blocks": blocks})})
        self.pretrained_language_model, self.head = decoder, nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.get_submodule(BLOCKS)(self.stem(x).relu()))


def parts(cache, address):
    """A page's charts, grids and texts, by name."""
    drawn = router.draw(cache, Links(), address)
    assert drawn.title not in ("Not found", "Nothing to show"), drawn.content
    return {name: part for (kind, name), part in drawn.builder.parts.items() if kind != "choices"}


def nodes(part):
    yield part
    inside = part if isinstance(part, list) else getattr(part, "children", None)
    for child in inside if isinstance(inside, list) else [inside] * (inside is not None):
        yield from nodes(child)


def text(part):
    return "".join(one for one in nodes(part) if isinstance(one, str))


def links(part):
    return {text(one): one.href for one in nodes(part) if isinstance(one, html.A)}


def with_report(run, **changes):
    run._report = dataclasses.replace(run.report, **changes)
