import contextlib
import sqlite3

import pytest
import torch
from torch import nn

import gradsift
from gradsift.dashboard.run_cache import RunCache
from gradsift.store import locate
from tests.dashboard.evidence.subject import BLOCKS, SPIKE, SPIKED, Subject


@pytest.fixture(scope="session")
def sick_db(tmp_path_factory):
    """One profile with long names, a spike, and a layer without a gradient in every block."""
    db = tmp_path_factory.mktemp("sick") / "sick.db"
    torch.manual_seed(0)
    model = Subject()
    optimizer = torch.optim.SGD(model.parameters(), 1e-2)
    with gradsift.profile(model, optimizer, db=db, steps=SPIKE + 6, probes=False):
        for step in range(SPIKE + 6):
            optimizer.zero_grad()
            model(torch.randn(32, 8)).square().mean().backward()
            model.get_submodule(f"{BLOCKS}.{SPIKED}").weight.grad *= 1e5 if step == SPIKE else 1
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    with contextlib.closing(sqlite3.connect(db)) as connection, connection:
        connection.execute(  # Steps of several seconds, of which 40% is the backward pass.
            "UPDATE steps SET wall_ms = 31234, overhead_ms = 1200, optimizer_ms = 1500, "
            "unplaced_ms = 100 + 0 * backward_ms, backward_ms = 12000 + 0 * backward_ms"
        )
    return db


@pytest.fixture
def cache(sick_db):
    return RunCache(locate(sick_db))
