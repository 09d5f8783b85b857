"""Finds attention layers, and where each head's weights lie in their projections."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from gradsift.attach.model.target import Target

_HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "nhead", "heads")
_QUERIES = ("q_proj", "query", "q", "wq", "q_lin", "to_q")
_FUSED = ("qkv", "c_attn", "qkv_proj", "in_proj", "to_qkv", "Wqkv", "wqkv")
# These hold one head's query, key and value, and then the next head's.
_FUSED_BY_HEAD = ("query_key_value",)


@dataclass(frozen=True)
class Attention:
    """An attention layer, and the layout of the weight that holds its heads' queries."""

    module: int
    heads: int
    #: The parameter that holds the query projection.
    weight: int
    #: It has a column for each output, as Transformers' `Conv1D` does.
    transposed: bool
    #: The queries' share of the outputs, as a divisor, and whether that is so within each head.
    parts: int
    by_head: bool

    def queries(self, gradient: Tensor) -> Tensor:
        """A view of the weight's gradient: heads, a head's outputs, inputs."""
        rows = gradient.T if self.transposed else gradient
        if self.by_head:
            return rows.unflatten(0, (self.heads, self.parts, -1))[:, 0]
        return rows[: len(rows) // self.parts].unflatten(0, (self.heads, -1))


def find_attention(target: Target) -> list[Attention]:
    found = (_describe(number, module, target) for number, module in enumerate(target.modules))
    return [attention for attention in found if attention is not None]


def _first(owners: Iterable[Any], names: Iterable[str], kind: Any) -> Any:
    values = (getattr(owner, name, None) for name in names for owner in owners)
    return next((value for value in values if isinstance(value, kind)), None)


def _describe(number: int, module: nn.Module, target: Target) -> Attention | None:
    projection, parts, by_head = None, 1, False
    if isinstance(module, nn.MultiheadAttention):
        fused = module.in_proj_weight is not None
        weight, parts = (module.in_proj_weight, 3) if fused else (module.q_proj_weight, 1)
    else:
        children = dict(module.named_children())
        name = next((n for n in (*_QUERIES, *_FUSED, *_FUSED_BY_HEAD) if n in children), None)
        if name is None:
            return None
        projection, parts, by_head = (
            children[name],
            1 if name in _QUERIES else 3,
            name in _FUSED_BY_HEAD,
        )
        weight = dict(projection.named_parameters(recurse=False)).get("weight")  # type: ignore[assignment]

    owners = [module, getattr(module, "config", None)]
    heads = _first(owners, _HEAD_COUNTS, int)
    parameter = target.parameter_number(weight)
    if parameter is None or heads is None or heads < 2 or nn.parameter.is_lazy(weight):
        return None
    # With fewer key heads than query heads, a fused projection has no thirds.
    uneven = parts > 1 and _first(owners, ("num_key_value_heads", "num_kv_heads"), int) not in (
        None,
        heads,
    )
    transposed = type(projection).__name__ == "Conv1D"
    if uneven or weight.dim() != 2 or weight.shape[transposed] % (heads * parts):
        return None
    return Attention(number, heads, parameter, transposed, parts, by_head)
