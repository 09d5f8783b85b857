"""Whatever is put into a store comes back, wherever the commits fall."""

import dataclasses

import numpy as np
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from gradsift.records import (
    Branch,
    Graph,
    Kernel,
    Level,
    Metric,
    Node,
    PassTimes,
    Probe,
    RecurrentTiming,
    Row,
    Skip,
    Step,
    StepRecord,
)
from gradsift.store import read_run
from tests.store.runs import LONG_S, MODEL, finish, writer

ANY = st.floats()
MS = st.floats(0, 1e9)
TEXT = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), max_size=5)
SERIES = ("grad_norm", "cosine", "from a later release")
MODULES = tuple("abcdefghi")


def maybe(strategy):
    return st.none() | strategy


def few(strategy, **options):
    return st.lists(strategy, max_size=2, **options)


def step_records(number):
    at = st.just(number)
    step = st.builds(
        lambda *given, **named: Step(*given, **named),  # Hypothesis would fill in the rest.
        at,
        MS,
        MS,
        MS,
        data_ms=maybe(MS),
        lr=maybe(ANY),
        traced=st.booleans(),
        clipped=maybe(st.booleans()),
        norm_before_clip=maybe(ANY),
        page_faults=maybe(st.integers(0, 2**62)),
        held_by=maybe(TEXT),
    )
    kernel = st.builds(
        Kernel, at, maybe(TEXT), TEXT, st.integers(0, 10**9), MS, maybe(MS), maybe(MS)
    )
    skip = st.builds(Skip, at, TEXT, arrays(bool, len(MODULES)))
    probe = st.builds(
        Probe,
        along=st.sampled_from(["depth", "time"]),
        length=st.integers(1, 99),
        levels=st.tuples(*[st.builds(Level, maybe(st.integers(0, 9)), st.floats(0, 1))] * 2),
        layers=st.tuples(TEXT),
        cosine=arrays(float, (2, 3)),
        relative_error=arrays(float, (2, 3)),
        races=few(st.builds(RecurrentTiming, TEXT, MS, MS, MS, MS)).map(tuple),
        passes=maybe(st.builds(PassTimes, MS, MS, MS)),
        step=at,
    )
    row = st.builds(Row, arrays(float, 3), arrays(bool, 3))
    series = st.dictionaries(st.sampled_from(SERIES), row)
    skips = few(skip, unique_by=lambda skip: skip.rule)
    return st.builds(StepRecord, step, series, few(kernel), skips, few(probe))


@st.composite
def steps(draw):
    """Each with its logged values, and whether a commit follows."""
    numbers = sorted(draw(st.sets(st.integers(0, 2**40), min_size=1, max_size=5)))
    logged = st.dictionaries(TEXT, ANY, max_size=2)
    return [(draw(step_records(n)), draw(logged), draw(st.booleans())) for n in numbers]


GRAPHS = st.builds(
    Graph,
    few(st.builds(Node, MS, branch=maybe(TEXT))).map(tuple),
    MS,
    MS,
    st.integers(0, 99),
    effects=st.dictionaries(TEXT, ANY, max_size=2),
)


@settings(max_examples=30, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
@given(steps=steps(), graph=GRAPHS, branch=TEXT, notes=few(st.text(), unique=True))
def test_a_run_comes_back_as_it_was_put(db, steps, graph, branch, notes):
    model = dataclasses.replace(MODEL, modules=MODULES, branches=(Branch(branch, (1,)),))
    opened, metrics = writer(db), []
    for item in (model, graph):
        opened.put(item)
    for record, logged, commit in steps:
        opened.put(record)
        for name, value in logged.items():
            metrics.append(Metric(record.step.step, name, value + 0.0))
            opened.put(metrics[-1])
        assert not commit or opened.flush(LONG_S)
    for note in notes:
        opened.note(note)
    finish(opened)

    data, records = read_run(db), [record for record, _, _ in steps]
    assert (data.model, data.info.notes, data.info.steps) == (model, tuple(notes), len(steps))
    same(data.graph, graph)
    same(data.steps, [record.step for record in records])
    same(data.metrics, metrics)
    same(data.kernels, [kernel for record in records for kernel in record.kernels])
    same(data.probes, [probe for record in records for probe in record.probes])
    skips = [skip for record in records for skip in record.skips]
    same(*(sorted(some, key=lambda skip: skip[:2]) for some in (data.skips, skips)))
    for name in SERIES:
        rows = {one.step.step: one.series[name] for one in records if name in one.series}
        if rows:
            values, measured = map(np.stack, zip(*rows.values(), strict=True))
            same(data.series[name], [list(rows), np.where(measured, values, np.nan), measured])
        else:
            assert name not in data.series or not len(data.series[name].steps)


def same(one, other):
    assert plain(one) == plain(other)


def plain(value):
    if dataclasses.is_dataclass(value):
        value = list(vars(value).values())
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return [plain(part) for part in value]
    return ("not a number",) if value != value else value
