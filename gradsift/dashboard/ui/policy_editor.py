"""The Policy page's controls, and the policy that they spell out."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from dash import html

from gradsift.advisor import Report
from gradsift.dashboard.ui import widgets
from gradsift.dashboard.ui.canvas import Canvas
from gradsift.policy import BranchDrop, Fisher, Freeze, Highway, Magnitude, Periodic, Policy, Rule
from gradsift.policy.rules import MAX_K
from gradsift.policy.schema import to_data
from gradsift.policy.wording import SUMMARIES
from gradsift.records import Model

_SLIDERS = {"rate": "Rate", "fraction": "Share of layers", "gamma": "γ"}
_NUMBERS: dict[str, tuple[str, dict[str, Any]]] = {
    "threshold": ("Threshold, × the average", {"min": 0, "step": 0.05}),
    "skip_every": ("Rests one step in", {"min": 2, "allowDecimal": False}),
    "update_every": ("Trains one step in", {"min": 2, "allowDecimal": False}),
}
_GUARDS = {"warmup": "Warm-up", "ramp": "Ramp", "max_skipped": "Most skipped"}
_KS = {"exact": "exact"} | {str(k): str(k) for k in range(MAX_K + 1)}


class Editor:
    """A control that is left as it was leaves its key as the recommendation wrote it."""

    def __init__(self, canvas: Canvas, start: Policy, report: Report, model: Model) -> None:
        self._canvas = canvas
        #: What the controls had to give up, in the guards' words.
        self.held: list[str] = []
        #: The policy, as the keys of its file. It may not be valid.
        self.data = to_data(start)
        self.guards = self._guards(start)
        self.data["rules"] = []
        used = {rule.kind for rule in start.rules}
        self.rules = [self._rule(str(n), rule, on=True) for n, rule in enumerate(start.rules, 1)]
        self.rules += [
            self._rule(rule.kind, rule, on=False)
            for rule in _suggestions(report, model)
            if rule.kind not in used
        ]

    def _guards(self, start: Policy) -> html.Div:
        guards, controls = self.data["guards"], []
        for key, title in _GUARDS.items():
            before = float(getattr(start.guards, key))
            value, control = self._canvas.percent(key, title, before)
            controls.append(control)
            guards[key] = guards[key] if value == before else float(value)
            if key == "warmup":
                self._warmup_share = value
        guards["min_gap"], gap = self._canvas.number(
            "min_gap", "Least gap, steps", guards["min_gap"], min=1, allowDecimal=False
        )
        if guards != to_data(start)["guards"]:
            guards.pop("reason", None)
        return widgets.row(*controls, gap, kind="fields")

    def _rule(self, name: str, rule: Rule, *, on: bool) -> html.Div:
        canvas, keys = self._canvas, rule.model_dump(mode="json", exclude_none=True)
        before = dict(keys)
        on, switch = canvas.switch(f"{name}.on", rule.kind, default=on)
        keys["layers"], layers = canvas.names(f"{name}.layers", "Layers", rule.layers)
        controls = [layers]
        for key in before:
            if key in _SLIDERS:
                keys[key], control = canvas.percent(f"{name}.{key}", _SLIDERS[key], keys[key])
            elif key in _NUMBERS:
                title, options = _NUMBERS[key]
                keys[key], control = canvas.number(
                    f"{name}.{key}", title, keys[key], 190, **options
                )
            elif key == "k":
                k, control = canvas.select(f"{name}.k", "k", _KS, str(keys[key]), 150)
                keys[key] = k if k == "exact" else int(k)
            else:
                continue
            controls.append(control)
        if keys.get("k") == "exact":
            keys = {key: value for key, value in keys.items() if key not in ("min_cosine", "max_k")}
        elif "max_k" in keys:
            keys["max_k"] = max(keys["max_k"], keys["k"])
        asked = float(rule.after or 0)
        after, control = canvas.percent(f"{name}.after", "Start", asked, "as soon as it may")
        if after != asked:
            keys["after"] = float(after)
        if on and "after" in keys and after < self._warmup_share and keys.get("k") != "exact":
            del keys["after"]
            if after:
                self.held.append(
                    f"The warmup guard holds the {rule.kind} rule back from {after:.0%} to "
                    f"{self._warmup_share:.0%} of the run. Shorten the warm-up to start it earlier."
                )
        if keys != before:
            keys.pop("reason", None)
        if on:
            self.data["rules"].append(keys)
        why = rule.reason and html.P(f"Recommended: {rule.reason}", className="hint")
        heading = html.Header([switch, html.Span(SUMMARIES[rule.kind], className="hint")])
        return html.Div(
            [heading, widgets.row(*controls, control, why, kind="fields")], className="rule"
        )


def _suggestions(report: Report, model: Model) -> Iterator[Rule]:
    """A rule of each kind that the model can take, to start from."""
    first = (next(iter(model.columns_by_layer())) or model.parameters[0].name,)
    yield Freeze(layers=first, after=0.5)
    if model.branches:
        yield BranchDrop(rate=0.3)
    yield Periodic(layers=first, skip_every=3)
    yield Magnitude(threshold=report.thresholds[1].threshold if report.thresholds else 0.5)
    yield Fisher(fraction=0.2, update_every=3)
    if model.recurrent or model.joins:
        advice = report.highway
        k, gamma = (advice.k, advice.gamma) if advice else (None, None)
        yield Highway(k=4 if k is None else k, gamma=gamma or 0.0)
