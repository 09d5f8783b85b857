"""Every module, optimizer and kind of pass has its own time."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradsift
from gradsift import advisor
from gradsift.advisor.analysis.step_time import typical_module_times
from gradsift.store import locate, read_run
from tests import zoo
from tests.command import cli
from tests.diagnosis.loops import batch, network, plain_step, trained


@pytest.fixture
def clock(monkeypatch):
    """A clock that passes a microsecond at each reading, and whatever a test adds."""
    now = [0.0]

    def read():
        now[0] += 1e-6
        return now[0]

    monkeypatch.setattr("time.perf_counter", read)
    return now


def test_a_generator_that_ran_before_the_critics_update_has_its_backward_time():
    generator, critic = network(), nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
    first, second = (torch.optim.Adam(one.parameters()) for one in (critic, generator))
    with gradsift.profile({"critic": critic, "generator": generator}, [first, second]):
        for _ in range(9):
            fake = generator(batch()[0])
            first.zero_grad()
            F.softplus(critic(fake.detach())).mean().backward()
            first.step()
            second.zero_grad()
            F.softplus(-critic(fake)).mean().backward()
            second.step()
    ms = gradsift.load().frame("timings").query("layer.str.startswith('generator.')").backward_ms
    assert len(ms) == 2 * len(generator) and (ms > 0).all()


@pytest.mark.parametrize("slow", ["the other", "Adam"])
def test_an_optimizers_time_is_its_own(slow, clock):
    class Other(torch.optim.Optimizer):
        def step(self):
            clock[0] += slow == "the other"

    model = network()
    adam, other = torch.optim.Adam(model[0].parameters()), Other(model[1:].parameters(), {})
    adam.register_step_post_hook(lambda *_: clock.append(clock.pop() + (slow == "Adam")))

    def take(model, optimizers, step):
        model.zero_grad()
        model(batch()[0]).sum().backward()
        adam.step(), other.step()

    trained(model, 14, take, [adam, other])
    ms = gradsift.load().frame("timings").groupby("layer").optimizer_ms.median()
    assert ms["0"] == pytest.approx(1000 * (slow == "Adam"), abs=1)
    kinds = [one.kind for one in advisor.report(read_run(locate(None))).findings]
    assert ("slow_optimizer" in kinds) == (slow == "Adam")


def test_rollouts_have_their_share_of_the_run(clock):
    model = network()
    model.register_forward_pre_hook(lambda *_: clock.append(clock.pop() + 1))

    def take(model, optimizer, step):
        with torch.no_grad():
            for _ in range(3):
                model(batch()[0])
        plain_step(model, optimizer, step)

    trained(model, 20, take)
    assert advisor.report(read_run(locate(None))).time.evaluation == pytest.approx(0.75, abs=0.05)


def test_weightless_and_tied_modules_are_ranked_and_blocks_can_be_grouped():
    case, model, _ = zoo.start("pre_ln")
    model.head.weight, model.head.bias = model.tokens.weight, None
    optimizer = torch.optim.Adam(model.parameters())
    with gradsift.profile(model, optimizer):
        zoo.train(case, model, optimizer, 14)
    rows, grouped = (
        {row["layer"]: row for row in json.loads(cli("report", "--json", *flags))["layers"]}
        for flags in ((), ["--group"])
    )
    assert rows["head"]["backward_ms"] > 0 and rows["blocks.0.attn"]["backward_ms"] > 0
    for key in ("elements", "backward_ms", "saved_bytes"):
        both = sum(rows[f"blocks.{n}.mlp.down"][key] for n in (0, 1))
        assert grouped["blocks.*.mlp.down"][key] == pytest.approx(both)
    data = read_run(locate(None))
    backward = sum(one.backward for one in typical_module_times(data).values())
    assert backward == pytest.approx(advisor.report(data).time.backward_ms)


def test_with_adapters_the_layers_that_train_come_first():
    model = network(nn.Linear(40, 2), nn.Linear(2, 40))
    model.requires_grad_(False)[3:5].requires_grad_()
    model[0].bias.requires_grad_()
    trained(model, 12)
    table = cli("report").partition("first those that train")[2]
    names = [line.split()[0] for line in table.splitlines() if line[:1].isdigit()]
    assert sorted(names[:3]) == ["0", "3", "4"]
