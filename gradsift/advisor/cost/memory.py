"""The memory that a step's tensors take, and how much of it a policy would free."""

from __future__ import annotations

import numpy as np

from gradsift.advisor.cost.replay import simulate
from gradsift.policy import Policy
from gradsift.records import MEMORY, SAVED_ABOVE, Memory, RunData

_ANY_LENGTH, _FEW_STEPS = 10_000, 3


def step_memory(data: RunData) -> Memory | None:
    """That of the measured step with the highest peak."""
    rows = data.series[MEMORY].values
    return Memory(*map(int, rows[rows[:, -1].argmax()])) if len(rows) else None


def freed_bytes(data: RunData, policy: Policy) -> int:
    """The saved tensors that the policy's last steps no longer make.

    Those are the ones below the first layer whose `requires_grad` stays set.
    """
    memory, above = data.series[MEMORY], data.series[SAVED_ABOVE]
    if not policy.rules or not len(memory.steps):
        return 0
    sizes = np.nan_to_num(above.at(memory.steps[[memory.values[:, -1].argmax()]]).values[0])
    cleared = simulate(policy, data, _ANY_LENGTH, _FEW_STEPS).plans[-1].cleared
    learning, freed = data.model.learning_parameters(), 0.0
    for columns in data.model.columns_by_layer().values():
        if not learning.intersection(columns) <= cleared:
            break
        freed += sizes[columns].sum()
    return int(freed)
