"""The Policy page's controls, and the policy that they spell out."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from dash import html
from pydantic.fields import FieldInfo

from gradsift.dashboard.ui import widgets
from gradsift.dashboard.ui.page_builder import PageBuilder
from gradsift.dashboard.ui.skip_card import exactness
from gradsift.policy import Policy, Rule
from gradsift.policy.schema import to_data
from gradsift.policy.values import Choice, Number, Slider

_SHARES = {"warmup": "Warm-up", "ramp": "Ramp", "max_skipped": "Most weights skipped per step"}
_GUARDS = _SHARES | {"min_gap": "Fewest steps between skips"}
_RULE_KEYS = {"layers": "Layers", "after": "Start", "until": "End"}
# The ways in which a message about a policy file points into it. Quoted text is the user's own.
_IN_THE_FILE = re.compile(
    r"(?P<quoted>(?<!\w)(?:'[^']*'|\"[^\"]*\"))"
    r"|\b(?P<plural>[Rr]ules) (?P<first>\d+) and (?P<second>\d+)"
    r"|\b(?P<word>[Rr]ule) (?P<number>\d+)(?:, (?P<field>\w+)(?=:))?"
    r"|\bguards(?:\.|, )(?P<guard>\w+)"
    r"|\b(?P<named>\w+)(?= guard\b)"
    # Some keys are ordinary words too, so these count only where a message uses them as keys.
    r"|\b(?P<key>[a-z]+_\w+|layers(?= is empty)|until(?= is | the later)|(?<=than )after)\b"
)


class PolicyEditor:
    """Builds controls from the fields of each rule, and reads the edited policy from them.

    A control that is left as it was leaves its key as the recommendation wrote it. The `offered`
    rules start switched off, and exact rules are listed first.
    """

    def __init__(self, builder: PageBuilder, start: Policy, offered: Sequence[Rule]) -> None:
        self._builder = builder
        #: What the controls had to give up, in the guards' words.
        self.held: list[str] = []
        #: The policy, as the keys of its file. It may not be valid.
        self.data = to_data(start)
        self._labels = _GUARDS | _RULE_KEYS
        # What the page calls each of the file's rules, by its number there.
        self._titles: dict[str, str] = {}
        self.guards = self._guards(start)
        self.data["rules"] = []
        counts, seen = Counter(rule.kind for rule in start.rules), Counter[str]()
        made = []
        for number, rule in enumerate(start.rules, 1):
            seen[rule.kind] += 1
            title = rule.kind if counts[rule.kind] == 1 else f"{rule.kind} {seen[rule.kind]}"
            made.append((rule, self._rule(str(number), title, rule, recommended=True)))
        made += [
            (rule, self._rule(rule.kind, rule.kind, rule, recommended=False))
            for rule in offered
            if rule.kind not in counts
        ]
        self.rules = [controls for _, controls in sorted(made, key=lambda one: not one[0].exact)]

    def in_labels(self, message: str) -> str:
        """A message about the policy's file, with each rule and key named as the page names it."""

        def rule(number: str) -> str:
            return f"“{self._titles[number]}”" if number in self._titles else number

        def reworded(found: re.Match[str]) -> str:
            if found["plural"]:
                return f"{found['plural']} {rule(found['first'])} and {rule(found['second'])}"
            key = found["field"] or found["guard"] or found["named"] or found["key"]
            label = f"“{self._labels[key]}”" if key in self._labels else None
            if found["word"]:
                return f"{found['word']} {rule(found['number'])}" + (
                    f", {label or key}" if key else ""
                )
            return label or found[0]

        text = _IN_THE_FILE.sub(reworded, message)
        return text[:1].upper() + text[1:] + "." * (not text.endswith("."))

    def _guards(self, start: Policy) -> html.Div:
        guards, controls = self.data["guards"], []
        for key, title in _SHARES.items():
            before = float(getattr(start.guards, key))
            value, control = self._builder.percent(key, title, before)
            controls.append(control)
            guards[key] = guards[key] if value == before else float(value)
            if key == "warmup":
                self._warmup_share = value
        guards["min_gap"], gap = self._builder.number(
            "min_gap", _GUARDS["min_gap"], guards["min_gap"], 190, min=1, allowDecimal=False
        )
        if guards != to_data(start)["guards"]:
            guards.pop("reason", None)
        return widgets.row(*controls, gap, kind="fields")

    def _rule(self, name: str, title: str, rule: Rule, *, recommended: bool) -> html.Div:
        builder, keys = self._builder, rule.model_dump(mode="json", exclude_none=True)
        before = dict(keys)
        on, switch = builder.switch(f"{name}.on", title, default=recommended)
        keys["layers"], layers = builder.names(f"{name}.layers", _RULE_KEYS["layers"], rule.layers)
        controls = [layers]
        for key, field in type(rule).model_fields.items():
            if key in keys and (found := self._control(f"{name}.{key}", key, field, keys[key])):
                keys[key], control = found
                controls.append(control)
        keys = rule.reconcile(keys)
        exact = rule.model_copy(update=keys).exact
        asked = float(rule.after or 0)
        earliest = "at the first step" if exact else "after the warm-up"
        after, control = builder.percent(f"{name}.after", _RULE_KEYS["after"], asked, earliest)
        controls.append(control)
        if after != asked:
            keys["after"] = float(after)
        if isinstance(rule.until, float):
            until, control = builder.percent(f"{name}.until", _RULE_KEYS["until"], rule.until)
            controls.append(control)
            if until != rule.until:
                keys["until"] = float(until)
        if on and "after" in keys and after < self._warmup_share and not exact:
            del keys["after"]
            if after:
                self.held.append(
                    f"The warmup guard holds rule {len(self._titles) + 1} back from {after:.0%} to "
                    f"{self._warmup_share:.0%} of the run. Shorten the warm-up to start it earlier."
                )
        if keys != before:
            keys.pop("reason", None)
        if on:
            self.data["rules"].append(keys)
            self._titles[str(len(self.data["rules"]))] = title
        badge = exactness(exact)
        heading = [switch, builder.text(f"{name}-exactness", badge), widgets.hint(rule.summary)]
        # It speaks of the values that the rule came with, so it must not pass for the edited ones.
        lead = "Recommended: " if keys == before else "Before your edits: "
        why = rule.reason and widgets.hint(lead * (recommended or keys != before) + rule.reason)
        return html.Div(
            [
                html.Header(heading),
                widgets.row(*controls, kind="fields"),
                builder.text(f"{name}-reason", why, kind="spaced"),
            ],
            className="rule",
        )

    def _control(self, name: str, key: str, field: FieldInfo, value: Any) -> tuple[Any, Any] | None:
        """A key's edited value and its control, if its type is marked with one."""
        builder, title = self._builder, field.title or key
        for marker in field.metadata:
            match marker:
                case Slider():
                    found = builder.percent(name, title, value)
                case Number(minimum, step):
                    options = {"allowDecimal": False} if step is None else {"step": step}
                    found = builder.number(name, title, value, 190, min=minimum, **options)
                    # It may follow the statistics, and so change at every poll of a live run.
                    if builder.live and name not in builder.query:
                        builder.added_query[name] = str(value)
                case Choice(values):
                    by_text: dict[str, Any] = {str(one): one for one in (*values, value)}
                    texts = {text: text for text in by_text}
                    text, control = builder.select(name, title, texts, str(value), 150)
                    found = by_text[text], control
                case _:
                    continue
            if not isinstance(marker, Number):  # A live run's next probe may change k.
                builder.redraw_on.append(value)
            self._labels[key] = title
            return found
        return None
