"""Checks gradsift on your GPU, in a few minutes and with no download, and writes one file.

It runs the device tests, and then three benchmarks. Each part has a process and a time limit of
its own, so one that crashes is reported, and the rest still run.
"""

import argparse
import copy
import dataclasses
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from highway import spread
from tasks.policies import PLAIN, bottom_half

import gradsift
from gradsift import advisor
from gradsift.advisor.comparison.outcomes import outcome
from gradsift.advisor.comparison.runs import control_steps
from gradsift.advisor.cost.pricing import predict
from gradsift.advisor.cost.reliability import is_host_bound
from gradsift.attach.device.backends import backend_of
from gradsift.demo.text import Text, python_reference
from gradsift.demo.turns import train_in_turns
from gradsift.demo.workload import HELD_OUT, Recipe, Training
from gradsift.store import read_run

ROOT = Path(__file__).parent.parent
LARGE = Recipe(0, 0, width=512, context=256, lr=6e-4, depth=6, batch=32)
SMALL = Recipe(0, 0, width=64, context=32, lr=3e-3, depth=6, batch=8)
# Together they stay under eight minutes.
LIMITS_S = {"tests": 120, "overhead": 90, "saving": 180, "gru": 80}
PARTS_OF_A_RUN = 5


class Bench:
    """Makes training runs on the device. A slow device gets fewer steps, to fit its time."""

    def __init__(self, device, db):
        self.device, self.db = torch.device(device), db
        text = python_reference()
        self._text = Text(text.train.to(device), text.held_out.to(device), text.vocabulary)

    def training(self, recipe, steps, seed=0, weights=None):
        training = Training(recipe, self._text, steps, seed)
        training.model.to(self.device)
        if weights is not None:
            training.model.load_state_dict(weights)
        return training

    def seconds(self, training, steps):
        backend_of(self.device).synchronize()
        started = time.perf_counter()
        for _ in range(steps):
            training.step()
        backend_of(self.device).synchronize()
        return time.perf_counter() - started

    def steps_in(self, seconds, recipe, most):
        training = self.training(recipe, 100)
        self.seconds(training, 3)
        return max(25, min(most, int(5 * seconds / self.seconds(training, 5))))


def overhead(bench, recipe):
    """The bare loop is timed before and after, which shows drift and anything left attached."""
    part = bench.steps_in(12, recipe, 1000) // PARTS_OF_A_RUN
    bare, watched = (bench.training(recipe, 2 * PARTS_OF_A_RUN * part) for _ in range(2))
    bench.seconds(bare, 3)
    before = [bench.seconds(bare, part // 2) / (part // 2) for _ in range(PARTS_OF_A_RUN)]
    started = time.perf_counter()
    with gradsift.profile(watched.model, watched.optimizer, db=bench.db) as run:
        bench.seconds(watched, PARTS_OF_A_RUN * part)
    profiled = (time.perf_counter() - started) / (PARTS_OF_A_RUN * part)
    after = [bench.seconds(bare, part // 2) / (part // 2) for _ in range(PARTS_OF_A_RUN)]
    data, step = read_run(bench.db, run.id), statistics.fmean(before)
    print(f"- A bare step takes {spread([1e3 * one for one in before])} ms.")
    print(f"- A profile of {data.info.steps} steps takes {profiled / step:.3f} times as long.")
    print(f"- Afterwards, a bare step takes {spread([one / step for one in after], '.3f')} times.")
    print(f"- The host is the limit: {is_host_bound(data)}. Kernel rows: {len(data.kernels)}.")
    print(*(f"- Note: {note}" for note in data.info.notes), sep="\n")


def saving(bench, recipe):
    """Trains a GPT, and then fine-tunes it at a tenth of the rate, with its bottom half frozen."""
    steps = bench.steps_in(6, recipe, 300)
    first = bench.training(recipe, steps)
    bench.seconds(first, steps)
    weights = copy.deepcopy(first.model.state_dict())
    recipe = dataclasses.replace(recipe, lr=recipe.lr / 10)
    watched = bench.training(recipe, steps, weights=weights)
    with gradsift.profile(watched.model, watched.optimizer, db=bench.db) as run:
        bench.seconds(watched, min(steps, 100))
    data = read_run(bench.db, run.id)
    policies = {"full": PLAIN, "policy": bottom_half(data)}
    saved, losses = [], {"full": [], "policy": [], "control": []}
    for seed in (1, 2, 3):
        trainings = {name: bench.training(recipe, steps, seed, weights) for name in policies}
        runs = train_in_turns(bench.db, trainings, policies, range(steps))
        saved.append(100 * advisor.compare(runs[:1], runs[1:]).measured_saving)
        fewer = control_steps(runs[:1], runs[1:], steps)
        control = bench.training(recipe, fewer, seed, weights)
        bench.seconds(control, fewer)
        finals = [*(outcome(one).metrics for one in runs), control.evaluate()]
        for found, final in zip(losses.values(), finals, strict=True):
            found.append(final[HELD_OUT])
    print(f"- The predicted saving is {100 * predict(policies['policy'], data, steps):.1f}%.")
    print(f"- The measured saving is {spread(saved, '.1f')}%, over three seeds of {steps} steps.")
    for name, found in losses.items():
        print(f"- The held-out loss of the {name} run is {spread(found, '.3f')}.")
    print(f"- The host is the limit: {is_host_bound(data)}.")


BENCHMARKS = {"overhead": overhead, "saving": saving}
RECIPES = {"large": LARGE, "small": SMALL}


def parts(device):
    """The title, the arguments for Python, and the time limit of each."""
    tests = ["-m", "pytest", "-q", "--tb=short", "tests/devices/test_any_accelerator.py"]
    yield "Tests", [*tests, "tests/devices/test_cuda.py"], LIMITS_S["tests"]
    for name, benchmark in BENCHMARKS.items():
        for size in RECIPES:
            arguments = [__file__, "--device", device, "--only", name, size]
            title = f"The {name} on a {size} GPT\n\n{benchmark.__doc__}"
            yield title, arguments, LIMITS_S[name] / len(RECIPES)
    gru = ["benchmarks/highway.py", "speed", "--device", device, "--shapes", "2", "3"]
    yield "The GRU: times as fast as torch's own", [*gru, "--rounds", "9"], LIMITS_S["gru"]


def run_part(arguments, limit_s):
    """Whether it worked, and what it printed."""
    try:
        done = subprocess.run(
            [sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, timeout=limit_s
        )
    except subprocess.TimeoutExpired as late:
        return False, f"{(late.stdout or b'').decode()}\nIt was stopped after {limit_s:.0f} s."
    if done.returncode:
        return False, f"{done.stdout}\n{done.stderr}\nIt failed with exit code {done.returncode}."
    return True, done.stdout


def check(device, file):
    lines = [
        f"# gradsift {gradsift.__version__} on {backend_of(torch.device(device)).name()}",
        f"torch {torch.__version__}, CUDA {torch.version.cuda}, Python "
        f"{platform.python_version()}, {platform.platform()}",
    ]
    failures = 0
    for title, arguments, limit_s in parts(device):
        print(title.splitlines()[0], "...", flush=True)
        worked, output = run_part(arguments, limit_s)
        failures += not worked
        lines += [f"## {title}", output.strip()]
        file.write_text("\n\n".join(lines) + "\n", "utf-8")
    print(f"The results are in {file}. Parts that failed: {failures}.")
    return bool(failures)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cuda or xpu")
    parser.add_argument("--output", type=Path, default=Path("gpu-check.md"))
    parser.add_argument("--only", nargs=2, metavar=("overhead|saving", "large|small"))
    args = parser.parse_args()
    if not torch.get_device_module(args.device).is_available():
        sys.exit(
            f"torch {torch.__version__} finds no {args.device} device. Run this on a machine that "
            "has one, with a build of torch for it."
        )
    if args.only is None:
        sys.exit(check(args.device, args.output))
    with tempfile.TemporaryDirectory() as folder:
        BENCHMARKS[args.only[0]](Bench(args.device, Path(folder, "runs.db")), RECIPES[args.only[1]])


if __name__ == "__main__":
    main()
