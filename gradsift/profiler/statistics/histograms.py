"""Histograms of the magnitudes of a gradient's elements."""

from __future__ import annotations

import numpy as np

from gradsift.records import MAGNITUDE_BINS, MAGNITUDE_EDGES, Row
from gradsift.statistics.inputs import Update


def add_histograms(update: Update, row: Row) -> None:
    """Set each parameter's share of elements in each bin. One that is not finite is in no bin."""
    count, finite = len(update.parameters), np.isfinite(update.gradient)
    bins = np.searchsorted(MAGNITUDE_EDGES[1:], np.abs(update.gradient[finite]))
    owners = np.arange(count).repeat(update.lengths)[finite]
    counts = np.bincount(owners * MAGNITUDE_BINS + bins, minlength=count * MAGNITUDE_BINS)
    shares = counts.reshape(-1, MAGNITUDE_BINS) / update.lengths[:, None]
    owners, bins = shares.nonzero()
    row.set(update.parameters[owners] * MAGNITUDE_BINS + bins, shares[owners, bins])
