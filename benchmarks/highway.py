"""Highway-BP beside native backprop, on language models trained on Python's language reference.

speed    A recurrent layer's forward and backward pass: native, `k: exact`, and the k that the probe
         found. Each is the real thing, under `gradsift.apply`, on one thread, in turns.
quality  A GRU trained plainly, with the recommended rule, at k alone, and the control.
depth    A GPT: what the advisor says of the rule's slowness, and what the rule then takes.
"""

import argparse
import copy
import dataclasses
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import torch

import gradsift
from gradsift import advisor
from gradsift.advisor.comparison.outcomes import outcome
from gradsift.advisor.comparison.runs import control_steps
from gradsift.demo.text import Text, python_reference
from gradsift.demo.turns import train_in_turns
from gradsift.demo.workload import FULL, HELD_OUT, RECIPES, Recipe, Training, keep_freed_memory
from gradsift.store import read_run

#: Kind, length, hidden size and batch.
SHAPES = [
    ("gru", 1024, 32, 1),
    ("gru", 1024, 32, 16),
    ("gru", 1024, 64, 16),
    ("gru", 1024, 64, 128),
    ("gru", 64, 256, 32),
    ("lstm", 1024, 32, 1),
    ("lstm", 256, 128, 16),
]
TRAINED_STEPS, PROFILED_STEPS = 300, 30
PLAIN = gradsift.Policy(format=1, rules=())


def at(k, gamma=0.0):
    rule = {"kind": "highway", "k": k, "gamma": gamma}
    return gradsift.Policy(format=1, guards={"warmup": 0}, rules=[rule])


def spread(values, spec=".2f"):
    return f"{statistics.fmean(values):{spec}} ± {statistics.stdev(values):{spec.lstrip('+')}}"


def profiled(training, steps, db):
    with gradsift.profile(training.model, training.optimizer, db=db, steps=steps) as run:
        for _ in range(steps):
            training.step()
    return advisor.recommend(read_run(db, run.id), training.steps)


def trained(recipe, text, db, device):
    """On short windows, which is quicker. It is then profiled at the shape itself."""
    short = Training(dataclasses.replace(recipe, context=64, batch=16), text, TRAINED_STEPS)
    short.model.to(device)
    for _ in range(TRAINED_STEPS):
        short.step()
    training = Training(dataclasses.replace(recipe, lr=1e-3), text, PROFILED_STEPS)
    training.model.to(device).load_state_dict(short.model.state_dict())
    return training, profiled(training, PROFILED_STEPS, db)


def layer_times(layer, x, policies, db, rounds):
    """Seconds for each policy, in each round."""
    layers = {name: copy.deepcopy(layer) for name in policies}
    runs = []
    for name, one in layers.items():
        one.flatten_parameters()
        optimizer = torch.optim.SGD(one.parameters(), lr=0)
        runs.append((name, optimizer, gradsift.apply(one, optimizer, policies[name], db=db)))
    seed = torch.randn_like(x) / x.numel()
    seconds = {name: [] for name in policies}
    for _ in range(rounds + 2):
        for name, optimizer, run in runs:
            optimizer.zero_grad()
            run._resume()
            torch.accelerator.synchronize() if x.is_cuda else None
            started = time.perf_counter()
            layers[name](x)[0].backward(seed)
            torch.accelerator.synchronize() if x.is_cuda else None
            seconds[name].append(time.perf_counter() - started)
            optimizer.step()
            run._pause()
    for name, _, run in runs:
        run._progress = lambda done: None
        run.close()
        taken = len(read_run(db, run.id).skips)
        assert taken == (0 if name == "native" else rounds + 2), f"a guard held {name} back"
    return {name: times[2:] for name, times in seconds.items()}


def speed(text, db, options):
    print("| Length, hidden, batch | Native, ms | k | At k | Exact | At k over exact | Advice |")
    print("|---|---|---|---|---|---|---|")
    text = Text(text.train.to(options.device), text.held_out, text.vocabulary)
    for number in options.shapes:
        kind, length, hidden, batch = SHAPES[number]
        recipe = Recipe(0, 0, hidden, length, lr=1e-2, depth=1, batch=batch, model=kind)
        training, advice = trained(recipe, text, db, options.device)
        found, model = advice.highway, training.model
        ids = text.train[: batch * length].view(batch, length)
        x = model.tokens(ids).detach().requires_grad_()
        policies = {"native": PLAIN, "exact": at("exact"), "k": at(found.k, found.gamma)}
        times = layer_times(model.rnn, x, policies, db, options.rounds)

        def ratio(slow, fast, times=times):
            pairs = zip(times[slow], times[fast], strict=True)
            low, middle, high = statistics.quantiles(a / b for a, b in pairs)
            return f"{middle:.2f} ({low:.2f}–{high:.2f})"

        print(
            f"| {kind.upper()} {length}, {hidden}, {batch} "
            f"| {1e3 * statistics.median(times['native']):.0f} | {found.k} "
            f"| {ratio('native', 'k')} | {ratio('native', 'exact')} | {ratio('exact', 'k')} "
            f"| {f'`k: {found.rule.k}`' if found.rule else 'none'} |",
            flush=True,
        )
        predicted = f"{found.speedup:.2f} at k (cosine {found.cosine:.4f})"
        print(f"<!-- The profile predicted {predicted}, and {found.exact_speedup:.2f} exact. -->")
        print(f"<!-- {found.sentence} {advice.verdict} -->", flush=True)


def quality(text, db, options):
    recipe = RECIPES["gru"][0]
    advice = profiled(Training(recipe, text, recipe.steps), recipe.profiled_steps, db)
    print(advice.verdict, advice.highway.sentence)
    policies = {"plain": PLAIN, "recommended": advice.policy, "exact": at("exact")}
    policies |= {f"k = {k}": at(k) for k in sorted({0, advice.highway.k})}
    found = {name: [] for name in (*policies, "control")}
    for seed in options.seeds:
        trainings = {name: Training(recipe, text, recipe.steps, seed) for name in policies}
        runs = train_in_turns(db, trainings, policies, range(recipe.steps))
        fewer = control_steps(runs[:1], runs[1:2], recipe.steps)
        control = {"control": Training(recipe, text, fewer, seed)}
        runs += train_in_turns(db, control, {"control": PLAIN}, range(fewer))
        for outcomes, data in zip(found.values(), runs, strict=True):
            outcomes.append(outcome(data))
    print("| Training | Times as fast | Held-out loss | Over plain, % |\n|---|---|---|---|")
    for name, outcomes in found.items():
        pairs = list(zip(outcomes, found["plain"], strict=True))
        gaps = [100 * (one.metrics[HELD_OUT] / plain.metrics[HELD_OUT] - 1) for one, plain in pairs]
        print(
            f"| {name} | {spread([plain.seconds / one.seconds for one, plain in pairs])} "
            f"| {spread([one.metrics[HELD_OUT] for one in outcomes], '.3f')} "
            f"| {spread(gaps, '+.2f')} |"
        )


def depth(text, db, options):
    found = profiled(Training(FULL, text, FULL.steps), FULL.profiled_steps, db).highway
    policies = {"plain": PLAIN, "rule": at(found.k, found.gamma)}
    trainings = {name: Training(FULL, text, 40) for name in policies}
    warnings.filterwarnings("ignore", ".*makes training slower")
    plain, rule = train_in_turns(db, trainings, policies, range(40), turn=2)
    ratios = [b.wall_ms / a.wall_ms for a, b in zip(plain.steps, rule.steps, strict=True)]
    print(f"{found.sentence}\nMeasured: {spread(ratios[2:])} times slower.")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, quality, depth)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="|".join(parts))
    parser.add_argument("--shapes", nargs="+", type=int, default=range(len(SHAPES)), help="rows")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--device", default="cpu", help="for speed; on cuda, native is cuDNN")
    options = parser.parse_args()
    keep_freed_memory()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        for name in options.parts:
            parts[name](python_reference(), Path(folder) / "highway.db", options)
