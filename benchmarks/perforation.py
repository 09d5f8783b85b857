"""What policies save, how well that is predicted, and what `apply` costs. Needs the `bench` extra.

Each run has one thread. Runs whose times are compared take turns of a few steps. Results are kept
in `--folder`, and work that is already there is not repeated.
"""

import argparse
import json
import math
import multiprocessing
import statistics
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from tasks.padded import PADDED
from tasks.policies import PLAIN, assorted, bottom_half
from tasks.short import TASKS as SHORT

import gradsift
from gradsift import advisor
from gradsift.advisor.comparison.outcomes import outcome
from gradsift.advisor.cost.pricing import predict
from gradsift.demo.turns import train_in_turns
from gradsift.demo.workload import HELD_OUT, keep_freed_memory
from gradsift.store import read_run

TASKS = SHORT | PADDED
PROFILED_SEED, SEED = 0, 5
TURN = 5


def train(db, task, steps, policies):
    trainings = {name: task.new(steps, SEED) for name in policies}
    for training in trainings.values():
        training.evaluate = dict
    runs = train_in_turns(db, trainings, policies, range(steps), TURN)
    return dict(zip(policies, runs, strict=True))


def profile(folder, name):
    """On default settings, so it ends with the run or after 1000 steps."""
    task = TASKS[name]
    training = task.new(task.steps, PROFILED_SEED)
    with gradsift.profile(training.model, training.optimizer, db=folder / f"{name}.db") as run:
        for _ in range(min(task.steps, 1000)):
            run.log(loss=training.step())
    return {}


def stored_profile(folder, name):
    return read_run(folder / f"{name}.db", prefer="profile")


def prediction(folder, name):
    task = TASKS[name]
    steps = max(75, task.steps // 4)
    profiled = stored_profile(folder, name)
    policies = assorted(profiled)
    db = folder / f"{name}-prediction.db"
    runs = train(db, task, steps, {"baseline": PLAIN, **policies})
    return {
        label: {
            "predicted": predict(policy, profiled, steps),
            "measured": advisor.compare([runs["baseline"]], [runs[label]]).measured_saving,
        }
        for label, policy in policies.items()
    }


def peak_bytes(db, task, policy, steps):
    """The most tensor memory that the policy's last step adds to what was held before it."""
    training = task.new(steps, SEED)
    with gradsift.apply(
        training.model, training.optimizer, policy, total_steps=steps, start_step=steps - 4, db=db
    ):
        for _ in range(3):
            training.step()
        training.optimizer.zero_grad()
        with torch.profiler.profile(profile_memory=True) as traced:
            training.step()
    events = [e for e in traced.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(np.cumsum([event.nbytes() for event in events]).max())


def flags(folder, name):
    """What clearing `requires_grad` adds to the saving of a `freeze` rule."""
    task = TASKS[name]
    steps = max(75, task.steps // 4)
    policy = bottom_half(stored_profile(folder, name))
    policies = {"baseline": PLAIN}
    for label, cleared in {"flags cleared": True, "flags kept": False}.items():
        rules = tuple(rule.model_copy(update={"clear_flags": cleared}) for rule in policy.rules)
        policies[label] = policy.model_copy(update={"rules": rules})
    db = folder / f"{name}-flags.db"
    runs = train(db, task, steps, policies)
    return {
        label: {
            "saved": advisor.compare([runs["baseline"]], [runs[label]]).measured_saving,
            "peak": peak_bytes(db, task, policy, steps),
        }
        for label, policy in policies.items()
    }


def drop_branch(module, args, output):
    output.grad_fn.register_prehook(lambda gradients: (None,) * len(gradients))


def cost(folder, name):
    """`apply` against the same mechanisms used by hand, and that against itself for the noise."""
    task = TASKS[name]
    steps = max(100, task.steps // 2) // (5 * TURN) * 5 * TURN
    profiled = stored_profile(folder, name)
    [freeze] = bottom_half(profiled).rules
    last = profiled.model.branches[-1].name
    rules = [freeze, {"kind": "branch_drop", "layers": [last], "rate": 1}]
    policy = gradsift.Policy(format=1, rules=rules, guards={"warmup": 0, "ramp": 0})
    trainings = [task.new(steps + TURN, SEED) for _ in range(3)]
    for training in trainings[:2]:
        for layer in freeze.layers:
            training.model.get_parameter(layer).requires_grad_(False)
        training.model.get_submodule(last).register_forward_hook(drop_branch)
    applied, db = trainings[2], folder / f"{name}-cost.db"
    seconds = np.zeros((steps // TURN + 1, 3))
    with gradsift.apply(applied.model, applied.optimizer, policy, db=db) as run:
        run._pause()
        for turn, row in enumerate(seconds):
            for arm in np.roll(range(3), turn):
                if arm == 2:
                    run._resume()
                started = time.perf_counter()
                for _ in range(TURN):
                    trainings[arm].step()
                row[arm] = time.perf_counter() - started
                if arm == 2:
                    run._pause()
    parts = seconds[1:].reshape(5, -1, 3).sum(axis=1)
    return {
        "again": (parts[:, 1] / parts[:, 0]).tolist(),
        "apply": (parts[:, 2] / parts[:, 0]).tolist(),
        "own": advisor.report(read_run(db)).time.overhead,
    }


def rows(folder, name):
    """The `rows` rule alone, with its held-out loss and that of the control."""
    task, profiled = TASKS[name], stored_profile(folder, name)
    steps = task.steps if name in PADDED else 300
    policies = {"baseline": PLAIN}
    for variance in (0, 0.2) if name == "padded_minilm" else (0,):
        rule, label = {"kind": "rows", "variance": variance}, f"{name}, variance {variance}"
        policies[label] = gradsift.Policy(format=1, rules=[rule], guards={"warmup": 0})
    trainings = {label: task.new(steps, SEED) for label in policies}
    # Steps differ in length, so the runs take turns at every batch.
    full, *runs = train_in_turns(folder / f"{name}-rows.db", trainings, policies, range(steps), 1)
    plain, found = [step.wall_ms - step.overhead_ms for step in full.steps], {}
    for run in runs:
        saved = advisor.compare([full], [run]).measured_saving
        ms = np.array([plain, [step.wall_ms for step in run.steps]]).reshape(2, 5, -1).sum(axis=2)
        losses = [outcome(one).metrics[HELD_OUT] for one in (full, run)]
        if name in PADDED:
            control = task.new(math.ceil(steps * (1 - saved)), SEED)
            for _ in range(control.steps):
                control.step()
            losses.append(control.evaluate()[HELD_OUT])
        found[run.info.name] = {
            "step": statistics.median(plain),
            "padding": profiled.graph.padding,
            "predicted": predict(policies[run.info.name], profiled, steps),
            "saved": saved,
            "parts": (1 - ms[1] / ms[0]).tolist(),
            "losses": losses,
        }
    return found


def print_table(headings, rows):
    for row in (headings, ["---"] * len(headings), *rows):
        print("|", " | ".join(row), "|")
    print()


def show_prediction(results):
    rows = [
        [
            label,
            *(
                f"{100 * r[label]['predicted']:.1f} / {100 * r[label]['measured']:.1f}"
                for r in results.values()
            ),
        ]
        for label in next(iter(results.values()))
    ]
    print_table(["Predicted / measured, %", *results], rows)
    errors = [abs(p["predicted"] - p["measured"]) for r in results.values() for p in r.values()]
    print(f"Within 3 points: {sum(error <= 0.03 for error in errors)} of {len(errors)}.")
    print(f"Mean error {100 * statistics.fmean(errors):.1f}, largest {100 * max(errors):.1f}.")


def show_flags(results):
    rows = [
        [
            label,
            *(
                f"{r[label]['saved']:.1%}, {r[label]['peak'] / 1e6:.1f} MB"
                for r in results.values()
            ),
        ]
        for label in next(iter(results.values()))
    ]
    print_table(["Time saved, peak memory", *results], rows)


def show_cost(results):
    def cell(ratios):
        return f"{statistics.fmean(ratios):.3f} ({min(ratios):.2f}–{max(ratios):.2f})"

    print_table(
        ["", "By hand again", "apply", "Timed by apply itself"],
        [[n, cell(r["again"]), cell(r["apply"]), f"{r['own']:.2%}"] for n, r in results.items()],
    )


def show_rows(results):
    def cells(r):
        spread = f"{100 * min(r['parts']):.1f} to {100 * max(r['parts']):.1f}"
        return [
            *(f"{r['step']:.0f} ms", f"{r['padding']:.0%}", f"{100 * r['predicted']:.1f}"),
            f"{100 * r['saved']:.1f} ({spread})",
            ", ".join(f"{loss:.5f}" for loss in r["losses"]),
        ]

    headings = ["One step", "Padding", "Predicted, %", "Saved, %", "Loss: full, rows, control"]
    found = [[label, *cells(r)] for task in results.values() for label, r in task.items()]
    print_table(["", *headings], found)


#: Each part's two functions, and its usual tasks.
PARTS = {
    "prediction": (prediction, show_prediction, SHORT),
    "flags": (flags, show_flags, SHORT),
    "cost": (cost, show_cost, SHORT),
    "rows": (rows, show_rows, [*PADDED, "gpt"]),
}


def work(job):
    measure, folder, name = job
    file = folder / f"{measure.__name__}-{name}.json"
    if not file.exists():
        keep_freed_memory()
        torch.set_num_threads(1)
        warnings.filterwarnings("ignore", "The (max_skipped|min_gap) guard")
        file.write_text(json.dumps(measure(folder, name)))
    return json.loads(file.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--tasks", nargs="+", choices=TASKS)
    parser.add_argument("--jobs", type=int, default=1, help="processes, one for each core")
    parser.add_argument("--folder", type=Path, default=Path("build/perforation"))
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    measure, show, usual = PARTS[args.part]
    args.tasks = args.tasks or list(usual)
    with multiprocessing.get_context("spawn").Pool(args.jobs) as pool:
        pool.map(work, [(profile, args.folder, name) for name in args.tasks], chunksize=1)
        done = pool.map(work, [(measure, args.folder, name) for name in args.tasks], chunksize=1)
    show(dict(zip(args.tasks, done, strict=True)))


if __name__ == "__main__":
    main()
