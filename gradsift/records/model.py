"""A model as gradsift knows it: its parameters, layers and residual branches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

Engine = Literal["DDP", "FSDP2"]


def ancestors(name: str) -> Iterator[str]:
    """Yield a dotted name and every name above it, the root's empty one last."""
    while name:
        yield name
        name = name.rpartition(".")[0]
    yield ""


def label(layer: str | None) -> str:
    """A layer's name for people. The root module's own is empty, and None is no module."""
    return "(no module)" if layer is None else layer or "(model)"


def some_of(layers: Sequence[str], most: int = 4) -> str:
    """The first few layers' names, for a sentence."""
    more = f" and {len(layers) - most} more" if len(layers) > most else ""
    return ", ".join(map(label, layers[:most])) + more


@dataclass(frozen=True)
class Parameter:
    """What gradsift knows of one of the model's parameters, apart from its values."""

    name: str
    size: int
    #: It requires a gradient and an optimizer holds it.
    trainable: bool
    #: The other names of a tied weight.
    aliases: tuple[str, ...] = ()
    #: Whether it looked trained, rather than freshly drawn, at a profile's start. None if unknown.
    trained: bool | None = None
    #: It requires a gradient, but no optimizer holds it.
    left_out: bool = False
    dtype: str = "float32"
    #: The first step's backward passes did not reach it.
    unused: bool = False

    @property
    def layer(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, *self.aliases)


@dataclass(frozen=True)
class Branch:
    """The costly side of one residual connection, named by its last layer."""

    name: str
    #: Indices of the parameters that get no gradient while the branch is dropped.
    parameters: tuple[int, ...]


@dataclass(frozen=True)
class Model:
    """A model's structure, by which stored arrays are read and policies are resolved."""

    name: str
    parameters: tuple[Parameter, ...]
    #: Every module's name, in `named_modules()` order. Those that joined in mid-run come last.
    modules: tuple[str, ...]
    #: The modules that own parameters, in execution order once a step has been seen.
    layers: tuple[str, ...]
    #: In execution order. None until a backward pass has been seen.
    branches: tuple[Branch, ...] | None = None
    #: The optimizers that could be fused, and are not.
    unfused: tuple[str, ...] = ()
    #: The `nn.GRU` and `nn.LSTM` modules.
    recurrent: tuple[str, ...] = ()
    #: The module that ends each residual branch, whether or not that can be dropped.
    #: None until a backward pass has been seen.
    joins: tuple[str, ...] | None = None
    #: Each module's class.
    types: tuple[str, ...] = ()
    #: How many processes trained it together, and under what.
    ranks: int = 1
    engine: Engine | None = None
    #: Whether the loop took derivatives other than by a plain `backward()`. None if unknown.
    other_derivatives: bool | None = None
    #: How many optimizers a profile watched.
    optimizers: int = 1
    #: The outermost compiled or scripted modules. The empty name stands for the whole model.
    compiled: tuple[str, ...] = ()
    #: The class of each.
    optimizer_names: tuple[str, ...] = ()

    @property
    def may_clear_flags(self) -> bool:
        """Whether a profile showed that nothing but the training pass needs `requires_grad`."""
        return self.other_derivatives is False

    def compiled_part(self, module: str) -> str | None:
        """The compiled module that this one is, or is inside."""
        return next((name for name in ancestors(module) if name in self.compiled), None)

    def type_of(self, module: str) -> str:
        return self.types[self.modules.index(module)] if self.types else "Module"

    def learning_parameters(self) -> frozenset[int]:
        """The indices of the parameters that are trainable, and that the loss reaches."""
        return frozenset(n for n, p in enumerate(self.parameters) if p.trainable and not p.unused)

    def columns_by_layer(self) -> dict[str, list[int]]:
        """Each layer's parameter indices. A tied weight counts once, under its first name."""
        columns: dict[str, list[int]] = {layer: [] for layer in self.layers}
        for index, parameter in enumerate(self.parameters):
            columns[parameter.layer].append(index)
        return {layer: indices for layer, indices in columns.items() if indices}
