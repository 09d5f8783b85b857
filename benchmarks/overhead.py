"""What watching a run costs, as its time over the bare loop's. Needs Linux and the `bench` extra.

Each watcher has its own process, and all share one core. They take turns of a few steps, and are
stopped in between, so a background thread or process can use only its own watcher's time.
"""

import argparse
import importlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from tasks.watchers import BARE, OURS, PEERS, WATCHERS
from tasks.workloads import DEMOS, WORKLOADS

from gradsift.demo.workload import keep_freed_memory
from gradsift.store import read_run

TURN = 5
BLOCKS = 5


def work(workload, watcher, steps):
    """The child's side: answer each line on stdin with the seconds that a turn took."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    keep_freed_memory()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    # Imports and the first steps' set-up are the same for a run of any length.
    importlib.import_module("gradsift.profiler")
    training = DEMOS[workload][0]() if workload in DEMOS else WORKLOADS[workload]()
    for _ in range(3):
        training.step()
    started = time.perf_counter()
    with WATCHERS[watcher](training, steps) as log:
        print(time.perf_counter() - started, file=answers)
        for first in range(0, steps, TURN):
            sys.stdin.readline()
            started = time.perf_counter()
            for step in range(first, first + TURN):
                log(step, training.step())
            print(time.perf_counter() - started, file=answers)
        sys.stdin.readline()


class Child:
    def __init__(self, workload, watcher, steps, folder):
        self.folder = Path(tempfile.mkdtemp(dir=folder))
        self.process = subprocess.Popen(
            [sys.executable, __file__, "--steps", str(steps), "--child", workload, watcher],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=self.folder,
            start_new_session=True,
        )
        self.turns = steps // TURN
        self.attach_s = self._answer()
        self.seconds = []

    def take_turn(self):
        os.killpg(self.process.pid, signal.SIGCONT)
        print(file=self.process.stdin, flush=True)
        self.seconds.append(self._answer())

    def end(self):
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def reported_s(self):
        """What a profile says that it cost. Its own ratio would count its stops as steps."""
        if not (db := self.folder / "gradsift.db").exists():
            return None
        data = read_run(db)
        return (sum(step.overhead_ms for step in data.steps) + data.info.writer_ms) / 1e3

    def _answer(self):
        seconds = float(self.process.stdout.readline())
        os.killpg(self.process.pid, signal.SIGSTOP)
        return seconds


def measure(workload, lengths):
    children = {}
    order = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        try:
            for watcher, steps in lengths.items():
                children[watcher] = Child(workload, watcher, steps, folder)
            for turn in range(children[BARE].turns):
                for watcher in order.permutation(list(children)):
                    if turn < children[watcher].turns:
                        children[watcher].take_turn()
        finally:
            for child in children.values():
                child.end()
        reported = {watcher: child.reported_s() for watcher, child in children.items()}
    plain = np.array(children.pop(BARE).seconds)
    print(f"\n{workload}: a bare step takes {1e3 * plain.mean() / TURN:.1f} ms")
    for watcher, child in children.items():
        theirs, same = np.array(child.seconds), plain[: child.turns]
        # The peers run for fewer steps, so their start-up would weigh too much.
        ratio = (theirs.sum() + child.attach_s * (watcher in OURS)) / same.sum()
        blocks = [
            a.sum() / b.sum()
            for a, b in zip(*(np.array_split(x, BLOCKS) for x in (theirs, same)), strict=True)
        ]
        spread = f"({min(blocks):.2f}–{max(blocks):.2f})"
        if reported[watcher] is not None:
            spread += f", by its own report {1 + reported[watcher] / same.sum():.3f}"
        print(f"  {watcher:24} {ratio:.3f} {spread}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=[*WORKLOADS, *DEMOS])
    parser.add_argument("--steps", type=int, default=1000, help="A demo has its own number.")
    parser.add_argument("--ours", nargs="+", choices=OURS, default=[*OURS])
    parser.add_argument(
        "--peer-steps", type=int, default=50, help="They cost the same at every step."
    )
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        work(*options.child, options.steps)
        return
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    for workload in options.workloads:
        steps = DEMOS[workload][1] if workload in DEMOS else options.steps
        lengths = dict.fromkeys([BARE, *options.ours], steps)
        if options.peer_steps and workload not in DEMOS:
            lengths |= dict.fromkeys(PEERS, min(steps, options.peer_steps))
        measure(workload, lengths)


if __name__ == "__main__":
    main()
