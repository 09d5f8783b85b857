"""What is left of a profile whose process gets `kill -9`, at seeded moments. Linux only.

A kill at a random time seldom meets a transaction, so two moments in three are aimed at one: at
the making of the database, or at a later commit. It exits with 1 if any promise is broken.
"""

import argparse
import contextlib
import itertools
import os
import random
import signal
import sqlite3
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import NamedTuple

import sqlalchemy as sa
import torch
from torch import nn

import gradsift
from gradsift.store import read_run, run_versions

PROMISED_S = 2.0
LATEST_S = 4.0


class Moment(NamedTuple):
    kind: str
    after_s: float
    #: The kill comes after this many more SQL statements. None for a kill from outside.
    statements: int | None


def moments(count, seed):
    draw = random.Random(seed)
    kinds = itertools.cycle(["any time", "in a commit", "at the start"])
    for kind in itertools.islice(kinds, count):
        if kind == "at the start":
            yield Moment(kind, 0.0, draw.randrange(40))
        else:
            statements = None if kind == "any time" else draw.randrange(8)
            yield Moment(kind, draw.uniform(0, LATEST_S), statements)


def train(db, steps, after_step=lambda: None):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with gradsift.profile(model, optimizer, db=db, steps=steps + 1, detail="full") as run:
        for _ in range(steps):
            optimizer.zero_grad()
            loss = model(torch.randn(4, 8)).square().mean()
            loss.backward()
            optimizer.step()
            run.log(loss=loss)
            after_step()


def be_killed(moment, db, started):
    """The child's side. It notes when each step ended, in a file of its own."""
    ends = db.with_suffix(".ends").open("w", buffering=1)
    seen = itertools.count()

    def after_statement(*_):
        if time.monotonic() >= started + moment.after_s and next(seen) == moment.statements:
            db.with_suffix(".killed").write_text(str(time.monotonic()))
            os.kill(os.getpid(), signal.SIGKILL)

    def after_step():
        print(time.monotonic(), file=ends)
        time.sleep(0.02)

    sa.event.listen(sa.Engine, "after_cursor_execute", after_statement)
    train(db, 3000, after_step)


def kill_all(batch, folder):
    """Leaves the children uncollected, as a scheduler may for a while."""
    children, started = [], time.monotonic()
    for number, moment in batch:
        db = folder / f"{number}.db"
        if (pid := os.fork()) == 0:
            try:
                be_killed(moment, db, started)
            except BaseException:
                traceback.print_exc()
            os._exit(1)
        children.append((moment, db, pid))
    for moment, db, pid in sorted(children, key=lambda child: child[0].after_s):
        if moment.statements is None:
            time.sleep(max(0.0, started + moment.after_s - time.monotonic()))
            os.kill(pid, signal.SIGKILL)
            db.with_suffix(".killed").write_text(str(time.monotonic()))
    for _, _, pid in children:
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    return children


def examine(db):
    """The steps that were kept, the age of the oldest one that was not, and the broken promises."""
    killed = float(db.with_suffix(".killed").read_text())
    noted = db.with_suffix(".ends")
    ends = [float(line) for line in noted.read_text().split()] if noted.exists() else []
    kept, promises = 0, {}
    # gradsift reads first, as any other connection would tidy the file up for it.
    for info in run_versions(db):
        data, kept = read_run(db), info.steps
        steps = list(range(kept))
        parts = [data.series[name] for name in ("grad_norm", "weight_norm", "update_ratio")]
        logged = [metric.step for metric in data.metrics]
        promises["the run is lost"] = info.status == "lost"
        promises["steps are whole"] = (
            [step.step for step in data.steps] == steps
            and all(part.steps.tolist() == steps and part.measured.all() for part in parts)
            and logged in (steps, steps[:-1])
        )
    age = killed - ends[kept] if kept < len(ends) else 0.0
    promises[f"no lost step is {PROMISED_S:.0f} s old"] = age <= PROMISED_S
    with contextlib.closing(sqlite3.connect(db)) as connection:
        verdict = connection.execute("PRAGMA integrity_check").fetchall()
    promises["integrity_check passes"] = verdict == [("ok",)]
    quietly_train(db)
    promises["the next run is stored"] = read_run(db).info.steps == 2
    return kept, age, [promise for promise, held in promises.items() if not held]


def quietly_train(db):
    with contextlib.redirect_stderr(None), contextlib.redirect_stdout(None):
        train(db, 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--moments", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--at-once", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    todo = list(enumerate(moments(options.moments, options.seed)))
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        # The children are forked from here, with every library loaded.
        quietly_train(Path(folder) / "first.db")
        for first in range(0, len(todo), options.at_once):
            for moment, db, pid in kill_all(todo[first : first + options.at_once], Path(folder)):
                kept, age, broken = examine(db)
                os.waitpid(pid, 0)
                results.setdefault(moment.kind, []).append((kept, age, bool(broken)))
                for promise in broken:
                    print(f"{moment}: not so that {promise}", flush=True)
    for kind, found in results.items():
        kept, ages, failed = zip(*found, strict=True)
        print(
            f"{kind}: {len(found)} kills, {sum(failed)} broke a promise, {sum(kept)} steps kept, "
            f"the oldest lost step was {max(ages):.2f} s old"
        )
    sys.exit(any(failed for found in results.values() for *_, failed in found))


if __name__ == "__main__":
    main()
