"""The probe leaves a watched run as it was, or does not run and says why."""

from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import gradsift
from gradsift import advisor
from gradsift.profiler.probes import safety
from gradsift.store import locate, read_run
from tests import zoo


def sentence():
    return advisor.report(read_run(locate(None))).highway.sentence


def outcome(name, watched, steps=5, prepare=lambda model, log: None, wrap=lambda loss: loss()):
    """All that training leaves behind, and what the user's hooks were told."""
    case, model, optimizer = zoo.start(name)
    if name in ("gru", "lstm"):
        model.rnn.dropout = 0.3
    log = []
    prepare(model, log)
    run = gradsift.profile(model, optimizer) if watched else None
    for _ in range(steps):
        optimizer.zero_grad()
        wrap(lambda: case.loss(model).backward())
        optimizer.step()
    if run is not None:
        run.close()
    told = [
        item.grad if isinstance(item, torch.Tensor) and item.retains_grad else item for item in log
    ]
    return model.state_dict(), optimizer.state_dict()["state"], torch.get_rng_state(), told


def assert_unchanged(name, **options):
    found, expected = (outcome(name, watched, **options) for watched in (True, False))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    return gradsift.load().frame("highway")


@pytest.mark.parametrize("name", [name for name in zoo.ZOO if name != "mlp"])
def test_a_run_of_five_steps_is_probed_and_stays_bit_identical(name):
    table = assert_unchanged(name)
    assert set(table.step) == {3}
    assert set(table.scope) == {"model", "branches", "layer"}
    assert "Here k = " in sentence()


@pytest.mark.parametrize("name", ["resnet", "gru"])
def test_hooks_on_parameters_and_modules_fire_once_and_retained_gradients_are_whole(name):
    def prepare(model, log):
        def retain(module, args, output):
            args[0].retain_grad()
            log.append(args[0])

        model.head.register_forward_hook(retain)
        for module in model.modules():
            module.register_forward_pre_hook(lambda *_: log.append(1))
        for parameter in model.parameters():
            parameter.register_hook(lambda gradient: log.append(gradient.clone()))
            parameter.register_post_accumulate_grad_hook(lambda _: log.append(2))

    assert len(assert_unchanged(name, prepare=prepare))
    assert "retain_grad" not in vars(torch.Tensor)


def _on_output(action):
    def prepare(model, log):
        model.blocks[0].register_forward_hook(lambda module, args, output: action(output, log))

    return prepare


def _hook_tensor(output, log):
    output.register_hook(lambda _: log.append(1))


def _hook_node(output, log):
    output.grad_fn.register_hook(lambda *_: log.append(1))


class Counting(torch.autograd.Function):
    """An identity whose backward pass leaves an entry in `log`."""

    @staticmethod
    def forward(ctx, x, log):
        ctx.log = log
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.log.append(1)
        return gradient, None


def _checkpointed(reentrant):
    def prepare(model, log):
        block, forward = model.blocks[0], model.blocks[0].forward
        block.forward = lambda x: checkpoint(forward, x, use_reentrant=reentrant)

    return prepare


def _module_hook(model, log):
    model.head.register_full_backward_hook(lambda *_: log.append(1))


@pytest.mark.parametrize(
    ("prepare", "why"),
    [
        (_on_output(_hook_tensor), "your own hooks"),
        (_on_output(_hook_node), "your own hooks"),
        (_module_hook, "your own hooks"),
        (_on_output(Counting.apply), "CountingBackward"),
        (_checkpointed(False), "recompute"),
        (_checkpointed(True), "reentrant"),
    ],
)
def test_no_probe_runs_where_a_second_pass_would_show(prepare, why):
    assert assert_unchanged("resnet", prepare=prepare).empty
    assert why in sentence()


def test_a_flop_counter_counts_no_extra_pass():
    counts = set()

    def counted(step):
        with FlopCounterMode(display=False) as counter:
            step()
        counts.add(counter.get_total_flops())

    outcome("gru", watched=True, wrap=counted)
    assert len(counts) == 1
    assert "dispatch mode" in sentence()


def test_no_probe_runs_when_memory_is_short(monkeypatch):
    monkeypatch.setattr(safety, "_free_bytes", lambda device: 1000)
    assert assert_unchanged("pre_ln").empty
    assert "memory is short" in sentence()


@pytest.mark.parametrize(
    ("listing", "mount", "limit", "usage"),
    [
        ("0::/job/task\n", "", "max", "current"),
        ("5:cpu:/other\n4:memory:/job/task\n", "memory", "limit_in_bytes", "usage_in_bytes"),
    ],
    ids=["cgroups 2", "cgroups 1"],
)
def test_a_containers_limit_counts_as_the_memory_there_is(
    tmp_path, monkeypatch, listing, mount, limit, usage
):
    files = {
        "proc/self/cgroup": listing,
        f"sys/fs/cgroup/{mount}/job/task/memory.{limit}": "max\n",
        f"sys/fs/cgroup/{mount}/job/memory.{limit}": "9000\n",
        f"sys/fs/cgroup/{mount}/job/memory.{usage}": "8000\n",
        f"sys/fs/cgroup/{mount}/job/memory.stat": "anon 7500\ninactive_file 500\n",
    }
    cpu, machine = torch.device("cpu"), Mock(available=50_000)
    monkeypatch.setattr("psutil.virtual_memory", lambda: machine)
    monkeypatch.setattr(safety, "_ROOT", tmp_path)
    assert safety._free_bytes(cpu) == 50_000
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert safety._free_bytes(cpu) == 1500
    machine.available = 700
    assert safety._free_bytes(cpu) == 700


def test_running_out_of_memory_halfway_costs_only_the_probe(monkeypatch):
    grad, calls = torch.autograd.grad, []

    def failing(*args, **kwargs):
        calls.append(1)
        if len(calls) == 4:
            raise torch.OutOfMemoryError("out of memory\nand much more")
        return grad(*args, **kwargs)

    monkeypatch.setattr(torch.autograd, "grad", failing)
    assert assert_unchanged("pre_ln").empty
    assert sentence().endswith("(OutOfMemoryError: out of memory).")
    assert gradsift.load().steps == 5


@pytest.mark.parametrize(
    ("name", "options", "steps", "why"),
    [
        ("pre_ln", {}, [3, 6, 29], "k = "),
        ("pre_ln", {"start_step": 100}, [103, 106, 129], "k = "),
        ("pre_ln", {"probes": False}, [], "probes=True"),
        ("pre_ln", {"detail": "light"}, [], 'detail="standard"'),
        ("mlp", {}, [], "no residual connection"),
    ],
)
def test_which_steps_are_probed(name, options, steps, why):
    case, model, optimizer = zoo.start(name)
    with gradsift.profile(model, optimizer, steps=30, **options):
        zoo.train(case, model, optimizer, 30)
    assert sorted(set(gradsift.load().frame("highway").step)) == steps
    assert why in sentence()


def test_a_scalers_overflow_is_passed_over_and_its_factor_changes_nothing():
    def errors(scale):
        case, model, optimizer = zoo.start("pre_ln")
        scaler = torch.amp.GradScaler("cpu", init_scale=scale)
        with gradsift.profile(model, optimizer, steps=1):
            for factor in (torch.inf, 1):
                optimizer.zero_grad()
                scaler.scale(case.loss(model) * factor).backward()
                scaler.step(optimizer)
                scaler.update()
        return gradsift.load().frame("highway").relative_error.tolist()

    assert len(errors(2.0)) > 100
    assert errors(2.0**90) == pytest.approx(errors(2.0), abs=1e-6)


def test_a_decoder_that_is_called_for_each_token_is_left_alone():
    layer, state = nn.GRU(4, 4), None
    optimizer = torch.optim.SGD(layer.parameters(), lr=0)
    with gradsift.profile(layer, optimizer, steps=1):
        for token in torch.randn(20, 1, 2, 4):
            _, state = layer(token, state)
        state.sum().backward()
        optimizer.step()
    assert "many times a step" in sentence()
