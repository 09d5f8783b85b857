"""Whether the report names planted faults, and says nothing bad of healthy runs.

Each fault is planted in each architecture, at a layer and a step that are drawn from the seed.
Needs the `bench` extra.
"""

import argparse
import contextlib
import functools
import io
import multiprocessing
import random
import tempfile
import warnings
from pathlib import Path

import torch
from diagnosed.faults import FAULTS
from diagnosed.healthy import HEALTHY
from diagnosed.loop import ARCHITECTURES, Loop
from perforation import print_table

import gradsift
from gradsift.advisor.findings import diagnose
from gradsift.store import read_run

STEPS = 90
#: These say where time goes, which every run has to say. All others say that something is wrong.
ABOUT_TIME = {
    *("costly_backward", "input_bound", "host_bound", "slow_optimizer", "page_faults"),
    *("idle_branches", "padding"),
}


def findings(loop):
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Detected call of `lr_scheduler")
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        db = Path(folder, "runs.db")
        loop.train(functools.partial(gradsift.profile, db=db))
        return [one for one in diagnose(read_run(db)) if one.kind not in ABOUT_TIME]


def brief(found):
    return "; ".join(f"{one.kind} {list(one.layers[:2])} at {one.first_step}" for one in found)


def faulty(title, architecture, seed):
    """Whether the first finding is right, and how many findings there are."""
    loop = Loop(architecture, seed, STEPS)
    expected = FAULTS[title][0](loop, random.Random(f"{title} {architecture} {seed}"))
    found = findings(loop)
    right = (
        bool(found)
        and found[0].kind in expected.kinds
        and expected.layer in (None, *found[0].layers[:1])
        and expected.step in (None, found[0].first_step)
    )
    if not right or len(found) > 1:
        word = "Several" if right else "Missed"
        print(f"{word}: {title}, {architecture}. {expected} Found: {brief(found)}", flush=True)
    return right, len(found)


def sound(title, seed):
    if found := findings(HEALTHY[title](seed)):
        print(f"False alarm: {title}. {brief(found)}", flush=True)
    return bool(found)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="the checks were tuned on seed 0")
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the runs' titles")
    parser.add_argument("--jobs", type=int, default=1, help="processes, one for each core")
    args = parser.parse_args()

    def chosen(titles):
        return [title for title in titles if any(part in title for part in args.only)]

    with multiprocessing.get_context("spawn").Pool(args.jobs) as pool:
        planted = {
            title: [
                pool.apply_async(faulty, (title, architecture, args.seed))
                for architecture in FAULTS[title][1] or ARCHITECTURES
            ]
            for title in chosen(FAULTS)
        }
        well = {title: pool.apply_async(sound, (title, args.seed)) for title in chosen(HEALTHY)}
        results = {title: [job.get() for job in jobs] for title, jobs in planted.items()}
        alarms = [title for title, job in well.items() if job.get()]
    results["All"] = [one for runs in results.values() for one in runs]
    rows = [
        [title, len(runs), sum(right for right, _ in runs), sum(count == 1 for _, count in runs)]
        for title, runs in results.items()
    ]
    headings = ["Fault", "Runs", "The first finding is right", "It is the only one"]
    print_table(headings, [[*map(str, row)] for row in rows])
    print(f"Healthy runs with a false alarm: {len(alarms)} of {len(well)}.")


if __name__ == "__main__":
    main()
