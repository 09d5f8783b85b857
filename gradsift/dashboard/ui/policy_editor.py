"""The Policy page's controls, and the policy that they spell out."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from dash import html
from pydantic.fields import FieldInfo

from gradsift.advisor import Report
from gradsift.advisor.recommendation.candidates import low_norm
from gradsift.dashboard.ui import widgets
from gradsift.dashboard.ui.page_builder import PageBuilder
from gradsift.policy import Policy, Rule
from gradsift.policy.rules import RULES
from gradsift.policy.rules.context import ProfileFacts
from gradsift.policy.schema import to_data
from gradsift.policy.values import Choice, Number, Slider
from gradsift.records import Level, Model

_GUARDS = {"warmup": "Warm-up", "ramp": "Ramp", "max_skipped": "Most weights skipped per step"}


class PolicyEditor:
    """Builds controls from the fields of each rule, and reads the edited policy from them.

    A control that is left as it was leaves its key as the recommendation wrote it.
    """

    def __init__(self, builder: PageBuilder, start: Policy, report: Report, model: Model) -> None:
        self._builder = builder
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
            for rule in _examples(report, model)
            if rule.kind not in used
        ]

    def _guards(self, start: Policy) -> html.Div:
        guards, controls = self.data["guards"], []
        for key, title in _GUARDS.items():
            before = float(getattr(start.guards, key))
            value, control = self._builder.percent(key, title, before)
            controls.append(control)
            guards[key] = guards[key] if value == before else float(value)
            if key == "warmup":
                self._warmup_share = value
        guards["min_gap"], gap = self._builder.number(
            "min_gap", "Fewest steps between skips", guards["min_gap"], min=1, allowDecimal=False
        )
        if guards != to_data(start)["guards"]:
            guards.pop("reason", None)
        return widgets.row(*controls, gap, kind="fields")

    def _rule(self, name: str, rule: Rule, *, on: bool) -> html.Div:
        builder, keys = self._builder, rule.model_dump(mode="json", exclude_none=True)
        before = dict(keys)
        on, switch = builder.switch(f"{name}.on", rule.kind, default=on)
        keys["layers"], layers = builder.names(f"{name}.layers", "Layers", rule.layers)
        controls = [layers]
        for key, field in type(rule).model_fields.items():
            if key in keys and (found := self._control(f"{name}.{key}", key, field, keys[key])):
                keys[key], control = found
                controls.append(control)
        keys = rule.reconcile(keys)
        exact = rule.model_copy(update=keys).exact
        asked = float(rule.after or 0)
        earliest = "at the first step" if exact else "after the warm-up"
        after, control = builder.percent(f"{name}.after", "Start", asked, earliest)
        if after != asked:
            keys["after"] = float(after)
        if on and "after" in keys and after < self._warmup_share and not exact:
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
        heading = html.Header([switch, html.Span(rule.summary, className="hint")])
        return html.Div(
            [heading, widgets.row(*controls, control, why, kind="fields")], className="rule"
        )

    def _control(self, name: str, key: str, field: FieldInfo, value: Any) -> tuple[Any, Any] | None:
        """A key's edited value and its control, if its type is marked with one."""
        title = field.title or key
        for marker in field.metadata:
            match marker:
                case Slider():
                    return self._builder.percent(name, title, value)
                case Number(minimum, step):
                    options = {"allowDecimal": False} if step is None else {"step": step}
                    return self._builder.number(name, title, value, 190, min=minimum, **options)
                case Choice(values):
                    by_text = {str(one): one for one in (*values, value)}
                    texts = {text: text for text in by_text}
                    text, control = self._builder.select(name, title, texts, str(value), 150)
                    return by_text[text], control
        return None


def _examples(report: Report, model: Model) -> Iterator[Rule]:
    """A rule of each kind that the model can take, to start from."""
    advice = report.highway
    level = Level(advice.k, advice.gamma or 0.0) if advice else None
    facts = ProfileFacts(model, low_norm=low_norm(report.thresholds), highway_level=level)
    return filter(None, (kind.example(facts) for kind in RULES))
