"""What a rule may say."""

from __future__ import annotations

from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from gradsift.policy.file.problems import Problem, Problems, closest, shown, suggestion
from gradsift.policy.values import Count, Factor, Fill, Iterations, Names, Period, Point, Share
from gradsift.records import Level

#: How far `k` may rise under `min_cosine`, unless the rule says.
MAX_K = 32
#: The steps between two measurements for `min_cosine`.
CHECK_EVERY = 100


def earlier(first: int | float, second: int | float) -> bool:
    """Whether one point is earlier than another, as far as can be told with no `total_steps`."""
    return type(first) is type(second) and first < second


def _unknown_key(key: str, known: list[str]) -> Problem:
    return Problem(f"unknown key {shown(key)} ({suggestion(key, known)})", at=(key,))


class Section(BaseModel):
    model_config = ConfigDict(frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: object) -> object:
        if isinstance(data, dict):
            known = list(cls.model_fields)
            if unknown := [str(key) for key in data if key not in known]:
                raise Problems(_unknown_key(key, known) for key in unknown)
        return data


class _Rule(Section):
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
            if same or earlier(self.until, self.after):
                raise ValueError(
                    "until is not later than after, so it never acts; swap or mend them"
                )
        return self


class Freeze(_Rule):
    """The layers get no gradient, and the optimizer leaves them alone."""

    kind: Literal["freeze"] = "freeze"


class Intermittent(_Rule):
    """A rule under which layers rest for a step or a few, and then train again."""

    #: What a resting layer's optimizer gets: no gradient, or the last one that was computed.
    fill: Fill = "none"


class Periodic(Intermittent):
    """The layers rest in one step of each `skip_every`."""

    kind: Literal["periodic"] = "periodic"
    skip_every: Period


class Magnitude(Intermittent):
    """A layer rests while its last gradient norm is under `threshold` × its moving average."""

    kind: Literal["magnitude"] = "magnitude"
    threshold: Factor


class Fisher(Intermittent):
    """The `fraction` of layers with the least Fisher information train once in `update_every`."""

    kind: Literal["fisher"] = "fisher"
    fraction: Share
    update_every: Period


class BranchDrop(_Rule):
    """Each covered residual branch leaves a step's backward pass with probability `rate`."""

    kind: Literal["branch_drop"] = "branch_drop"
    rate: Share


class Highway(_Rule):
    """Highway-BP in the covered GRUs and LSTMs, or if there is none, through the covered joins."""

    kind: Literal["highway"] = "highway"
    #: The most costly Jacobians that a gradient's path may cross.
    k: Iterations
    #: The share of each skip path that counts as costly.
    gamma: Share = 0.0
    #: With it, `k` is measured again now and then, and rises until it holds this cosine.
    min_cosine: Share | None = None
    max_k: Count | None = None

    @property
    def level(self) -> Level:
        return Level() if self.k == "exact" else Level(self.k, self.gamma)

    @model_validator(mode="after")
    def _can_rise(self) -> Self:
        if self.max_k is not None and self.min_cosine is None:
            raise ValueError("max_k needs min_cosine, or k never rises; add min_cosine: 0.99")
        if self.max_k is not None and self.k != "exact" and self.max_k < self.k:
            raise ValueError(f"max_k is under k; raise it to {self.k} or more")
        return self


def is_exact(rule: _Rule) -> bool:
    """Such a rule skips nothing, so no guard holds it."""
    return isinstance(rule, Highway) and rule.k == "exact"


_KINDS = ["freeze", "periodic", "magnitude", "fisher", "branch_drop", "highway"]


def _with_known_kind(rule: object) -> object:
    if isinstance(rule, _Rule):
        return rule
    if isinstance(rule, dict) and "kind" not in rule:
        for key in map(str, rule):
            if closest(key.partition(":")[0], ["kind"]):
                raise Problems([_unknown_key(key, ["kind"])])
    if not isinstance(rule, dict) or not isinstance(rule.get("kind"), str):
        raise ValueError("needs a kind, as in {kind: freeze, layers: [stem]}")
    kind = rule["kind"].strip().lower().replace("-", "_").replace(" ", "_")
    if kind not in _KINDS:
        text = f"unknown kind {shown(rule['kind'])} ({suggestion(kind, _KINDS)})"
        raise Problems([Problem(text, at=("kind",))])
    return {**rule, "kind": kind}


Rule = Annotated[
    Freeze | Periodic | Magnitude | Fisher | BranchDrop | Highway,
    Field(discriminator="kind"),
    BeforeValidator(_with_known_kind),
]
