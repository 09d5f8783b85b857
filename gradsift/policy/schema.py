"""A policy as a whole: its guards, its prediction, and its form as text."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any, Self

from pydantic import (
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic.functional_validators import ModelWrapValidatorHandler

from gradsift.errors import PolicyError
from gradsift.files import user_path, write_text
from gradsift.policy.conflicts import conflict_by_name
from gradsift.policy.file import limits, syntax
from gradsift.policy.file.problems import Origin, Problem, Problems, explained
from gradsift.policy.guards import Guards
from gradsift.policy.rules import AnyRule
from gradsift.policy.rules.base import Rule
from gradsift.policy.section import Section
from gradsift.policy.values import Share, earlier, show_point

FORMAT = 1
_FEWER = "name the modules above them instead"


class Predicted(Section):
    """What the advisor expects the policy to save."""

    #: The share of the whole run's time.
    time_saved: Share


class Source(Section):
    """The profile that the policy was made from."""

    run: int | None = None
    model: str | None = None


class Policy(Section):
    """Rules for skipping backward work, their guards, and the saving predicted for them."""

    format: int
    #: Fixes the random draws.
    seed: int = 0
    guards: Guards = Guards()
    rules: tuple[AnyRule, ...]
    #: The advisor's verdict: what the rules should save, or why there are none.
    reason: str | None = None
    predicted: Predicted | None = None
    source: Source | None = None

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Policy:
        """Read a YAML or JSON file. Raises `GradsiftError`, listing what is wrong with it."""
        file = user_path(path)
        # First, since opening a live database by mistake would drop this process's locks on it.
        kind = syntax.syntax_of(file)
        return from_text(syntax.read(file), kind, str(file))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write YAML or JSON, by the extension. An existing file is replaced in one move."""
        write(self, path, replace=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_newer_format(cls, data: object) -> object:
        # First, because a newer format's keys would otherwise be reported as misspelt.
        version = str(data.get("format")) if isinstance(data, dict) else ""
        if version.isdecimal() and len(version) < 10 and int(version) > FORMAT:
            raise ValueError(f"format {version} is from a newer gradsift; upgrade gradsift")
        return data

    @field_validator("format")
    @classmethod
    def _known_format(cls, version: int) -> int:
        if version != FORMAT:
            raise ValueError(f"must be {FORMAT}")
        return version

    @field_validator("rules", mode="before")
    @classmethod
    def _few_rules(cls, rules: object) -> object:
        if isinstance(rules, list | tuple) and len(rules) > limits.MAX_RULES:
            raise ValueError(f"has over {limits.MAX_RULES} rules; join those with equal settings")
        return rules

    @field_validator("rules")
    @classmethod
    def _few_names(cls, rules: tuple[Rule, ...]) -> tuple[Rule, ...]:
        names = [name for rule in rules for name in (*rule.layers, *rule.exclude)]
        if len(names) > limits.MAX_NAMES:
            raise ValueError(f"has over {limits.MAX_NAMES} layer names; {_FEWER}")
        if sum("*" in name for name in names) > limits.MAX_WILDCARDS:
            raise ValueError(f"has over {limits.MAX_WILDCARDS} names with a *; {_FEWER}")
        return rules

    @model_validator(mode="after")
    def _respects_guards(self) -> Self:
        broken = [
            Problem(text, ("rules", index), (key,))
            for index, rule in enumerate(self.rules)
            for key, text in _guard_problems(rule, self.guards)
        ]
        if conflict := conflict_by_name(self.rules):
            number, text = conflict
            broken.append(Problem(text, at=("rules", number - 1)))
        if broken:
            raise Problems(broken)
        return self

    # The last validator, so that it wraps all the others.
    @model_validator(mode="wrap")
    @classmethod
    def _in_our_words(
        cls, data: object, validate: ModelWrapValidatorHandler[Self], info: ValidationInfo
    ) -> Self:
        try:
            return validate(data)
        except ValidationError as error:
            origin = info.context if isinstance(info.context, Origin) else Origin()
            raise origin.refusal(explained(error)) from None


def _guard_problems(rule: Rule, guards: Guards) -> Iterator[tuple[str, str]]:
    """Each with the key that causes it."""
    if rule.after is not None and earlier(rule.after, guards.warmup) and not rule.exact:
        text = (
            f"starts at {show_point(rule.after)}, inside the warmup guard of "
            f"{show_point(guards.warmup)}; start it later, or lower guards.warmup"
        )
        yield "after", text
    yield from rule.guard_problems(guards)


def from_text(text: str, kind: syntax.Syntax, origin: str) -> Policy:
    return _validated(*syntax.parse(text, kind, origin))


def from_data(data: object, origin: str) -> Policy:
    return _validated(data, Origin(origin))


def _validated(data: object, origin: Origin) -> Policy:
    if not isinstance(data, dict):
        raise PolicyError(
            f"{origin.name} is not a policy: it needs the keys `format: 1` and `rules:`. "
            "`gradsift recommend -o policy.yaml` writes one."
        )
    return Policy.model_validate(data, context=origin)


def as_policy(policy: Policy | str | os.PathLike[str]) -> Policy:
    if isinstance(policy, str | os.PathLike):
        return Policy.load(policy)
    if not isinstance(policy, Policy):
        raise PolicyError(f"policy must be a Policy or a file's path, not {type(policy).__name__}.")
    return policy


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


def write(policy: Policy, path: str | os.PathLike[str], *, replace: bool) -> None:
    file = user_path(path)
    text = to_text(policy, syntax.syntax_of(file))
    if len(text.encode()) > limits.MAX_SIZE:  # It would never load.
        raise PolicyError(f"{file} would be {limits.TOO_LARGE}. Shorten its names or reasons.")
    write_text(file, text, replace=replace)
