"""How alike the gradients of an attention layer's heads are, by their query weights."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from gradsift.attach.compat import shards
from gradsift.attach.device import tensors
from gradsift.attach.device.clock import Clock
from gradsift.attach.lifecycle.pending_step import PendingStep
from gradsift.attach.model.attention import Attention

_SAMPLE_OF_A_HEAD = 2048


def read_heads(
    attention: Attention, gradient: Tensor, sampler: tensors.Sampler, clock: Clock
) -> tensors.Values:
    """The same elements of each head's gradient, one head after another."""
    # A view with no data gives the places, and works for a sharded gradient too.
    queries = attention.queries(torch.empty(gradient.shape, device="meta"))
    (_, rows, columns), (by_head, by_row, by_column) = queries.shape, queries.stride()
    device = shards.local(gradient).device
    within = sampler.places(rows * columns, _SAMPLE_OF_A_HEAD, device)
    heads = torch.arange(attention.heads, device=device)[:, None] * by_head
    places = heads + (within // columns * by_row + within % columns * by_column)
    return clock.fetch(shards.take(gradient.detach(), places), fresh=True)


def store_heads(
    attention: Attention, values: tensors.Values, pending: PendingStep, width: int
) -> None:
    heads = values().reshape(attention.heads, -1)
    heads = heads.astype(np.promote_types(heads.dtype, float))
    heads = heads[heads.any(axis=1)]  # A head with no gradient has no direction.
    if len(heads) > 1:
        products = np.einsum("in,jn->ij", heads, heads.conj()).real
        lengths = np.sqrt(products.diagonal())
        cosines = (products / np.outer(lengths, lengths))[np.triu_indices(len(heads), 1)]
        pending.row("mean_cosine", width).set(attention.module, cosines.mean())
        pending.row("max_cosine", width).set(attention.module, cosines.max())
