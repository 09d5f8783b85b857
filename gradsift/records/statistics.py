"""Constants of the stored series. `gradsift.statistics` defines those of each parameter."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

#: The decay of "grad_norm_ema", and of the average that the `magnitude` rule goes by.
NORM_DECAY = 0.99
#: Series with one column for each of `Model.modules`.
TIMINGS = ("forward_ms", "backward_ms", "input_grad_ms", "weight_grad_ms", "optimizer_ms")
#: Likewise: the share of the rows of a linear layer's gradient that are all zero.
ZERO_ROWS = "zero_rows"
HEADS = ("mean_cosine", "max_cosine")
#: Likewise, the columns of the `activations` table.
ACTIVATIONS = ("mean", "std", "abs_max", "zero_share", "dead_share", "saved_bytes")
#: Likewise: the dead units of the ReLU that follows a layer, the saturated results of a tanh or a
#: sigmoid there, and a float16 output's largest magnitude. All are shares.
DEAD_AFTER, SATURATED_AFTER, FP16_RANGE = "dead_after", "saturated_after", "fp16_range"
#: For each parameter: the saved bytes that go once it and all before it need no gradient.
SAVED_ABOVE = "saved_above"
#: A series with a column for each field of `Memory`.
MEMORY = "memory"
#: With several optimizers, a series with the milliseconds of each one's update.
UPDATE_TIMES = "update_ms"
#: A series with one column: the number that `backward()` was last called on in each step.
LOSS = "backward_loss"
#: Another, in applied runs: the milliseconds from a step's first module call to `backward()`.
FORWARD_PASS = "forward_pass_ms"
#: The series "histogram" has these bins for each parameter in turn. A bin includes its upper edge,
#: so the first holds the zeros. The edges are part of the stored format.
MAGNITUDE_EDGES = np.array([0.0, 0.0, *(float(f"1e{power}") for power in range(-20, 7)), np.inf])
MAGNITUDE_BINS = len(MAGNITUDE_EDGES) - 1


@dataclass(frozen=True)
class Memory:
    """The bytes of one step's tensors."""

    weights: int
    gradients: int
    #: The optimizers' state.
    optimizers: int
    #: What the forward pass saves for the backward pass.
    saved: int
    #: The most of these that exist at one time.
    peak: int
