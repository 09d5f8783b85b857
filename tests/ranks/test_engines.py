"""Two gloo ranks under DDP and FSDP2, against one process on the whole batch."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import gradsift
from gradsift import advisor
from gradsift.dashboard.run_cache import RunCache
from gradsift.dashboard.server import router
from gradsift.dashboard.ui.links import Links
from gradsift.store import list_runs, read_run
from tests.ranks import scenarios
from tests.ranks.launch import ROOT, torchrun
from tests.ranks.old_torch import SHARDING_ERROR
from tests.reference import Reference, assert_matches

MASKS = ("freeze", "freeze with flags", "periodic", "stale", "magnitude", "fisher", "branch_drop")
REPEATS = ("highway in depth", "min_cosine")
#: By engine and rule, the setting that a refusal has to name.
REFUSED = {
    **{("DDP static_graph", rule): "remove static_graph=True" for rule in (*MASKS, *REPEATS)},
    **{("FSDP2", rule): "use DDP, or k: exact" for rule in REPEATS},
    ("FSDP2", "stale"): "fill: none",
}


@dataclass
class Job:
    """What one scenario left: its database, and what each rank saved."""

    db: Path
    ranks: list

    def each(self, key):
        return [rank.get(key) for rank in self.ranks]

    @property
    def data(self):
        [only] = list_runs(self.db)
        return read_run(self.db, only.id)


@pytest.fixture(scope="module")
def job_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun("-m", "tests.ranks.scenarios", folder=folder)

    def find(*scenario):
        title = scenarios.title(*scenario)
        ranks = [torch.load(folder / f"{title}.{rank}.pt") for rank in (0, 1)]
        return Job(folder / f"{title}.db", ranks)

    return find


def assert_same(table, ours, theirs, columns=None):
    one, other = (gradsift.load(db).frame(table) for db in (ours, theirs))
    assert len(one)
    columns = columns or list(one)
    pd.testing.assert_frame_equal(one[columns], other[columns], rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize(("engine", "detail", "micro"), scenarios.PROFILED)
def test_a_profile_is_one_run_with_the_whole_batchs_statistics(job_of, engine, detail, micro):
    job = job_of(scenarios.profiled, engine, detail, micro)
    assert job.each("warnings") == [[], []]
    assert job.each("id") == [1, 1]
    assert all(torch.equal(rank["watched"], rank["plain"]) for rank in job.ranks)
    data = job.data
    assert (data.info.status, data.info.steps, data.model.ranks) == ("finished", scenarios.STEPS, 2)

    scenarios.profiled(None, detail, micro, "one.db")
    for table in ("gradients", "histograms", "heads"):
        # A key's bias has no effect, so its gradient is rounding alone.
        frames = [gradsift.load(db).frame(table) for db in (job.db, "one.db")]
        if "parameter" in frames[0]:
            frames = [f[~f.parameter.str.endswith("qkv.bias")].reset_index() for f in frames]
            frames = [frame.drop(columns="index") for frame in frames]
        assert len(frames[0])
        atol = 1e-12 + (0 if engine.startswith("DDP") else SHARDING_ERROR)
        pd.testing.assert_frame_equal(*frames, rtol=1e-6, atol=atol)
    assert_same("steps", job.db, "one.db", ["step", "lr", "clipped", "norm_before_clip"])
    assert {step.clipped for step in data.steps} == {True, False}
    alone = read_run(Path("one.db").absolute())
    for part in ("name", "types", "layers", "branches"):
        assert getattr(data.model, part) == getattr(alone.model, part)
    assert all(s.communication_ms > 0 and s.slowest_rank in (0, 1) for s in data.steps)
    assert bool(data.probes) == engine.startswith("DDP")
    assert len(data.kernels) and advisor.recommend(data).policy is not None


def test_sharded_statistics_match_a_float64_reference(job_of):
    model, optimizer = scenarios.build()
    reference = Reference(model)

    def before():
        scenarios.clip(model)
        reference.gradients()

    scenarios.train(model, optimizer, micro=2, before=before, after=reference.updated)
    stored = gradsift.load(job_of(scenarios.profiled, "FSDP2", "full", 2).db)
    assert_matches(stored, reference, leaving_out="qkv.bias", atol=SHARDING_ERROR)


def test_each_ranks_reading_of_a_cut_tensor_adds_up_to_the_whole(job_of):
    first, second = job_of(scenarios.cut_tensors).each("readings")
    for (whole, *ours), (_, *theirs) in zip(first, second, strict=True):
        assert all(torch.equal(a + b, whole) for a, b in zip(ours, theirs, strict=True))


@pytest.mark.parametrize(("engine", "rule", "micro"), scenarios.APPLIED)
def test_a_rule_works_as_in_one_process_or_is_refused_on_every_rank(job_of, engine, rule, micro):
    job = job_of(scenarios.applied, engine, rule, micro)
    if (engine, rule) in REFUSED:
        assert all(REFUSED[engine, rule] in refusal for refusal in job.each("refusal"))
        assert not job.db.exists()
        return
    assert job.each("refusal") == [None, None]
    first, second = job.ranks
    assert torch.equal(first["weights"], second["weights"])
    assert (first["trained"], first["risen"]) == (second["trained"], second["risen"])
    assert job.data.info.steps == scenarios.RULED_STEPS
    if rule == "min_cosine":  # Each rank measures on its own part of the batch.
        assert first["risen"][1] > 0
        return
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gradsift.perforate.run_warnings.warn", lambda _: None)
        alone = scenarios.applied(None, rule, micro, "one.db")
    np.testing.assert_allclose(first["weights"], alone["weights"], rtol=0, atol=1e-11)
    assert first["trained"] == alone["trained"]
    assert_same("skips", job.db, "one.db")


def test_the_docs_table_says_what_the_tests_show():
    text = (ROOT / "docs/frameworks.md").read_text().partition("## Many processes")[2]
    rows = [
        line.split("|")[1:-1] for line in text.splitlines() if re.match(r"\| (DDP|FSDP2)", line)
    ]
    columns = [("freeze", "periodic", "magnitude", "fisher", "branch_drop"), ("stale",)]
    columns += [("rows", "highway in time"), REPEATS]
    for engine, (_, *cells) in zip(scenarios.ENGINES, rows, strict=False):
        for rules, cell in zip(columns, cells, strict=True):
            for rule in rules:
                assert cell.split()[0] == ("refused" if (engine, rule) in REFUSED else "works")
    assert len(rows) >= len(scenarios.ENGINES)


@pytest.mark.parametrize("engine", scenarios.SKIPPING)
def test_a_resumed_job_ends_as_an_unbroken_one(job_of, engine):
    [unbroken, _] = job_of(scenarios.applied, engine, "magnitude", 1).each("weights")
    resumed = job_of(scenarios.resumed, engine, "magnitude").each("weights")
    assert all(torch.equal(weights, unbroken) for weights in resumed)


@pytest.mark.parametrize("about", ["policy", "first step"])
@pytest.mark.parametrize("engine", scenarios.SKIPPING)
def test_ranks_that_disagree_all_stop_before_the_first_update(job_of, engine, about):
    job = job_of(scenarios.disagreeing, engine, about)
    assert all(f"the ranks differ in their {about}" in one for one in job.each("refusal"))
    assert job.each("moved") == [False, False]


def test_a_policy_is_never_applied_on_some_ranks_alone(job_of):
    assert "call apply on every rank" in job_of(scenarios.one_applies).each("refusal")[0]
    assert "Another rank has stopped" in job_of(scenarios.one_closes).each("refusal")[0]
    assert all("under Join" in one for one in job_of(scenarios.uneven).each("refusal"))


def test_with_no_engine_each_rank_has_its_own_run_and_policies_are_refused(job_of):
    job = job_of(scenarios.unwrapped)
    assert all("neither DDP nor FSDP2" in one for one in job.each("refusal"))
    notes = sorted(info.notes[0] for info in list_runs(job.db))
    assert [note[:19] for note in notes] == ["This is rank 0 of 2", "This is rank 1 of 2"]


def test_the_wrapper_is_found_from_the_inner_model(job_of):
    assert job_of(scenarios.inner_model).data.model.engine == "DDP"


@pytest.mark.parametrize(("how", "graphs"), [("around", 1), ("inside", 2)])
def test_a_compiled_ddp_model_is_timed_and_compiles_only_to_freeze(job_of, how, graphs):
    job = job_of(scenarios.compiled, how)
    assert (job.each("graphs"), job.each("warnings")) == ([graphs] * 2, [[], []])
    assert all(step.communication_ms > 0 for step in job.data.steps)
    assert job.data.graph.eager and len(job.data.model.branches) == 4
    if how == "inside":
        assert all(map(torch.equal, *job.each("weights")))


@pytest.mark.parametrize("how", ["collective", "FSDP2"])
def test_no_extra_pass_starts_a_collective(job_of, how):
    job = job_of(scenarios.compiled, how)
    assert (job.data.graph, job.data.info.steps, job.each("warnings")) == (None, 5, [[], []])
    assert "would start" in job.data.info.notes[0] and "collective" in job.data.info.notes[0]


def test_a_profile_on_one_rank_hangs_nothing(job_of):
    first = job_of(scenarios.one_rank, "DDP", 0)
    assert first.each("warnings") == [[], []]
    assert first.data.series["grad_norm"].measured.shape[0] == 4
    assert "Not every rank attached" in first.data.info.notes[0]
    [[], [stray]] = job_of(scenarios.one_rank, "DDP", 1).each("warnings")
    assert "Rank 1 stores nothing" in stray
    [[partial], []] = job_of(scenarios.one_rank, "FSDP2", 0).each("warnings")
    assert "every rank must call profile" in partial
    for [warning] in job_of(scenarios.tensor_parallel).each("warnings"):
        assert "tensor-parallel" in warning


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("engine", ["DDP", "FSDP2"])
def test_a_profiler_that_breaks_on_one_rank_leaves_training_alone(job_of, engine, rank):
    job = job_of(scenarios.one_breaks, engine, rank)
    assert all(torch.equal(one["watched"], one["plain"]) for one in job.ranks)
    assert len(job.ranks[rank]["warnings"]) == 1 and len(job.ranks[1 - rank]["warnings"]) <= 1
    # DDP's first rank needs no other. A part of a sharded norm is never stored as the whole.
    measured = job.data.series["grad_norm"].steps
    assert list(measured) == list(range(30 if (engine, rank) == ("DDP", 1) else 4))


@pytest.mark.parametrize("engine", ["DDP", "FSDP2"])
def test_a_slow_rank_is_named_and_not_taken_for_communication(job_of, engine):
    report = advisor.report(job_of(scenarios.stalled, engine, "rank").data)
    [finding] = [one for one in report.findings if one.kind == "slow_rank"]
    assert "rank 1" in finding.advice
    assert "Rank 1 was the slowest" in report.notes[-1]
    assert report.time.communication_ms < 150 and report.time.backward_ms < 150


def test_slow_transfers_are_not_charged_to_layers_and_point_to_compression(job_of):
    report = advisor.report(job_of(scenarios.stalled, "DDP", "transfer").data)
    [finding] = [one for one in report.findings if one.kind == "communication_bound"]
    assert "powerSGD_hook" in finding.advice
    assert report.time.parts()["communication"] > 100 > report.time.backward_ms


def test_the_timing_page_draws_both_waits(job_of):
    job = job_of(scenarios.stalled, "DDP", "rank")
    drawn = router.draw(RunCache(job.db), Links(), "/runs/1/timing")
    _, lag = drawn.builder.parts["chart", "waits"]["data"]
    stored = [step.lag_ms for step in job.data.steps if step.step in lag["x"]]
    assert stored and lag["y"] == pytest.approx(stored, rel=1e-3)
