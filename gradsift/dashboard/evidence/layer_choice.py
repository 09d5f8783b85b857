"""Which layers a page shows, and in what groups."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import urlencode

from dash import html

from gradsift.advisor.analysis.groups import GROUPINGS, groups
from gradsift.dashboard.evidence import findings
from gradsift.dashboard.run_cache import CachedRun
from gradsift.dashboard.ui.page_builder import PageBuilder
from gradsift.records import Finding, Model, ancestors, label

_TYPE = "type:"


def name_filter(text: str, model: Model) -> Callable[[str], bool]:
    """Tells whether a name has every word of the text in it, in any case.

    A number matches only as a whole, so `blocks.1` is not in `blocks.10`, and `*` is any number.
    `type:Linear` matches the modules of that class.
    """
    tests = [_word_filter(word, model) for word in text.split()]
    return lambda name: all(test(name) for test in tests)


def _word_filter(word: str, model: Model) -> Callable[[str], bool]:
    if word.startswith(_TYPE):
        pairs, wanted = zip(model.modules, model.types, strict=False), word.removeprefix(_TYPE)
        return {name for name, kind in pairs if kind.casefold() == wanted.casefold()}.__contains__
    if word.rpartition(".")[2].isdecimal() and word in model.modules:
        return lambda name: word in ancestors(name)
    word = word.strip("*")
    body = r"\d+".join(map(re.escape, re.split(r"\*+", word)))
    whole = r"(?<!\d)" * word[:1].isdecimal() + body + r"(?!\d)" * word[-1:].isdecimal()
    pattern = re.compile(whole, re.IGNORECASE)
    return lambda name: pattern.search(label(name)) is not None


class LayerChoice:
    """The controls that filter and group a page's layers, and the links that narrow them down."""

    def __init__(self, builder: PageBuilder, run: CachedRun, page: str) -> None:
        self._builder, self._run, self._page = builder, run, page
        self.finding = findings.asked_for(builder, run)
        self.grouping, group = builder.select(
            "group", "Group by", {key: key for key in GROUPINGS}, "layer", 110
        )
        self._filter, search = builder.search("filter", "Filter by name", "blocks.1 attn")
        self._only, switch = only_switch(builder, self.finding)
        self.controls = [switch, group, search]
        self._places = {name: place for place, name in enumerate(run.modules_in_order)}
        self._range = [builder.query.get(end) for end in ("first", "last")]
        if not all(end in self._places for end in self._range):
            self._range = []

    @property
    def key(self) -> str:
        """Changes whenever the rows do."""
        return f"{self.grouping} {self._filter} {self._only} {self._range}"

    def chosen(self, names: Iterable[str]) -> list[str]:
        found = list(filter(name_filter(self._filter, self._run.data.model), names))
        if self._only and self.finding:
            found = list(filter(set(self.finding.layers).__contains__, found))
        if self._range:
            first, last = (self._places[end or ""] for end in self._range)
            found = [name for name in found if first <= self._places.get(name, -1) <= last]
        return found

    def groups(self, names: Iterable[str]) -> dict[str, list[str]]:
        return groups(self._run.data.model, self.chosen(names), self.grouping)

    def flagged(self, members: Mapping[str, Sequence[str]]) -> list[str]:
        """The groups that hold a layer of the finding."""
        named = set(self.finding.layers if self.finding else ())
        return [title for title, layers in members.items() if not named.isdisjoint(layers)]

    def link(self, members: Sequence[str], title: str | None = None) -> str:
        """To one layer's page, or to this page with a group's layers or some neighbours alone."""
        builder, run_id = self._builder, self._run.info.id
        if len(members) == 1:
            finding = builder.query["finding"] if self.finding else None
            return builder.links.layer(run_id, members[0], finding=finding)
        # The new rows are others, so only a zoom over the steps still means something.
        query = {
            name: value
            for name, value in builder.query.items()
            if not name.startswith("zoom.") or name == "zoom.heat-map.x"
        }
        if title is None:
            ordered = sorted(members, key=self._places.__getitem__)
            query |= {"first": ordered[0], "last": ordered[-1]}
        else:
            word = _TYPE * (self.grouping == "type") + title
            query |= {"group": "layer", "filter": f"{self._filter} {word}".strip()}
        return f"{builder.links.run(run_id, self._page)}?{urlencode(query)}"

    def note(self) -> html.Div:
        """Says so if only a range of the layers is shown, for which there is no control."""
        said: list[Any] = []
        if self._range:
            first, last = map(label, self._range)
            everything = self._builder.changes("Show the others too", first=None, last=None)
            said = [html.P([f"These are the layers from {first} to {last}. ", everything])]
        return self._builder.text("layer-range", *said, kind="spaced")


def only_switch(builder: PageBuilder, finding: Finding | None) -> tuple[bool, Any]:
    """For a page that shows the evidence of a finding."""
    if finding is None or not finding.layers:
        return False, None
    return builder.switch("only", "Only the finding's layers", default=False)
