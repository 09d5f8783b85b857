"""Samples the rows of a weight gradient without bias, within a budget of added variance.

The gradient is a sum of one outer product for each row. A row that is kept with probability `p`
and weighted by `1 / p` adds a variance of `(1 / p - 1)` times that product's squared norm.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from gradsift.attach.graph.zero_rows import FEWEST_ZERO_ROWS
from gradsift.perforate.mechanisms.rows.products import to_device
from gradsift.records import Floats, Integers

# Random directions from which the minibatch's own variance is estimated.
_DIRECTIONS = 8


def sample_rows(
    gradient: Tensor, inputs: Tensor, examples: Integers, share: float, random: np.random.Generator
) -> tuple[Integers, Floats] | None:
    """The rows that are drawn, and their weights. None if that would keep nearly all of them.

    `examples` has the example that each of the first rows belongs to. Any later rows are zero,
    unless something is not finite. On an accelerator this waits once.
    """
    present, examples = np.unique(examples, return_inverse=True)
    if len(present) < 2:
        return None
    # Sums of the examples' gradients, with signs that cancel their mean, show their variance.
    signs = random.choice([-1.0, 1.0], (len(present), _DIRECTIONS))
    signs = (signs - signs.mean(axis=0))[examples]
    directions = random.choice([-1.0, 1.0], (inputs.shape[1], _DIRECTIONS))
    wide = torch.promote_types(gradient.dtype, torch.float32)
    gradient, inputs = gradient.to(wide), inputs.to(wide)
    signs_, directions_ = (
        to_device(one.astype(np.float32), inputs).to(wide) for one in (signs, directions)
    )
    count = len(examples)
    spread = (inputs[:count].mm(directions_) * signs_).t().mm(gradient[:count]).norm()
    sizes = gradient.norm(dim=1) * inputs.norm(dim=1)
    found = torch.cat([sizes, spread[None]]).cpu().numpy().astype(float)
    if not np.isfinite(found).all():
        return None
    own = found[-1] ** 2 / _DIRECTIONS * len(present) / (len(present) - 1)
    chances = probabilities(found[:count], share * own)
    if chances.mean() > 1 - FEWEST_ZERO_ROWS:
        return None
    drawn = np.flatnonzero(random.random(len(chances)) < chances)
    return drawn, 1 / chances[drawn]


def probabilities(sizes: Floats, variance: float) -> Floats:
    """Those that keep the fewest rows for this added variance: in proportion to size, up to 1."""
    ordered = np.sort(sizes[sizes > 0])
    if not len(ordered):
        return np.ones(len(sizes))
    # The size from which a row is always kept, if only the first so many are under it.
    limits = (variance + np.cumsum(ordered**2)) / np.cumsum(ordered)
    limit = limits[np.argmax(limits <= np.append(ordered[1:], np.inf))]
    # A size of 0 may have underflowed, and leaving that row out would be a bias.
    return np.where(sizes > 0, np.minimum(1.0, sizes / limit), 1.0)
