"""What a profile with `steps=None` costs once its first 1000 steps are over.

time   The watched loop and a bare one take turns of 5 steps. The detailed part is cut to 20 steps.
size   A model of tiny tensors is watched for many steps, and the file and the memory are measured.
"""

import argparse
import gc
import statistics
import tempfile
import time
from pathlib import Path

import torch
from tasks.workloads import WORKLOADS
from torch import nn

import gradsift
from gradsift.demo.workload import keep_freed_memory
from gradsift.profiler import plan
from gradsift.store import read_run

TURN, DETAILED, PARTS = 5, 20, 5


def turn(training):
    started = time.perf_counter()
    for _ in range(TURN):
        training.step()
    return time.perf_counter() - started


def cost(name, steps, db):
    plan.DETAILED_STEPS, usual = DETAILED, plan.DETAILED_STEPS
    bare, watched = WORKLOADS[name](), WORKLOADS[name]()
    with gradsift.profile(watched.model, watched.optimizer, db=db, steps=None) as run:
        turns = []
        for _ in range((DETAILED + steps) // TURN):
            run._loop.resume()
            ours = turn(watched)
            run._loop.pause()
            turns.append((ours, turn(bare)))
    plan.DETAILED_STEPS, turns = usual, turns[DETAILED // TURN :]
    size = len(turns) // PARTS
    parts = [turns[start : start + size] for start in range(0, PARTS * size, size)]
    ratios = [sum(ours for ours, _ in part) / sum(other for _, other in part) for part in parts]
    # The writer's thread works during both loops' turns, so its time is given apart.
    writing = read_run(db).info.writer_ms / 1e3 / sum(other for _, other in turns)
    step_ms = 1e3 * statistics.fmean(other for _, other in turns) / TURN
    print(
        f"{name}: a bare step takes {step_ms:.0f} ms, and a watched one "
        f"{statistics.fmean(ratios):.3f} times that ({min(ratios):.3f}–{max(ratios):.3f}). "
        f"The writer's thread takes {writing:.2%} of a step, on another core."
    )


def size(steps, db):
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(10)))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, fused=True)
    with gradsift.profile(model, optimizer, db=db, steps=None) as run:
        for step in range(1, steps + 1):
            optimizer.zero_grad()
            loss = model(torch.randn(8, 2)).square().mean()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            optimizer.step()
            run.log(loss=loss)
            if step % (steps // PARTS) == 0:
                run._writer.flush(60)
                gc.collect()
                stored = len(gradsift.load(db).frame("steps"))
                print(
                    f"Step {step:,}: {stored:,} steps are stored in {db.stat().st_size / 1e6:.1f} "
                    f"MB, and Python holds {len(gc.get_objects()):,} objects."
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=["time", "size"])
    parser.add_argument("--steps", type=int, help="by default 400 for time, and 50,000 for size")
    args = parser.parse_args()
    keep_freed_memory()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        if args.part == "size":
            size(args.steps or 50_000, Path(folder, "runs.db"))
        for workload in ("resnet20", "gpt") if args.part == "time" else ():
            cost(workload, args.steps or 400, Path(folder, "runs.db"))
