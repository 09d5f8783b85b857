"""A kind of rule that exists only in this file is validated, predicted, applied and editable."""

import re
from pathlib import Path
from typing import Literal

import pytest
import torch
from pydantic import Field

import gradsift
from gradsift import advisor
from gradsift.advisor.cost.pricing import predict, saved_ms
from gradsift.dashboard.run_cache import RunCache
from gradsift.dashboard.server import router
from gradsift.dashboard.ui.links import Links
from gradsift.policy import Rule, SkipParameters, StepPlan
from gradsift.policy.rules import RULES
from gradsift.policy.rules.base import Setting
from gradsift.policy.values import Period
from gradsift.store import read_run
from tests import zoo


class TakeTurns(Rule):
    """The layers train for `span` steps, are skipped for as many, and so on."""

    summary = "Trains these layers for a while, and then skips them for as long."

    kind: Literal["take_turns"] = "take_turns"
    span: Period = Field(2, title="Steps in a turn")

    def describe(self):
        return f"it is skipped for {self.span} steps at a time"

    def actions(self, resolved):
        return [SkipParameters(self.kind, resolved.targets.parameters)]

    def plan(self, resolved, context):
        return resolved.actions if context.step // self.span % 2 else []

    @property
    def period(self):
        return 2 * self.span

    @classmethod
    def settings(cls, facts):
        yield Setting("Taking turns in the first layer", cls(layers=[facts.first_layer]))


FIRST = ["tokens", "positions", "blocks.0"]


@pytest.fixture(autouse=True)
def listed():
    RULES.append(TakeTurns)
    yield
    RULES.remove(TakeTurns)


def test_it_is_validated_and_survives_its_file():
    Path("p.yaml").write_text("format: 1\nrules:\n  - {kind: Take-Turns, layers: head, span: 5}\n")
    loaded = gradsift.Policy.load("p.yaml")
    assert loaded.rules == (TakeTurns(layers=["head"], span=5),)
    loaded.save("p.json")
    assert gradsift.Policy.load("p.json") == loaded
    for key, message in ("span: 1", "rule 1, span: .* 2 or more"), ("spam: 3", "mean 'span'"):
        Path("p.yaml").write_text(f"format: 1\nrules:\n  - kind: take_turns\n    {key}\n")
        with pytest.raises(gradsift.GradsiftError, match=f"line 4, .*{message}"):
            gradsift.Policy.load("p.yaml")


def test_its_saving_is_predicted_and_the_advisor_tries_it(runs_db, policy):
    data = read_run(runs_db, 1)
    skipped = [n for n, p in enumerate(data.model.parameters) if p.name.startswith(tuple(FIRST))]
    [ms] = saved_ms([StepPlan.skipping(skipped, cleared=False)], data.model, data.graph)
    chosen = policy({"kind": "take_turns", "layers": FIRST, "span": 5})
    assert predict(chosen, data, 1000) == pytest.approx(ms / data.graph.step_ms / 2)
    assert ms > 0.1 * data.graph.step_ms
    [tried] = [one for one in advisor.report(data).weighed if one.rules == "take_turns"]
    assert tried.time_saved > 0 and 0 < tried.harm_against_control < float("inf")


def test_it_is_applied_as_it_would_be_by_hand(policy):
    case, by_hand, optimizer = zoo.start("pre_ln")
    for step in range(8):
        for name in FIRST:
            by_hand.get_submodule(name).requires_grad_(step % 4 < 2)
        zoo.train(case, by_hand, optimizer, 1)
    case, model, optimizer = zoo.start("pre_ln")
    with gradsift.apply(model, optimizer, policy({"kind": "take_turns", "layers": FIRST})):
        zoo.train(case, model, optimizer, 8)
    torch.testing.assert_close(model.state_dict(), by_hand.state_dict(), rtol=0, atol=0)
    skips = gradsift.load().frame("skips")
    assert (set(skips["step"]), set(skips["rule"])) == ({2, 3, 6, 7}, {"take_turns"})


def test_it_is_editable_in_the_dashboard(runs_db):
    def page(query):
        return router.draw(RunCache(runs_db), Links(), f"/runs/1/policy?{query}")

    untouched = page("")
    assert untouched.builder.controls["take_turns.span"] == 2
    assert TakeTurns.summary in str(untouched.content)
    assert "Steps in a turn" in str(untouched.content)
    assert "take_turns" not in str(untouched.builder.parts["text", "yaml"])
    edited = page("take_turns.on=true&take_turns.span=7").builder.parts["text", "yaml"]
    assert re.search(r"kind: take_turns.*span: 7", str(edited))
