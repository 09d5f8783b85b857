"""What a policy may say."""

from __future__ import annotations

import difflib
import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails

from gradsift.errors import PolicyError
from gradsift.files import write_text
from gradsift.policy import syntax
from gradsift.policy.values import Names, Point, Share, show_point

FORMAT = 1


def _nearest(word: str, known: list[str]) -> str:
    close = difflib.get_close_matches(word.lower(), known, n=1)
    return f"did you mean {close[0]!r}?" if close else f"this version knows {', '.join(known)}"


def _before(first: int | float, second: int | float) -> bool:
    """Whether one point is earlier than another, as far as can be told with no `total_steps`."""
    return type(first) is type(second) and first < second


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: object) -> object:
        if isinstance(data, dict):
            known = list(cls.model_fields)
            unknown = [str(key) for key in data if key not in known]
            if unknown:
                raise ValueError(
                    "; ".join(f"unknown key {key!r} ({_nearest(key, known)})" for key in unknown)
                )
        return data


class _Rule(_Section):
    kind: str
    #: `*` matches within one dotted segment, and a name covers all below it.
    layers: Names = ("*",)
    exclude: Names = ()
    #: The first step at which the rule acts.
    after: Point | None = None
    #: The first step at which it no longer does.
    until: Point | None = None
    reason: str | None = None

    @model_validator(mode="after")
    def _can_act(self) -> Self:
        if not self.layers:
            raise ValueError("layers is empty; name a layer, or remove the rule")
        if self.after is not None and self.until is not None:
            same = type(self.after) is type(self.until) and self.after == self.until
            if same or _before(self.until, self.after):
                raise ValueError(
                    "until is not later than after, so it never acts; swap or mend them"
                )
        return self


class Freeze(_Rule):
    """The layers get no gradient, and the optimizer leaves them alone."""

    kind: Literal["freeze"] = "freeze"


class BranchDrop(_Rule):
    """Each covered residual branch leaves a step's backward pass with probability `rate`."""

    kind: Literal["branch_drop"] = "branch_drop"
    rate: Share


_KINDS = ["freeze", "branch_drop"]


def _with_known_kind(rule: object) -> object:
    if isinstance(rule, _Rule):
        return rule
    if not isinstance(rule, dict) or not isinstance(rule.get("kind"), str):
        raise ValueError("needs a kind, as in {kind: freeze, layers: [stem]}")
    kind = rule["kind"].strip().lower().replace("-", "_")
    if kind not in _KINDS:
        raise ValueError(f"unknown kind {rule['kind']!r} ({_nearest(kind, _KINDS)})")
    return {**rule, "kind": kind}


Rule = Annotated[
    Freeze | BranchDrop, Field(discriminator="kind"), BeforeValidator(_with_known_kind)
]


class Guards(_Section):
    #: Nothing is skipped before it.
    warmup: Point = 0.1
    #: Rates then rise to their full value over this span.
    ramp: Point = 0.1


class Predicted(_Section):
    #: The share of the whole run's time.
    time_saved: Share


class Source(_Section):
    run: int | None = None
    model: str | None = None


class Policy(_Section):
    """Rules for skipping backward work, their guards, and the saving predicted for them."""

    format: int
    #: Fixes the random draws.
    seed: int = 0
    guards: Guards = Guards()
    rules: tuple[Rule, ...]
    #: Why there are no rules, when the advisor recommends none.
    reason: str | None = None
    predicted: Predicted | None = None
    source: Source | None = None

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Policy:
        """Read a YAML or JSON file. Raises `GradsiftError`, listing what is wrong with it."""
        file = Path(path).expanduser()
        return from_text(syntax.read(file), syntax.syntax_of(file), str(file))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write YAML or JSON, by the extension. An existing file is replaced in one move."""
        file = Path(path).expanduser()
        write_text(file, to_text(self, syntax.syntax_of(file)), replace=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_newer_format(cls, data: object) -> object:
        # First, because a newer format's keys would otherwise be reported as misspelt.
        version = str(data.get("format")) if isinstance(data, dict) else ""
        if version.isdecimal() and int(version) > FORMAT:
            raise ValueError(f"format {version} is from a newer gradsift; upgrade gradsift")
        return data

    @field_validator("format")
    @classmethod
    def _known_format(cls, version: int) -> int:
        if version != FORMAT:
            raise ValueError(f"must be {FORMAT}")
        return version

    @model_validator(mode="after")
    def _respects_warmup(self) -> Self:
        for number, rule in enumerate(self.rules, 1):
            if rule.after is not None and _before(rule.after, self.guards.warmup):
                raise ValueError(
                    f"rule {number} starts at {show_point(rule.after)}, inside the warmup guard of "
                    f"{show_point(self.guards.warmup)}; start it later, or lower guards.warmup"
                )
        return self


_PLAIN = {
    "missing": "is missing; add it",
    "tuple_type": "must be a list; write [] for none",
    "model_type": "must be a mapping of keys to values",
    "int_parsing": "must be a whole number",
    "int_type": "must be a whole number",
    "string_type": "must be text",
}


def _explain(error: ErrorDetails) -> str:
    place = list(error["loc"])
    if len(place) > 1 and place[0] == "rules" and isinstance(place[1], int):
        place[:3] = [f"rule {place[1] + 1}"]
    problem = _PLAIN.get(error["type"], error["msg"].removeprefix("Value error, "))
    return f"{', '.join(map(str, place))}: {problem}" if place else problem


def from_text(text: str, kind: syntax.Syntax, origin: str) -> Policy:
    data = syntax.parse(text, kind, origin)
    if not isinstance(data, dict):
        raise PolicyError(
            f"{origin} is not a policy: it needs the keys `format: 1` and `rules:`. "
            "`gradsift recommend -o policy.yaml` writes one."
        )
    try:
        return Policy.model_validate(data)
    except ValidationError as error:
        problems = "".join(f"\n  - {_explain(problem)}" for problem in error.errors())
        raise PolicyError(f"{origin} is not a valid policy:{problems}") from None


def to_data(policy: Policy) -> dict[str, Any]:
    data = policy.model_dump(mode="json", exclude_none=True)
    for rule in data["rules"]:
        if not rule["exclude"]:
            del rule["exclude"]
        if "reason" in rule:
            rule["reason"] = rule.pop("reason")  # It reads best last.
    return data


def to_text(policy: Policy, kind: syntax.Syntax = "yaml") -> str:
    return syntax.dump(to_data(policy), kind)
