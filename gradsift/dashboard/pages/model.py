"""The model as a tree of modules, with what each part of it costs and contributes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from dash import html

from gradsift.advisor.findings import check_of
from gradsift.dashboard.evidence import findings
from gradsift.dashboard.evidence.module_tree import ModuleTree, Node
from gradsift.dashboard.evidence.tables import NameColumn, cell
from gradsift.dashboard.run_cache import CachedRun
from gradsift.dashboard.ui.page_builder import PageBuilder
from gradsift.dashboard.ui.widgets import card, column, hint
from gradsift.errors import UnknownRunError
from gradsift.policy.names import nearest
from gradsift.records import Parameter, ancestors, label

_INDENT = 2 * "\N{EN SPACE}"
_COLUMNS = [
    column("copies", "Copies", ",", flex=0.5, minWidth=72),
    column("elements", "Elements", ",", minWidth=110),
    column("training", "Training", minWidth=120),
    column("backward_ms", "Backward (ms)", ",.2f", minWidth=124),
    column("saved_mb", "Saved (MB)", ",.3f", minWidth=104),
    column("progress", "Loss decrease", ".1%", minWidth=120),
]


class _Totals:
    """Makes a table's row for some modules, from the sums over all that is inside them."""

    def __init__(self, builder: PageBuilder, run: CachedRun) -> None:
        self._builder, self._run, self.tree = builder, run, ModuleTree(run.data.model)
        self._summaries = {one.layer: one for one in run.layers}
        self._parameters: dict[str, list[Parameter]] = defaultdict(list)
        for parameter in run.data.model.parameters:
            self._parameters[parameter.layer].append(parameter)
        self._findings = [
            (check_of(one).title, set(one.layers))
            for one in run.report.findings
            if one.severity != "info" and one.layers
        ]
        self._types = NameColumn("type", "Type", set(self.tree.types.values()))
        self.columns = [self._types.column | {"flex": 1.4}, *_COLUMNS]
        if self._findings:
            titles = [title for title, _ in self._findings]
            self.columns.insert(
                0, NameColumn("findings", "Findings", titles).column | {"tooltipField": "findings"}
            )
        builder.redraw_on.append(len(self._findings))

    def row(self, members: Sequence[str]) -> dict[str, Any]:
        inside = [name for member in members for name in self.tree.inside(member)]
        summaries = [self._summaries[name] for name in inside if name in self._summaries]
        parameters = [one for name in inside for one in self._parameters.get(name, ())]

        def total(field: str, unit: float = 1) -> Any:
            values = [value for one in summaries if (value := getattr(one, field)) is not None]
            return cell(sum(values) / unit) if values else None

        return {
            "key": f"/{members[0]}",
            "href": self._link(members[0]),
            **self._types.cells(self.tree.types.get(members[0], "Module")),
            "copies": len(members) if len(members) > 1 else None,
            "elements": sum(one.size for one in parameters) or None,
            "training": _training(parameters),
            "backward_ms": total("backward_ms"),
            "saved_mb": total("saved_bytes", 1e6),
            "progress": total("progress"),
            "findings": "; ".join(
                title for title, layers in self._findings if not layers.isdisjoint(inside)
            ),
        }

    def _link(self, module: str) -> str:
        links, run_id = self._builder.links, self._run.info.id
        if self.tree.has_children(module) and module != self._builder.query.get("within", ""):
            return links.run(run_id, "model", within=module)
        return links.layer(run_id, module)


def draw(builder: PageBuilder, run: CachedRun) -> list[Any]:
    top = builder.query.get("within", "")
    if top:
        check_module(run, top)
    totals = _Totals(builder, run)
    nodes = list(totals.tree.nodes(top))
    content = findings.repeated(builder, run)
    if (finding := findings.asked_for(builder, run)) and finding.layers:
        content.append(_listed(builder, totals, "The finding's layers", "flagged", finding.layers))
    first = builder.query.get("copies")
    if copied := next((node for node in nodes if node.members[0] == first), None):
        title = f"The {len(copied.members):,} copies of {label(first)}"
        content.append(_listed(builder, totals, title, "copies", copied.members))
    return [*content, _tree(builder, run, totals, nodes)]


def _tree(builder: PageBuilder, run: CachedRun, totals: _Totals, nodes: Sequence[Node]) -> Any:
    top, run_id = nodes[0].title, run.info.id
    titles = [_INDENT * node.depth + label(node.title) for node in nodes]
    names, rows = NameColumn("module", "Module", titles), []
    for title, (_, _, members) in zip(titles, nodes, strict=True):
        rows.append(totals.row(members) | names.cells(title))
        if len(members) > 1:
            rows[-1]["href"] = builder.links.run(run_id, "model", within=top, copies=members[0])
    columns = [one | {"sortable": False} for one in (names.links, *totals.columns)]
    return card(
        "The tree of modules",
        html.P(path_to(builder, run, top), className="path") if top else None,
        builder.grid("tree", columns, rows, 20, rowHeight=28),
        hint(
            "Repeated blocks and experts share a row. Its figures are sums over all of the copies "
            "and all that is inside them, and a tied weight counts once. Click a row to list its "
            "copies, to see inside one module, or to open a layer."
        ),
    )


def check_module(run: CachedRun, name: str) -> None:
    if name not in (modules := run.data.model.modules):
        raise UnknownRunError(
            f"Run {run.info.id} has no layer {name!r}. "
            f"The nearest names are {nearest(name, modules)}."
        )


def path_to(builder: PageBuilder, run: CachedRun, module: str) -> list[Any]:
    """A module and those above it, as links to their trees."""
    path: list[Any] = []
    for name in reversed(list(ancestors(module))):
        title = name.rpartition(".")[2] or run.info.model
        href = builder.links.run(run.info.id, "model", within=name)
        known = not name or name in run.data.model.modules
        path += [" / "] * bool(path) + [builder.link(title, href) if known else title]
    return path


def _listed(
    builder: PageBuilder, totals: _Totals, title: str, name: str, modules: Sequence[str]
) -> Any:
    names = NameColumn("module", "Module", modules)
    columns = [names.links, *(one for one in totals.columns if one["field"] != "copies")]
    rows = [totals.row([module]) | names.cells(module) for module in modules]
    return card(title, builder.grid(name, columns, rows, 10))


def _training(parameters: Sequence[Parameter]) -> str:
    if left_out := sum(one.left_out for one in parameters):
        return "no optimizer" if left_out == len(parameters) else "some left out"
    trains = {one.trainable for one in parameters}
    if len(trains) > 1:
        return "partly frozen"
    return "trains" if True in trains else "frozen" if trains else ""
