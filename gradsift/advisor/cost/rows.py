"""What the `rows` rule would make of a profile."""

from __future__ import annotations

from dataclasses import replace

from gradsift.records import Graph


def without_zero_rows(graph: Graph) -> Graph:
    """The graph that a run under the rule would have."""
    nodes = tuple(
        replace(node, ms=node.ms * (1 - node.zero_rows) + node.rows_ms, zero_rows=0.0, rows_ms=0.0)
        if node.module is not None and node.compiled is None
        else node
        for node in graph.nodes
    )
    saved = sum(node.ms for node in graph.nodes) - sum(node.ms for node in nodes)
    return replace(graph, nodes=nodes, step_ms=graph.step_ms - saved)
