"""What each rank does. `torchrun -m tests.ranks.scenarios` runs them all, in the current folder.

The tests run the same loops in one process, on the whole batch.
"""

import contextlib
import functools
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradsift
from gradsift.demo.gpt import GPT
from tests import zoo
from tests.ranks.old_torch import allow_fsdp2_on_cpu

STEPS, RULED_STEPS = 21, 12
RULES = {
    "freeze": {"kind": "freeze", "layers": ["tokens", "positions", "blocks.0"], "after": 3},
    "freeze with flags": {"kind": "freeze", "layers": ["tokens", "positions", "blocks.0"]},
    "periodic": {"kind": "periodic", "layers": "blocks.*.mlp", "skip_every": 2},
    "stale": {"kind": "periodic", "layers": "blocks.1", "skip_every": 3, "fill": "stale"},
    "magnitude": {"kind": "magnitude", "threshold": 1.0},
    "fisher": {"kind": "fisher", "fraction": 0.4, "update_every": 3},
    "branch_drop": {"kind": "branch_drop", "rate": 0.5},
    "rows": {"kind": "rows"},
    "highway in time": {"kind": "highway", "layers": "rnn", "k": 2},
    "highway in depth": {"kind": "highway", "k": 1},
    "min_cosine": {"kind": "highway", "layers": "rnn", "k": 0, "min_cosine": 0.9999},
}
ENGINES = ("DDP", "DDP find_unused_parameters", "DDP static_graph", "FSDP2")
CHECKPOINTED = {"DDP checkpointed": "NO_REENTRANT", "DDP reentrant": "REENTRANT"}


def policy(rule):
    guards = {"warmup": 0, "ramp": 0, "min_gap": 2, "max_skipped": 0.6}
    return gradsift.Policy(format=1, rules=[RULES[rule]], guards=guards)


def build(engine=None, rule=None):
    """With no engine, the plain model. 49 rows do not divide by two, and some exceed a sample."""
    torch.manual_seed(0)
    recurrent = RULES.get(rule, {}).get("layers") == "rnn"
    model = (zoo.Recurrent(nn.GRU) if recurrent else GPT(49, zoo.LENGTH, 48, 2)).double()
    if rule == "rows":  # The later positions get no gradient, as if they were padding.
        model.head.register_forward_hook(
            lambda _, x, y: y * (torch.arange(zoo.LENGTH) < 5)[:, None]
        )
    if engine is not None and not engine.startswith("DDP"):
        from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
        from torch.distributed.fsdp import fully_shard

        if engine == "FSDP2 checkpointed":
            model.blocks = nn.Sequential(*map(checkpoint_wrapper, model.blocks))
        shape, names = ((2, 1), ("copy", "cut")) if engine == "HSDP" else ((2,), None)
        mesh = dist.init_device_mesh("cpu", shape, mesh_dim_names=names)
        units = [model.rnn] if recurrent else model.blocks
        if engine == "FSDP2 by layer":
            units = [one for one in model.blocks.modules() if isinstance(one, nn.Linear)]
        for unit in (*units, model):
            fully_shard(unit, mesh=mesh)
    elif engine in CHECKPOINTED:
        from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrapping

        kind = wrapping.CheckpointImpl[CHECKPOINTED[engine]]
        model.blocks = nn.Sequential(*(wrapping.checkpoint_wrapper(b, kind) for b in model.blocks))
        model = DistributedDataParallel(model)
    elif engine is not None:
        model = DistributedDataParallel(model, **dict.fromkeys(engine.split()[1:], True))
    return model, torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=0.01)


def loss_of(model, seed):
    torch.manual_seed(seed)
    x, y = zoo.tokens()
    if dist.is_initialized():
        x, y = (part.chunk(dist.get_world_size())[dist.get_rank()] for part in (x, y))
    return F.cross_entropy(model(x).flatten(0, 1), y.flatten())


def train(model, optimizer, steps=range(STEPS), micro=1, before=None, after=None):
    for step in steps:
        optimizer.zero_grad(set_to_none=not getattr(model, "gradient_as_bucket_view", False))
        for part in range(micro):
            last = part == micro - 1
            if hasattr(model, "set_requires_gradient_sync"):
                model.set_requires_gradient_sync(last)
            quiet = not last and isinstance(model, DistributedDataParallel)
            with model.no_sync() if quiet else contextlib.nullcontext():
                (loss_of(model, micro * step + part) / micro).backward()
        if before is not None:
            before()
        optimizer.step()
        if after is not None:
            after()


def weights(model):
    whole = (p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters())
    return torch.cat([p.detach().flatten() for p in whole])


def clip(model):
    nn.utils.clip_grad_norm_(model.parameters(), 2.4)


def profiled(engine, detail="standard", micro=1, db=None):
    found = []
    for watched in (True, False):
        model, optimizer = build(engine)
        with torch.no_grad():  # This leaves FSDP2's outermost unit gathered.
            loss_of(model, 0)
        run = watched and gradsift.profile(model, optimizer, db=db, detail=detail, steps=STEPS)
        train(model, optimizer, micro=micro, before=functools.partial(clip, model))
        found += [run.id, weights(model)] if run else [weights(model)]
    return dict(zip(("id", "watched", "plain"), found, strict=True))


def applied(engine, rule, micro=1, db=None):
    model, optimizer = build(engine, rule)
    trained = []

    def note():
        trained.append([p.grad is not None for p in model.parameters()])

    with gradsift.apply(model, optimizer, policy(rule), total_steps=RULED_STEPS, db=db) as run:
        train(model, optimizer, range(RULED_STEPS), micro, after=note)
        risen = run.state_dict()["risen"]
    return {"weights": weights(model), "trained": trained, "risen": risen}


def resumed(engine, rule, db):
    """The first rank alone takes the state, as in a usual checkpoint."""
    model, optimizer = build(engine, rule)
    state = [None]
    with gradsift.apply(model, optimizer, policy(rule), total_steps=RULED_STEPS, db=db) as run:
        train(model, optimizer, range(9))
        if dist.get_rank() == 0:
            state = [run.state_dict()]
    dist.broadcast_object_list(state)
    fresh, second = build(engine, rule)
    fresh.load_state_dict(model.state_dict())
    second.load_state_dict(optimizer.state_dict())
    with gradsift.apply(fresh, second, policy(rule), total_steps=RULED_STEPS, db=db) as run:
        run.load_state_dict(state[0])
        train(fresh, second, range(9, RULED_STEPS))
    return {"weights": weights(fresh)}


def inner_model(db):
    """As a trainer hands it over."""
    model, optimizer = build("DDP")
    with gradsift.profile(model.module, optimizer, db=db):
        train(model, optimizer, range(3))


def one_rank(engine, rank, db):
    model, optimizer = build(engine)
    run = dist.get_rank() == rank and gradsift.profile(model, optimizer, db=db)
    with run or contextlib.nullcontext():
        train(model, optimizer, range(4))


def one_breaks(engine, rank, db):
    model, optimizer = build(engine)
    with gradsift.profile(model, optimizer, db=db) as run:
        train(model, optimizer, range(4))
        if dist.get_rank() == rank:
            run._tracer.before_update = None
        train(model, optimizer, range(4, 30))
    plain, optimizer = build(engine)
    train(plain, optimizer, range(30))
    return {"watched": weights(model), "plain": weights(plain)}


def stalled(engine, where, db):
    """Rank 1 is slow, or else every transfer is."""
    model, optimizer = build(engine)

    def slow_transfer(_, bucket):
        work = dist.all_reduce(bucket.buffer().div_(2), async_op=True)
        return work.get_future().then(lambda done: time.sleep(0.15) or done.value()[0])

    if where == "transfer":
        model.register_comm_hook(None, slow_transfer)
    slow = where == "rank" and dist.get_rank() == 1
    with gradsift.profile(model, optimizer, db=db, probes=False):
        train(model, optimizer, range(14), after=lambda: time.sleep(0.15 * slow))


def disagreeing(engine, about, db):
    model, optimizer = build(engine)
    other = dist.get_rank() == 1
    rule = "periodic" if other and about == "policy" else "freeze"
    start = 5 * (other and about == "first step")
    before = weights(model)
    try:
        with gradsift.apply(model, optimizer, policy(rule), start_step=start, db=db):
            train(model, optimizer)
    except gradsift.GradsiftError as error:
        if hasattr(model, "reshard"):
            model.reshard()
        return {"refusal": str(error), "moved": not torch.equal(before, weights(model))}
    return {}


def one_applies(db):
    model, optimizer = build("DDP")
    run = dist.get_rank() == 0 and gradsift.apply(model, optimizer, policy("freeze"), db=db)
    with run or contextlib.nullcontext():
        train(model, optimizer, range(1))


def one_closes(db):
    model, optimizer = build("DDP")
    with gradsift.apply(model, optimizer, policy("magnitude"), db=db) as run:
        train(model, optimizer, range(3))
        if dist.get_rank() == 1:
            run.close()
        train(model, optimizer, range(3, 4))


def unwrapped(db):
    model, optimizer = build()
    with gradsift.profile(model, optimizer, db=db):
        train(model, optimizer, range(2))
    gradsift.apply(model, optimizer, policy("freeze"), db=db)


def uneven(db):
    model, optimizer = build("DDP")
    with gradsift.apply(model, optimizer, policy("freeze"), db=db), model.join():
        train(model, optimizer, range(2))


def tensor_parallel(db):
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    model = nn.Linear(4, 4)
    parallelize_module(model, dist.init_device_mesh("cpu", (2,)), ColwiseParallel())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with gradsift.profile(model, optimizer, db=db):
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()


class Gathering(GPT):
    def forward(self, ids):
        dist.all_reduce(torch.ones(1))
        return super().forward(ids)


def compiled(how, db):
    from torch._dynamo.testing import CompileCounter

    torch.compiler.reset()
    (model, optimizer), counter = build("FSDP2" if how == "FSDP2" else "DDP"), CompileCounter()
    if how == "around":
        model = torch.compile(model, backend=counter)
    elif how == "inside":
        model.module.compile(backend=counter, fullgraph=True)
    elif how == "FSDP2":
        model.norm.compile(backend=counter)
    else:
        model.module.__class__ = Gathering
        model.module.head.compile(backend=counter)
    with gradsift.profile(model, optimizer, db=db):
        train(model, optimizer, range(5))
    if how != "inside":
        return {"graphs": counter.frame_count}
    with gradsift.apply(model, optimizer, policy("freeze"), start_step=1, db=f"applied-{db}"):
        train(model, optimizer, range(5, 9))
    return {"graphs": counter.frame_count, "weights": list(model.parameters())}


def cut_tensors(db):
    """Each rank's reading of tensors that are cut unevenly, along any dimension."""
    from torch.distributed.tensor import Shard, distribute_tensor

    from gradsift.attach.compat import shards

    mesh, found = dist.init_device_mesh("cpu", (2,)), []
    for shape, dim in [((5, 3), 0), ((1, 4), 0), ((3, 5, 2), 1), ((2, 3), 1)]:
        whole = torch.arange(1.0, 1 + torch.Size(shape).numel()).view(shape)
        cut, places = distribute_tensor(whole, mesh, [Shard(dim)]), torch.arange(whole.numel())
        found.append((whole, shards.whole(cut), shards.take(cut, places).view(shape)))
    return {"readings": found}


PROFILED = [
    *((engine, "standard", 1) for engine in (*ENGINES, "HSDP", "FSDP2 checkpointed")),
    *((engine, "full", 2) for engine in ("DDP", "FSDP2")),
]
SKIPPING = ("DDP", "FSDP2")
SAVING = ("freeze", "branch_drop")
VIEWS = ("DDP gradient_as_bucket_view", "DDP find_unused_parameters gradient_as_bucket_view")
APPLIED = [
    *((engine, rule, 1) for engine in ENGINES for rule in RULES),
    *((engine, rule, 2) for engine in SKIPPING for rule in ("magnitude", "branch_drop")),
    *((f"FSDP2 {how}", rule, 1) for how in ("by layer", "checkpointed") for rule in SAVING),
    *((engine, rule, 1) for engine in VIEWS for rule in (*SAVING, "stale")),
    *(
        (engine, rule, 2)
        for engine in ("DDP", VIEWS[0])
        for rule in ("freeze", "freeze with flags")
    ),
    (VIEWS[0], "branch_drop", 2),
    *(
        (engine, rule, 1)
        for engine in CHECKPOINTED
        for rule in (*SAVING, "freeze with flags", "periodic")
    ),
    ("HSDP", "magnitude", 1),
]
# The order matters: after a run that some rank sat out, the next must still come together.
SCENARIOS = [
    (one_rank, "DDP", 0),
    (one_rank, "DDP", 1),
    (one_rank, "FSDP2", 0),
    *((profiled, *options) for options in PROFILED),
    (inner_model,),
    *((one_breaks, engine, rank) for engine in ("DDP", "FSDP2") for rank in (0, 1)),
    *((stalled, *options) for options in [("DDP", "rank"), ("FSDP2", "rank"), ("DDP", "transfer")]),
    (one_applies,),
    *((applied, *options) for options in APPLIED),
    *((resumed, engine, "magnitude") for engine in SKIPPING),
    *((disagreeing, engine, about) for engine in SKIPPING for about in ("policy", "first step")),
    (one_closes,),
    (unwrapped,),
    (uneven,),
    (tensor_parallel,),
    *((compiled, how) for how in ("around", "inside", "collective", "FSDP2")),
    (cut_tensors,),
]


def title(scenario, *options):
    return "-".join(map(str, (scenario.__name__, *options)))


def main():
    allow_fsdp2_on_cpu()
    dist.init_process_group("gloo")
    for scenario in SCENARIOS:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                found = scenario[0](*scenario[1:], db=f"{title(*scenario)}.db") or {}
            except gradsift.GradsiftError as error:
                found = {"refusal": str(error)}
        ours = [str(one.message) for one in caught if one.category is gradsift.GradsiftWarning]
        torch.save(found | {"warnings": ours}, Path(f"{title(*scenario)}.{dist.get_rank()}.pt"))
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
