"""The timed backward graph, from which a policy's saving is predicted."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Node:
    """One operation of the backward pass."""

    ms: float
    #: The nodes that it sends gradients to. They all stand later in `Graph.nodes`.
    inputs: tuple[int, ...] = ()
    #: The share of `ms` spent on each input's gradient alone. The rest is needed for any of them.
    shares: tuple[float, ...] = ()
    #: The parameter whose gradient it accumulates.
    parameter: int | None = None
    #: The branch whose output it is.
    branch: str | None = None
    #: It gave a single number, or ran outside the model. Such nodes at the top make up the loss.
    outside: bool = False
    #: The compiled module that it is part of. Such a module's nodes run together or not at all.
    compiled: str | None = None
    #: For a linear layer with zero rows: its module, the share of its rows that the `rows` rule
    #: would leave out, and what finding them and gathering the others would cost.
    module: int | None = None
    zero_rows: float = 0.0
    rows_ms: float = 0.0


@dataclass(frozen=True)
class Graph:
    """A typical step's backward passes, with median times over `timed_steps` steps."""

    nodes: tuple[Node, ...]
    step_ms: float
    optimizer_ms: float
    timed_steps: int
    #: Part of the graph is hidden inside reentrant checkpoints.
    reentrant: bool = False
    #: For each branch, the norm of what it sends back over that of the whole gradient there.
    effects: dict[str, float] = field(default_factory=dict)
    #: The time that it takes to read every gradient's norm.
    reading_ms: float = 0.0
    #: From the last backward pass to the update, in a loop that clips its gradients there.
    clipping_ms: float = 0.0
    #: Forward time that goes with a node that is never recorded, as a share of the node's.
    forward_relief: float = 0.0
    #: The nodes were timed in extra eager passes, and scaled to the compiled backward pass.
    eager: bool = False
    #: For a compiled model: the time of one compilation, and how many more `apply` would allow.
    compile_ms: float = 0.0
    recompilations: int | None = None
    #: Under DDP, the all-reduce that runs beside the backward pass. Skipping does not shrink it.
    hidden_ms: float = 0.0
    #: On an accelerator: it waited for work in the timed steps, so the times are the host's.
    host_times: bool = False
    #: On an accelerator: the share of the untraced steps in which it waited for work.
    host_bound_share: float = 0.0
    #: The share of the sequences' positions at which no linear layer got a gradient.
    padding: float = 0.0
