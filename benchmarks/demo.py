"""The demo's loop on several seeds: the saving, beside its quality and the control's."""

import argparse
import tempfile
from pathlib import Path

from gradsift.demo.sequence import run_demo
from gradsift.demo.workload import FULL, HELD_OUT

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])

print("| Seed | Predicted saving | Measured saving | Baseline | Policy | Control |")
print("|---|---|---|---|---|---|")
for seed in parser.parse_args().seeds:
    with tempfile.TemporaryDirectory() as folder:
        found = run_demo(Path(folder) / "runs.db", FULL, lambda _, steps: range(steps), seed)
    savings = (f"{share:.1%}" for share in (found.predicted_saving, found.measured_saving))
    losses = (
        f"{run.metrics[HELD_OUT]:.3f}" for run in (found.baseline, found.policy, found.control)
    )
    print("|", " | ".join([str(seed), *savings, *losses]), "|", flush=True)
