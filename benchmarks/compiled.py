"""How well the saving is predicted for a small GPT under Inductor, and what profiling it costs.

It profiles the compiled model, and then trains it under each policy and under none. Those runs take
turns of five steps on one thread. The steps that recompile are given apart, in seconds, as their
share depends on a run's length. Inductor's cache of compiled graphs is off. Its cache of C++
kernels is not, so run this twice, and use the second result.
"""

import argparse
import dataclasses
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from torch._inductor import config

import gradsift
from gradsift.advisor.cost.pricing import predict
from gradsift.demo.text import python_reference
from gradsift.demo.turns import train_in_turns
from gradsift.demo.workload import FULL, Training, keep_freed_memory
from gradsift.store import read_run

RECIPE = dataclasses.replace(FULL, depth=4)
PROFILED, TURN, PARTS = 60, 5, 5
HALF = ["tokens", "positions", "blocks.0", "blocks.1"]


def freezing(*stages):
    """Each stage is a share of the run, and the layers that are frozen from then on."""
    rules = [{"kind": "freeze", "layers": layers, "after": after} for after, layers in stages]
    return gradsift.Policy(format=1, rules=rules)


def policies(by_block):
    found = {
        "half frozen from 10%": freezing((0.1, HALF)),
        "one block from 10%, three from 50%": freezing(
            (0.1, HALF[:3]), (0.5, ["blocks.1", "blocks.2"])
        ),
    }
    if by_block:
        rule = {
            "kind": "periodic",
            "layers": HALF,
            "skip_every": 2,
        }
        guards = {"min_gap": 2, "max_skipped": 0.6}
        del found["half frozen from 10%"]
        found["half skipped in every other step"] = gradsift.Policy(
            format=1, rules=[rule], guards=guards
        )
    return found


def compiled(steps, by_block):
    training = Training(RECIPE, python_reference(), steps)
    training.evaluate = dict
    if by_block:
        for block in training.model.blocks:
            block.compile(fullgraph=True)
    else:
        training.model = torch.compile(training.model, fullgraph=True)
    return training


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", action="store_true", help="compile the blocks one by one")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is not idle")
    args = parser.parse_args()
    if args.cpu_time:  # The clocks of gradsift and of Dynamo.
        time.perf_counter, time.time_ns = time.thread_time, time.thread_time_ns
    keep_freed_memory()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "The (max_skipped|min_gap) guard")
    config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False
    with tempfile.TemporaryDirectory() as folder:
        db = Path(folder, "runs.db")
        training = compiled(args.steps, args.blocks)
        with gradsift.profile(training.model, training.optimizer, db=db, steps=PROFILED):
            for _ in range(PROFILED):
                training.step()
        profile = read_run(db)
        chosen = {"baseline": gradsift.Policy(format=1, rules=()), **policies(args.blocks)}
        trainings = {name: compiled(args.steps, args.blocks) for name in chosen}
        runs = train_in_turns(db, trainings, chosen, range(args.steps), TURN)

    graph = profile.graph
    print(f"A step takes {graph.step_ms:.1f} ms, and a compilation {graph.compile_ms / 1e3:.1f} s.")
    extra = [step.overhead_ms for step in profile.steps if step.backward_ms]
    print(f"An extra pass costs {statistics.median(extra) / graph.step_ms:.1f} steps.\n")
    free = dataclasses.replace(profile, graph=dataclasses.replace(graph, compile_ms=0.0))
    baseline, *others = (np.array([step.wall_ms for step in run.steps]) for run in runs)
    print("| Policy | Predicted | Measured (range) | Recompiling: predicted | Measured |")
    print("|---|---|---|---|---|")
    for (name, policy), ms in zip([*chosen.items()][1:], others, strict=True):
        steady = np.where(ms > 10 * graph.step_ms, baseline, ms)
        # Every fifth turn, so that each part samples the whole run.
        part = np.arange(len(ms)) // TURN % PARTS
        parts = 1 - np.bincount(part, steady) / np.bincount(part, baseline)
        saving = predict(policy, free, args.steps)
        cost = (saving - predict(policy, profile, args.steps)) * args.steps * graph.step_ms
        print(
            f"| {name} | {saving:.1%} "
            f"| {1 - steady.sum() / baseline.sum():.1%} ({parts.min():.1%} to {parts.max():.1%}) "
            f"| {cost / 1e3:.1f} s | {(ms - steady).sum() / 1e3:.1f} s |"
        )


if __name__ == "__main__":
    main()
