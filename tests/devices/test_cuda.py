"""What only a real CUDA device can show. `make gpu-check` runs it."""

import os
import warnings

import pytest
import torch
from torch import nn

import gradsift
from gradsift.attach.compat.cuda import cupti
from gradsift.store import locate, read_run
from tests import zoo

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_ordinary_steps_do_not_synchronize():
    model = zoo.deep().cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler, x = torch.amp.GradScaler(), torch.randn(8, 12, device="cuda")
    with gradsift.profile(model, optimizer) as run:
        try:
            for step in range(42):
                torch.cuda.set_sync_debug_mode("error" if step > 6 else "default")
                optimizer.zero_grad()
                loss = model(x).square().mean()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                run.log(loss=loss)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert gradsift.load().steps == len(gradsift.load().frame("metrics")) == 42


def test_kernels_have_layers_and_the_users_profiler_still_works(moved):
    case, before = moved(zoo.ZOO["resnet"]), dict(os.environ)
    model = case.new()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with gradsift.profile(model, optimizer):
        zoo.train(case, model, optimizer, 7)
    assert os.environ.get("TEARDOWN_CUPTI") == before.get("TEARDOWN_CUPTI")
    if why := cupti.why_not_to_attach():
        pytest.skip(why)
    assert gradsift.load().frame("kernels")["layer"].notna().any()
    with torch.profiler.profile() as profiler:
        zoo.train(case, model, optimizer, 1)
    assert any(event.device_type.name == "CUDA" for event in profiler.events())


@pytest.mark.parametrize("name", ["gru", "lstm"])
def test_exact_highway_on_a_stack_equals_cudnn_and_does_not_warn(name, moved, policy):
    case = moved(zoo.ZOO[name])

    def gradients(attach):
        model = case.new().double()
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        with attach(model, optimizer), warnings.catch_warnings():
            warnings.filterwarnings("error", ".*contiguous chunk")
            case.loss(model).backward()
            optimizer.step()
        return [parameter.grad for parameter in model.parameters()]

    true = gradients(lambda *pair: gradsift.profile(*pair, steps=1, detail="full"))
    assert gradsift.load().frame("highway").query("scope == 'model'").cosine.max() > 0.999999
    found = gradients(lambda *pair: gradsift.apply(*pair, policy({"kind": "highway", "k": 8})))
    torch.testing.assert_close(found, true)


def test_a_captured_step_replays_as_without_the_profile():
    def trained(watch):
        torch.manual_seed(0)
        model, x = zoo.mlp().cuda(), torch.randn(8, 12, device="cuda")
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        run = watch and gradsift.profile(model, optimizer)

        def step():
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            step(), step()
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph):
            step()
        graph.replay(), graph.replay()
        if run:
            run.close()
        return list(model.parameters())

    torch.testing.assert_close(trained(True), trained(False), rtol=0, atol=0)
    assert any("CUDA graph" in note for note in read_run(locate(None)).info.notes)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_the_second_device_of_a_split_model_is_timed():
    small, large = nn.Linear(8, 4096).to("cuda:0"), nn.Linear(4096, 4096).to("cuda:1")
    model = nn.ModuleDict({"small": small, "large": large})
    optimizer, x = torch.optim.SGD(model.parameters(), 1e-4), torch.randn(8192, 8, device="cuda:0")
    with gradsift.profile(model, optimizer):
        for _ in range(20):
            optimizer.zero_grad()
            large(small(x).to("cuda:1")).mean().backward()
            optimizer.step()
    ms = gradsift.load().frame("timings").groupby("layer").backward_ms.median()
    assert ms["large"] > ms["small"]  # It has 500 times the arithmetic.
