"""DataLoader workers neither write nor hang."""

import subprocess
from pathlib import Path

import pytest

import gradsift
from gradsift.store import list_runs
from tests.forking import FORKED_PYTHON

# The run begins at the top level, which a spawned worker runs again.
SCRIPT = """
import sys
import torch
from torch.utils.data import DataLoader, Dataset
import gradsift

model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
run = gradsift.profile(model, optimizer)

class TrainsInTheWorker(Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        run.log(worker=1.0)
        if index == 5:
            run.close()
        return torch.ones(4)

if __name__ == "__main__":
    torch.set_num_threads(1)
    loader = DataLoader(TrainsInTheWorker(), num_workers=1, multiprocessing_context=sys.argv[1])
    for epoch in range(int(sys.argv[2])):
        for x in loader:
            model(x).sum().backward()
            optimizer.step()
            run.log(main=1.0)
"""


@pytest.mark.parametrize(("method", "epochs"), [("fork", 4), ("spawn", 1)])
def test_a_worker_that_trains_logs_and_closes_changes_nothing(method, epochs):
    Path("train.py").write_text(SCRIPT)
    command = [FORKED_PYTHON, "train.py", method, str(epochs)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0 and done.stderr.count("profiled") == 1, done.stderr
    [info] = list_runs(Path("gradsift.db").absolute())
    assert (info.status, info.steps) == ("finished", 6 * epochs)
    assert set(gradsift.load().frame("metrics").name) == {"main"}
