"""Fixed timings for real profiles. The zoo's steps are so short that real ones are mostly noise."""

import contextlib
import dataclasses
import sqlite3

from gradsift.store import documents, locate, read_run


def evenly_timed(data, rest=0.5):
    """Every operation takes as long as any other, so that the advice is the same on any machine."""
    nodes = tuple(dataclasses.replace(node, ms=1.0) for node in data.graph.nodes)
    times = {"step_ms": len(nodes) * (1 + rest), "optimizer_ms": 0.0, "reading_ms": 0.0}
    graph = dataclasses.replace(data.graph, nodes=nodes, clipping_ms=0.0, **times)
    steps = [step._replace(overhead_ms=0.0) for step in data.steps]
    return dataclasses.replace(data, graph=graph, steps=steps)


def time_evenly(db=None):
    """The same for the latest stored run."""
    data = evenly_timed(read_run(locate(db)))
    with contextlib.closing(sqlite3.connect(locate(db))) as connection, connection:
        connection.execute("UPDATE steps SET overhead_ms = 0 WHERE run_id = ?", [data.info.id])
        connection.execute(
            "UPDATE documents SET body = ? WHERE run_id = ? AND name = 'graph'",
            [documents.dump(data.graph), data.info.id],
        )
