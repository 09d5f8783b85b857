"""Nested tensors, and passes with shapes alone, neither stop a profile nor show in its values."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import gradsift
from gradsift.store import locate, read_run
from tests import zoo
from tests.reference import Reference, assert_matches, everything, seed_everything

STEPS = 8


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(24, 20), nn.Linear(20, 24)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


def train_on_rows(pack, unpack, *, watched, lengths=(2, 7, 4)):
    seed_everything()
    model = nn.Sequential(nn.Linear(5, 24), Block(), Block(), nn.Linear(24, 2))
    optimizer, seen = torch.optim.AdamW(model.parameters()), Reference(model)
    with (
        gradsift.profile(model, optimizer, detail=watched) if watched else contextlib.nullcontext()
    ):
        for _ in range(STEPS):
            optimizer.zero_grad()
            output = model(pack([torch.randn(length, 5) for length in lengths]))
            if unpack is None:
                output.backward(output.detach())
            else:
                unpack(output).square().mean().backward()
            seen.gradients()
            optimizer.step()
            seen.updated()
    return seen, everything(model, optimizer)


def jagged(rows):
    return torch.nested.nested_tensor(rows, layout=torch.jagged)


def padded(nested):
    return nested.to_padded_tensor(0.0)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("lengths", [(2, 7, 4), (150, 90)], ids=["whole", "sampled"])
@pytest.mark.parametrize(
    ("pack", "unpack"),
    [(jagged, padded), (jagged, None), (torch.nested.nested_tensor, padded)],
    ids=["jagged", "jagged_root", "strided"],
)
def test_nested_batches_give_what_their_rows_give(pack, unpack, lengths):
    reference, state = train_on_rows(pack, unpack, watched=None, lengths=lengths)
    assert train_on_rows(pack, unpack, watched="full", lengths=lengths)[1] == state
    assert_matches(gradsift.load(), reference)
    nested = read_run(locate(None))
    assert [branch.name for branch in nested.model.branches] == ["1.down", "2.down"]
    assert nested.kernels

    train_on_rows(torch.cat, unpack and (lambda rows: rows), watched="full", lengths=lengths)
    assert nested.graph.effects == pytest.approx(read_run(locate(None)).graph.effects, rel=1e-4)
    assert len(nested.graph.effects) == 2


def on_meta(model):
    named = (*model.named_parameters(), *model.named_buffers())
    return {n: t.detach().to("meta").requires_grad_(t.requires_grad) for n, t in named}


def meta_call(model, x):
    torch.func.functional_call(model, on_meta(model), x.to("meta")).sum().backward()


def meta_copy(model, x):
    twin = copy.deepcopy(model).to("meta")
    twin(x.to("meta")).sum().backward()
    torch.optim.SGD(twin.parameters()).step()


def fake_call(model, x):
    with FakeTensorMode() as mode:
        named = (*model.named_parameters(), *model.named_buffers())
        fakes = {name: mode.from_tensor(tensor) for name, tensor in named}
        torch.func.functional_call(model, fakes, mode.from_tensor(x)).sum().backward()


@pytest.mark.parametrize("dry_run", [meta_call, meta_copy, fake_call])
@pytest.mark.parametrize("name", ["resnet", "gru"])
def test_a_pass_without_data_is_left_out(name, dry_run):
    def train(dry_run):
        case, model, optimizer = zoo.start(name)
        seen, x = Reference(model), case.batch()[0]
        with gradsift.profile(model, optimizer, detail="full"):
            for _ in range(STEPS):
                dry_run(model, x)
                optimizer.zero_grad()
                case.loss(model).backward()
                seen.gradients()
                optimizer.step()
                seen.updated()
        return seen, everything(model, optimizer), read_run(locate(None))

    reference, state, plain = train(lambda *_: None)
    _, ours, data = train(dry_run)
    assert ours == state
    assert_matches(gradsift.load(), reference)
    assert (data.model, data.info.notes) == (plain.model, plain.info.notes)
    assert (data.probes[0].cosine == plain.probes[0].cosine).all()


def test_the_time_of_a_pass_without_data_goes_to_no_layer():
    class Sized(nn.Module):
        def __init__(self):
            super().__init__()
            self.real, self.dry = nn.Linear(3, 3), nn.Linear(3, 3)

        def forward(self, x):
            return self.dry(x) if x.is_meta else self.real(x)

    model = Sized()
    optimizer = torch.optim.SGD(model.parameters())
    with gradsift.profile(model, optimizer):
        for _ in range(3):
            meta_call(model, torch.ones(3))
            model(torch.ones(3)).sum().backward()
            optimizer.step()
    assert set(gradsift.load().frame("timings")["layer"]) == {"", "real"}


def test_a_model_that_starts_on_the_meta_device_is_profiled_once_it_has_data():
    with torch.device("meta"):
        model = zoo.mlp()
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.1), Reference(model)
    with gradsift.profile(model, optimizer, detail="full"):
        model(torch.ones(2, 12, device="meta")).sum().backward()
        optimizer.step()
        model.load_state_dict(zoo.mlp().state_dict(), assign=True)
        optimizer.param_groups[0]["params"] = list(model.parameters())
        for _ in range(STEPS):
            optimizer.zero_grad()
            zoo.ZOO["mlp"].loss(model).backward()
            seen.gradients()
            optimizer.step()
            seen.updated()
    assert_matches(gradsift.load(), seen)
    assert read_run(locate(None)).info.device == "cpu"
