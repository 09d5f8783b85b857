"""Whether recommended policies beat a shorter run, in the way that gradsift is really used.

It profiles the first tenth of a run, recommends on default settings, and applies the policy to the
whole run. Results are kept in `--folder`, and work that is already there is not repeated. Needs the
`bench` extra.
"""

import argparse
import hashlib
import json
import math
import multiprocessing
import statistics
import tempfile
from pathlib import Path

import torch
from perforation import TURN, print_table
from tasks.long import FITTED, UNSEEN
from tasks.padded import PADDED_FINETUNE
from tasks.policies import PLAIN

import gradsift
from gradsift import advisor
from gradsift.advisor.comparison.outcomes import outcome
from gradsift.demo.turns import train_in_turns
from gradsift.demo.workload import HELD_OUT, keep_freed_memory

TASKS = FITTED | UNSEEN | PADDED_FINETUNE
# The learning rates were tuned, and the advisor was fitted, on the profiled seed.
PROFILED_SEED, SEEDS = 0, (1, 2, 3)


class Results:
    """Trains the runs of one task, unless their results are in the folder."""

    def __init__(self, folder, name):
        self._folder, self._name, self.task = folder, name, TASKS[name]

    def policy(self):
        """From a stored profile, but by the advisor as it is now."""
        self._kept(("profile", self.task.steps, self.task.lr), self._profile)
        return gradsift.recommend(self._db, total_steps=self.task.steps)

    def plain(self, steps, seed, lr):
        def train():
            training = self.task.build(steps, seed, lr)
            for _ in range(steps):
                training.step()
            return training.evaluate()[HELD_OUT]

        return self._kept(("plain", steps, seed, lr), train)

    def seed(self, policy, seed, timed, saved=None):
        """An untimed policy is taken to save what was predicted, so its baseline can be reused.

        If another seed's saving is given as `saved`, the full run is left out.
        """
        steps, lr = self.task.steps, self.task.lr
        worded = {"rules": {"__all__": {"reason"}}, "guards": {"reason"}}
        rules = policy.model_dump_json(include={"rules", "guards"}, exclude=worded)
        digest = hashlib.sha256(rules.encode()).hexdigest()[:8]
        key = ("timed" if timed else "untimed", digest, steps, seed, lr)
        found = self._kept(key, lambda: self._apply(policy, seed, timed))
        found |= {"full": self.plain(steps, seed, lr)} if saved is None else {"saved": saved}
        # In whole percent, so that a similar policy can reuse it. The rounding favours the control.
        fewer = math.ceil(steps * math.ceil(100 * (1 - found["saved"])) / 100)
        return found | {"control": self.plain(fewer, seed, lr)}

    @property
    def _db(self):
        return self._folder / f"{self._name}.db"

    def _profile(self):
        training, steps = self.task.new(self.task.steps, PROFILED_SEED), self.task.steps // 10
        with gradsift.profile(training.model, training.optimizer, db=self._db, steps=steps):
            for _ in range(steps):
                training.step()

    def _apply(self, policy, seed, timed):
        steps = self.task.steps
        policies = {"policy": policy} | ({"full": PLAIN} if timed else {})
        trainings = {name: self.task.new(steps, seed) for name in policies}
        with tempfile.TemporaryDirectory() as folder:
            db = Path(folder, "runs.db")
            applied, *full = train_in_turns(db, trainings, policies, range(steps), TURN)
        saved = policy.predicted.time_saved
        if timed:
            saved = advisor.compare(full, [applied]).measured_saving
            key = ("plain", steps, seed, self.task.lr)
            self._kept(key, lambda: outcome(full[0]).metrics[HELD_OUT])
        loss = outcome(applied).metrics[HELD_OUT]
        return {"saved": saved, "policy": loss, "notes": applied.info.notes}

    def _kept(self, key, work):
        file = self._folder / f"{self._name}-{'-'.join(map(str, key))}.json"
        if not file.exists():
            # Renamed when it is whole, so that a kill leaves no half result.
            partial = file.with_suffix(".partial")
            partial.write_text(json.dumps(work()))
            partial.replace(file)
        return json.loads(file.read_text())


def start_process():
    keep_freed_memory()
    torch.set_num_threads(1)


def spread(values, spec):
    deviation = f" ± {statistics.stdev(values):{spec.lstrip('+')}}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):{spec}}{deviation}"


def standing(gaps):
    """Level means within one standard deviation of the paired differences."""
    if len(gaps) < 2:
        return "unknown"
    mean = statistics.fmean(gaps)
    return "level" if abs(mean) <= statistics.stdev(gaps) else "ahead" if mean < 0 else "loses"


def row(policy, seeds):
    if not policy.rules:
        return ["no rules", *[""] * 6]
    gaps = [seed["policy"] - seed["control"] for seed in seeds]
    seeds = [seed for seed in seeds if "full" in seed]
    return [
        ", ".join(dict.fromkeys(rule.kind for rule in policy.rules)),
        f"{100 * policy.predicted.time_saved:.1f}",
        spread([100 * seed["saved"] for seed in seeds], ".1f"),
        f"{statistics.fmean(seed['full'] for seed in seeds):.3f}",
        spread([seed["policy"] - seed["full"] for seed in seeds], "+.4f"),
        spread(gaps, "+.4f"),
        standing(gaps),
    ]


def compare(pool, results, seeds, timed, one_full_run):
    policies = dict(zip(results, pool.map(Results.policy, results.values(), 1), strict=True))
    seeds, others = (seeds[:1], seeds[1:]) if one_full_run else (seeds, ())
    jobs = {
        name: [pool.apply_async(results[name].seed, (policy, seed, timed)) for seed in seeds]
        for name, policy in policies.items()
        if policy.rules
    }
    rows = []
    for name, policy in policies.items():
        done = [job.get() for job in jobs.get(name, ())]
        quick = [(policy, seed, False, one["saved"]) for one in done for seed in others]
        done += pool.starmap(results[name].seed, quick, 1)
        print(f"{name}: {policy.reason}", *{note for one in done for note in one["notes"]}, "\n")
        rows.append([name, *row(policy, done)])
    headings = ["", "Rules", "Predicted, %", "Saved, %" if timed else "Assumed, %", "Full run"]
    print_table([*headings, "Loss − full", "Loss − control", "Against the control"], rows)


def tune(pool, results):
    jobs = {
        name: [
            pool.apply_async(one.plain, (one.task.steps, PROFILED_SEED, factor * one.task.lr))
            for factor in (0.5, 1, 2)
        ]
        for name, one in results.items()
    }
    rows = [[name, *(f"{job.get():.4f}" for job in three)] for name, three in jobs.items()]
    print_table(["Held-out loss", "Half the rate", "The rate in use", "Twice the rate"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    parser.add_argument("--tune", action="store_true", help="check the learning rates instead")
    parser.add_argument("--untimed", action="store_true", help="trust the predicted saving")
    parser.add_argument("--one-full-run", action="store_true", help="time only the first seed")
    parser.add_argument("--jobs", type=int, default=1, help="processes, one for each core")
    parser.add_argument("--folder", type=Path, default=Path("build/advice"))
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    results = {name: Results(args.folder, name) for name in args.tasks}
    with multiprocessing.get_context("spawn").Pool(args.jobs, start_process) as pool:
        if args.tune:
            tune(pool, results)
        else:
            compare(pool, results, args.seeds, not args.untimed, args.one_full_run)


if __name__ == "__main__":
    main()
