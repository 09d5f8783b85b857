"""The card that shows what a policy skips, with its exact savings apart from that."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from dash import html

from gradsift.advisor.cost.preview import SkipMap
from gradsift.dashboard.figures import base
from gradsift.dashboard.figures.skips import skip_map
from gradsift.dashboard.ui import widgets
from gradsift.dashboard.ui.page_builder import PageBuilder
from gradsift.policy import Rule
from gradsift.records import label


def exactness(exact: bool) -> html.Span:
    return widgets.badge("exact" if exact else "lossy")


def skip_card(
    builder: PageBuilder, title: str, skips: SkipMap | None, links: Mapping[str, str], *more: Any
) -> html.Section:
    """`skips` is None for a policy that is not valid."""
    figure = skip_map(skips, links) if skips else base.empty("Fix the policy to see this.")
    apart = [_apart(*one) for one in skips.apart] if skips else []
    return widgets.card(
        title,
        builder.text("not-skipped", *apart, kind="spaced"),
        builder.chart("skip-map", figure),
        *more,
        widgets.hint(
            "Deeper blue means skipped more often. While a residual branch is left out, all of "
            "its layers are skipped."
        ),
    )


def _apart(rule: Rule, layers: Sequence[str]) -> html.P | html.Details:
    start: list[Any] = [exactness(rule.exact), " The rule ", html.Code(rule.kind)]
    if not layers:
        return html.P([*start, " has no layer in which it can save work."])
    where = label(layers[0]) if len(layers) == 1 else f"{len(layers):,} layers"
    does = html.Summary([*start, f" saves work in {where}, without skipping any layer."])
    return html.Details([does, html.P(", ".join(map(label, layers)), className="soft")])
