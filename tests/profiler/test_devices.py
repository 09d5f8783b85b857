"""A device that runs behind the host: simulated everywhere, and real where there is CUDA."""

import contextlib
import time

import pytest
import torch

import gradsift
from gradsift.attach.device.clock import Clock
from tests import zoo
from tests.profiler import test_loops
from tests.reference import Reference, assert_matches, everything


class LaggingDevice:
    """Reaches an event only when it is waited for, or after `lag` more have been recorded."""

    def __init__(self, lag):
        self.lag, self.recorded, self.waited_for, self.waits = lag, 0, 0, 0
        self.copies = []

    def event(self):
        device = self
        device.recorded += 1

        class Event:
            number, at = device.recorded, time.perf_counter()

            def query(self):
                reached = max(device.waited_for, device.recorded - device.lag)
                for after, copy, value in device.copies:
                    if after < reached:
                        copy.copy_(value)
                device.copies = [pending for pending in device.copies if pending[0] >= reached]
                return self.number <= reached

            def synchronize(self):
                if not self.query():
                    device.waits += 1
                    device.waited_for = self.number
                    self.query()

            def elapsed_time(self, later):
                assert self.query() and later.query()
                return 1e3 * (later.at - self.at)

        return Event()

    def fetch(self, tensor, fresh=False):
        """The copy holds rubbish until the device gets to it."""
        self.copies.append(
            (self.recorded, torch.full_like(tensor.detach(), 7), tensor.detach().clone())
        )
        return self.copies[-1][1]


@pytest.fixture
def lagging(monkeypatch):
    device = LaggingDevice(lag=14)
    monkeypatch.setattr(Clock, "lags", True)
    monkeypatch.setattr(Clock, "_event", lambda _: device.event())
    monkeypatch.setattr(Clock, "fetch", lambda _, *args, **kwargs: device.fetch(*args, **kwargs))
    return device


@pytest.mark.parametrize(
    "name", ["pre_ln", "clipping", "scaler_fused", "two_optimizers", "evaluation"]
)
def test_values_are_right_when_the_device_lags(name, lagging):
    reference, state = test_loops.unwatched(name)
    assert test_loops.go(name, "full")[1] == state
    assert_matches(gradsift.load(), reference)


def test_it_waits_only_at_the_end_and_overflows_do_not_count(lagging, hooks_left):
    case, model, _ = zoo.start("mlp")
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler("cpu")
    waits = []
    with gradsift.profile(model, optimizer, steps=30) as run:
        for attempt in range(32):
            optimizer.zero_grad()
            overflows = attempt in (5, 20)
            scaler.scale(case.loss(model) * (1e36 if overflows else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            if not overflows:
                run.log(attempt=torch.tensor(attempt))
            waits.append(lagging.waits)
        assert hooks_left(optimizer) == 0
    assert waits[-2] == 0
    stored = gradsift.load()
    assert stored.frame("steps")["step"].tolist() == list(range(30))
    assert stored.frame("gradients")["grad_norm"].lt(100).all()
    attempts = [attempt for attempt in range(32) if attempt not in (5, 20)]
    assert stored.frame("metrics")[["step", "value"]].values.tolist() == [
        *map(list, enumerate(attempts))
    ]


cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@cuda
@pytest.mark.parametrize("name", ["mlp", "resnet", "pre_ln"])
def test_on_cuda_values_are_right_and_the_run_is_unchanged(name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)

    def go(watch):
        with (
            torch.device("cuda"),
            torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
        ):
            case, model, optimizer = zoo.start(name)
            seen = Reference(model)
            run = watch and gradsift.profile(model, optimizer, detail="full")
            test_loops.plain(case, model, [optimizer], seen)
        if run:
            run.close()
        return seen, everything(model, optimizer)

    reference, state = go(False)
    assert go(True)[1] == state
    assert_matches(gradsift.load(), reference)
    assert gradsift.load().frame("kernels")["layer"].notna().any()
    assert gradsift.load().frame("timings")["backward_ms"].sum() > 0


@cuda
def test_on_cuda_ordinary_steps_do_not_synchronise():
    model = zoo.mlp().cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler, x = torch.amp.GradScaler(), torch.randn(8, 12, device="cuda")
    with gradsift.profile(model, optimizer) as run:
        try:
            for step in range(42):
                torch.cuda.set_sync_debug_mode("error" if step > 2 else "default")
                optimizer.zero_grad()
                loss = model(x).square().mean()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                run.log(loss=loss)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert gradsift.load().steps == len(gradsift.load().frame("metrics")) == 42


@cuda
@pytest.mark.parametrize("name", ["gru", "lstm", "resnet"])
def test_on_cuda_highway_is_probed_and_exact_at_full_depth(policy, name):
    case = zoo.ZOO[name]

    def gradients(attach):
        model = case.new().double().cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        with attach(model, optimizer), torch.device("cuda"):
            case.loss(model).backward()
            optimizer.step()
        return [parameter.grad for parameter in model.parameters()]

    true = gradients(lambda *pair: gradsift.profile(*pair, steps=1, detail="full"))
    assert gradsift.load().frame("highway").query("scope == 'model'").cosine.max() > 0.999999
    with pytest.warns(match="slower") if name == "resnet" else contextlib.nullcontext():
        found = gradients(lambda *pair: gradsift.apply(*pair, policy({"kind": "highway", "k": 8})))
    torch.testing.assert_close(found, true)
