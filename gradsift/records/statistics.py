"""Constants of the stored series. `gradsift.statistics` defines those of each parameter."""

from __future__ import annotations

import numpy as np

#: The decay of "grad_norm_ema", and of the average that the `magnitude` rule goes by.
NORM_DECAY = 0.99
#: Series with one column for each of `Model.modules`.
TIMINGS = ("forward_ms", "backward_ms", "input_grad_ms", "weight_grad_ms", "optimizer_ms")
HEADS = ("mean_cosine", "max_cosine")
#: A series with one column: the number that `backward()` was last called on in each step.
LOSS = "backward_loss"
#: Another, in applied runs: the milliseconds from a step's first module call to `backward()`.
FORWARD_PASS = "forward_pass_ms"
#: The series "histogram" has these bins for each parameter in turn. A bin includes its upper edge,
#: so the first holds the zeros. The edges are part of the stored format.
MAGNITUDE_EDGES = np.array([0.0, 0.0, *(float(f"1e{power}") for power in range(-20, 7)), np.inf])
MAGNITUDE_BINS = len(MAGNITUDE_EDGES) - 1
