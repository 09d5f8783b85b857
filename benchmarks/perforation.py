"""What the recommended policies save, and whether they beat training less. Needs the `bench` extra.

Each run has one thread. Runs whose times are compared take turns of a few steps. Results are kept
in `--folder`, and work that is already there is not repeated.
"""

import argparse
import json
import multiprocessing
import statistics
import time
import warnings
from pathlib import Path

import numpy as np
import rivals
import torch
from rivals import PLAIN
from tasks import TASKS

import gradsift
from gradsift import advisor
from gradsift.advisor.comparison.outcomes import outcome
from gradsift.advisor.comparison.runs import control_steps
from gradsift.advisor.cost.pricing import predict
from gradsift.demo.turns import train_in_turns
from gradsift.demo.workload import HELD_OUT, keep_freed_memory
from gradsift.store import read_run

# The advisor was developed on seeds 0 to 4.
PROFILED_SEED, SEEDS = 0, (5, 6, 7)
# A plain run serves as the control of any policy whose time it matches this closely.
SAME_TIME = 0.02
TURN = 5


def train(db, task, steps, seed, policies, evaluate=True):
    trainings = {name: task.new(steps, seed) for name in policies}
    for training in () if evaluate else trainings.values():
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
    gradsift.recommend(folder / f"{name}.db", total_steps=task.steps).save(folder / f"{name}.yaml")
    return {}


def recommended(folder, name, steps):
    db = folder / f"{name}.db"
    return read_run(db, prefer="profile"), gradsift.recommend(db, total_steps=steps)


def tune(folder, name):
    task, found = TASKS[name], {}
    for lr in (task.lr / 2, task.lr, task.lr * 2):
        runs = train(folder / "tune.db", task._replace(lr=lr), task.steps, 0, {"plain": PLAIN})
        found[f"{lr:g}"] = outcome(runs["plain"]).metrics[HELD_OUT]
    return found


def quality(folder, name, seed, times=1):
    task, db = TASKS[name], folder / f"{name}-{seed}-{times}.db"
    steps = times * task.steps
    profiled, ours = recommended(folder, name, steps)
    policies = {"baseline": PLAIN, "recommended": ours}
    if times == 1 and seed == SEEDS[0]:
        policies["the article's recipe"] = rivals.article()
        policies["bottom half frozen"] = rivals.bottom_half(profiled)
        if ours.rules:
            policies["random layers"] = rivals.random_layers(profiled, ours, steps, seed)
    runs = train(db, task, steps, seed, policies)
    baseline = runs.pop("baseline")
    plain, found = {steps: outcome(baseline)}, {}
    for label, run in runs.items():
        fewer = control_steps([baseline], [run], steps)
        near = min(plain, key=lambda length: abs(length - fewer))
        if abs(near - fewer) > SAME_TIME * steps or (label == "recommended" and near != fewer):
            near = fewer
            plain[near] = outcome(train(db, task, fewer, seed, {"control": PLAIN})["control"])
        found[label] = {
            "predicted": predict(policies[label], profiled, steps),
            "measured": advisor.compare([baseline], [run]).measured_saving,
            "seconds": plain[steps].seconds,
            "baseline": plain[steps].metrics,
            "policy": outcome(run).metrics,
            "control": plain[near].metrics,
            "notes": run.info.notes,
        }
    return found


def long(folder, name, seed):
    return quality(folder, name, seed, times=3)


def prediction(folder, name):
    task = TASKS[name]
    steps = max(75, task.steps // 4)
    profiled, ours = recommended(folder, name, steps)
    policies = {"recommended": ours, **rivals.assorted(profiled)}
    db = folder / f"{name}-prediction.db"
    runs = train(db, task, steps, SEEDS[0], {"baseline": PLAIN, **policies}, evaluate=False)
    return {
        label: {
            "predicted": predict(policy, profiled, steps),
            "measured": advisor.compare([runs["baseline"]], [runs[label]]).measured_saving,
        }
        for label, policy in policies.items()
    }


def peak_bytes(db, task, policy, steps):
    """The most tensor memory that the policy's last step adds to what was held before it."""
    training = task.new(steps, SEEDS[0])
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
    profiled, ours = recommended(folder, name, steps)
    policies = {"baseline": PLAIN}
    for label, policy in {"recommended": ours, "bottom half": rivals.bottom_half(profiled)}.items():
        for cleared in (True, False):
            rules = [
                rule.model_copy(update={"clear_flags": cleared}) if rule.kind == "freeze" else rule
                for rule in policy.rules
            ]
            key = f"{label}, flags {'cleared' if cleared else 'kept'}"
            policies[key] = policy.model_copy(update={"rules": tuple(rules)})
    db = folder / f"{name}-flags.db"
    runs = train(db, task, steps, SEEDS[0], policies, evaluate=False)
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
    profiled, _ = recommended(folder, name, steps)
    [freeze] = rivals.bottom_half(profiled).rules
    last = profiled.model.branches[-1].name
    rules = [freeze, {"kind": "branch_drop", "layers": [last], "rate": 1}]
    policy = gradsift.Policy(format=1, rules=rules, guards={"warmup": 0, "ramp": 0})
    trainings = [task.new(steps + TURN, SEEDS[0]) for _ in range(3)]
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


def spread(values, spec):
    deviation = f" ± {statistics.stdev(values):{spec.lstrip('+')}}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):{spec}}{deviation}"


def print_table(headings, rows):
    for row in (headings, ["---"] * len(headings), *rows):
        print("|", " | ".join(row), "|")
    print()


def quality_row(seeds):
    def against(other, metric):
        return [seed["policy"][metric] - seed[other][metric] for seed in seeds]

    accuracy = "accuracy" in seeds[0]["policy"]
    return [
        f"{statistics.fmean(100 * seed['predicted'] for seed in seeds):.1f}",
        spread([100 * seed["measured"] for seed in seeds], ".1f"),
        spread(against("baseline", HELD_OUT), "+.3f"),
        spread(against("control", HELD_OUT), "+.3f"),
        f"{sum(gap < 0 for gap in against('control', HELD_OUT))} of {len(seeds)}",
        *(
            spread(against(o, "accuracy"), "+.1f") if accuracy else ""
            for o in ("baseline", "control")
        ),
    ]


def show_quality(results):
    rows = []
    for name, seeds in results.items():
        first = [seed["recommended"] for seed in seeds]
        full = {
            key: statistics.fmean(seed["baseline"][key] for seed in first)
            for key in first[0]["baseline"].keys() - {"loss"}
        }
        print(name, f"{statistics.fmean(seed['seconds'] for seed in first):.0f} s", full)
        for label in seeds[0]:
            rows.append([name, label, *quality_row([s[label] for s in seeds if label in s])])
    headings = ["", "Policy", "Predicted, %", "Saved, %", "Loss − full", "Loss − control"]
    print_table([*headings, "Beats control", "Accuracy − full", "Accuracy − control"], rows)


def show_prediction(results):
    rows = [
        [
            label,
            *(
                f"{100 * r[label]['predicted']:.1f} / {100 * r[label]['measured']:.1f}"
                for [r] in results.values()
            ),
        ]
        for label in next(iter(results.values()))[0]
    ]
    print_table(["Predicted / measured, %", *results], rows)
    errors = [abs(p["predicted"] - p["measured"]) for [r] in results.values() for p in r.values()]
    print(f"Within 3 points: {sum(error <= 0.03 for error in errors)} of {len(errors)}.")
    print(f"Mean error {100 * statistics.fmean(errors):.1f}, largest {100 * max(errors):.1f}.")


def show_flags(results):
    rows = [
        [
            label,
            *(
                f"{r[label]['saved']:.1%}, {r[label]['peak'] / 1e6:.1f} MB"
                for [r] in results.values()
            ),
        ]
        for label in next(iter(results.values()))[0]
    ]
    print_table(["Time saved, peak memory", *results], rows)


def show_cost(results):
    def cell(ratios):
        return f"{statistics.fmean(ratios):.3f} ({min(ratios):.2f}–{max(ratios):.2f})"

    print_table(
        ["", "By hand again", "apply", "Timed by apply itself"],
        [[n, cell(r["again"]), cell(r["apply"]), f"{r['own']:.2%}"] for n, [r] in results.items()],
    )


PARTS = {
    "tune": (tune, print),
    "quality": (quality, show_quality),
    "long": (long, show_quality),
    "prediction": (prediction, show_prediction),
    "flags": (flags, show_flags),
    "cost": (cost, show_cost),
}


def work(job):
    measure, folder, *arguments = job
    file = folder / f"{measure.__name__}-{'-'.join(map(str, arguments))}.json"
    if not file.exists():
        keep_freed_memory()
        torch.set_num_threads(1)
        warnings.filterwarnings("ignore", "The (max_skipped|min_gap) guard")
        file.write_text(json.dumps(measure(folder, *arguments)))
    return json.loads(file.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    parser.add_argument("--jobs", type=int, default=1, help="processes, one for each core")
    parser.add_argument("--folder", type=Path, default=Path("build/perforation"))
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    measure, show = PARTS[args.part]
    seeds = [(seed,) for seed in args.seeds] if measure in (quality, long) else [()]
    jobs = [(measure, args.folder, name, *seed) for seed in seeds for name in args.tasks]
    with multiprocessing.get_context("spawn").Pool(args.jobs) as pool:
        if measure is not tune:
            pool.map(work, [(profile, args.folder, name) for name in args.tasks], chunksize=1)
        done = pool.map(work, jobs, chunksize=1)
    show({name: done[n :: len(args.tasks)] for n, name in enumerate(args.tasks)})


if __name__ == "__main__":
    main()
