"""Saves this release's files, which every later one must open: `python -m tests.releases.make`."""

import contextlib
import importlib.metadata
import json
import sqlite3
import sys
from pathlib import Path

import torch

import gradsift
from gradsift.policy.schema import to_data
from tests.releases import subject

RULES = [
    {"kind": "rows", "exclude": ["head"], "variance": 0.0},
    {"kind": "freeze", "layers": ["stem"], "after": "70%", "reason": "It has settled."},
    {"kind": "freeze", "layers": ["attention.out_proj"], "after": 16, "clear_flags": True},
    {"kind": "periodic", "layers": ["blocks.*.up"], "skip_every": 3, "fill": "stale", "until": 19},
    {"kind": "magnitude", "exclude": ["head"], "threshold": 0.5, "after": 0.25},
    {"kind": "fisher", "layers": ["attention"], "fraction": 0.2, "update_every": 3},
    {"kind": "branch_drop", "layers": ["blocks.2"], "rate": 0.4},
    {"kind": "highway", "layers": ["rnn"], "k": 4, "gamma": 0.0},
]


def make(folder):
    db = folder / "runs.db"
    policy = gradsift.Policy(
        format=1,
        seed=3,
        guards={"warmup": "10%", "ramp": 4, "min_gap": 2, "max_skipped": 0.9},
        rules=RULES,
        predicted={"time_saved": 0.1},
        source={"run": 1, "model": "Net"},
    )
    for name in ("policy.yaml", "policy.json"):
        policy.save(folder / name)

    model, optimizer = subject.start()
    with gradsift.profile(model, optimizer, db=db, name="watched", steps=30) as run:
        subject.train(model, optimizer, run, range(30))

    model, optimizer = subject.start()
    total = subject.TOTAL_STEPS
    with gradsift.apply(model, optimizer, policy, total_steps=total, db=db, name="applied") as run:
        subject.train(model, optimizer, run, range(subject.SAVED_AT))
        torch.save([part.state_dict() for part in (model, optimizer, run)], folder / "state.pt")
        subject.train(model, optimizer, run, range(subject.SAVED_AT, total))

    def train(steps, seed, attach):
        model, optimizer = subject.start(seed)
        with attach(model, optimizer) as run:
            return subject.train(model, optimizer, run, range(steps))

    gradsift.trial(train, policy, total_steps=total, metric="loss", seeds=1, db=db)
    with contextlib.closing(sqlite3.connect(db, isolation_level=None)) as connection:
        connection.execute("UPDATE runs SET host = 'somewhere'")
        connection.execute("VACUUM")
    expected = {
        "policy": to_data(policy),
        "resumed": subject.losses_and_skips(db, "applied"),
        "runs": subject.describe(db),
    }
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    folder = Path(__file__).parent / importlib.metadata.version("gradsift")
    if folder.exists():
        sys.exit(f"{folder} exists. A release's files never change: raise the version first.")
    folder.mkdir()
    torch.set_num_threads(1)
    make(folder)
