"""The numbers and names on the pages of a profile, without a browser."""

import dataclasses
import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import gradsift
from gradsift import advisor
from gradsift.advisor.analysis import layers
from gradsift.advisor.analysis.groups import in_execution_order
from gradsift.dashboard import offline
from gradsift.dashboard.evidence.layer_choice import name_filter
from gradsift.dashboard.evidence.module_tree import ModuleTree
from gradsift.dashboard.figures.names import shortened
from gradsift.dashboard.pages import RUN_PAGES
from gradsift.dashboard.run_cache import RunCache
from gradsift.records import Model, Series
from gradsift.statistics import STATISTICS
from gradsift.store import locate
from gradsift.units import milliseconds, seconds
from tests.command import cli
from tests.dashboard.evidence.subject import BLOCKS, SPIKE, SPIKED, parts, text, with_report
from tests.diagnosis.loops import network, trained
from tests.rows.cases import CASES
from tests.rows.test_profile import profiled, with_large_products


def described(module, layers=()):
    names, modules = zip(*module.named_modules(), strict=True)
    return Model("Net", (), names, layers, types=tuple(type(one).__name__ for one in modules))


def test_times_never_have_an_exponent():
    values = [0, 4e-7, 0.00123, 0.75, 12.84, 999.7, 1200, 1234567.8]
    assert [milliseconds(ms).removesuffix(" ms") for ms in values] == [
        *("0", "0", "0.0012", "0.75", "12.8", "1,000", "1,200", "1,234,568")
    ]
    assert [seconds(s) for s in (0.194, 120.4)] == ["0.19 s", "120 s"]


def test_a_large_loss_is_written_in_digits():
    loss, model = 1234.5, nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    with gradsift.profile(model, optimizer):
        for step in range(40):
            optimizer.zero_grad()
            (0 * model(torch.ones(1)).sum() + (loss if step == 30 else 2 + step % 2)).backward()
            optimizer.step()
    said = text(parts(RunCache(locate(None)), "/runs/1/timeline?step=30")["step"])
    assert "Loss1,234" in said and "to 1,234" in said


_WORDS = st.sampled_from(["encoder", "decoder", "layers", "1", "10", "x" * 30, "a_b" * 9, "<>", ""])


@given(st.sets(st.lists(_WORDS, max_size=7).map(".".join), max_size=12))
def test_shortened_names_stay_distinct_and_never_grow(names):
    shown = shortened(sorted(names), 24)
    assert len(set(shown.values())) == len(names)
    assert all(shown[name] == name if len(name) <= 24 else shown[name] for name in names)
    assert all(len(shown[name]) <= len(name) for name in names)


def test_a_shortened_name_keeps_what_tells_it_apart():
    pieces = list(itertools.product(("encoder", "decoder"), ("1", "10"), ("q_proj", "v_proj")))
    names = ["base_model.model.{}.layers.{}.self_attention.{}.lora_A".format(*p) for p in pieces]
    kernel = "void at::native::elementwise_kernel<4, at::native::{}, std::array<char*, 3ul> >(int)"
    kernels = [("GeluBackwardKernel",), ("FillFunctor",)]
    names += [kernel.format(*one) for one in kernels]
    for shown, words in zip(shortened(names, 38).values(), pieces + kernels, strict=True):
        assert len(shown) <= 38 and all(word in shown for word in words)


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        ("blocks.1", "blocks.1 blocks.1.fc1 blocks.1.fc12"),
        ("KS.1", "blocks.1 blocks.1.fc1 blocks.1.fc12"),
        ("1.fc1", "blocks.1.fc1"),
        ("blocks.*.fc12 11", "blocks.11.fc12"),
        ("type:relu blocks.10", "blocks.10.fc12"),
        ("[", ""),
    ],
)
def test_a_filter_takes_numbers_whole(wanted, expected):
    blocks = (nn.ModuleDict({"fc1": nn.Linear(1, 1), "fc12": nn.ReLU()}) for _ in range(12))
    model = described(nn.ModuleDict({"blocks": nn.ModuleList(blocks)}))
    assert list(filter(name_filter(wanted, model), model.modules)) == expected.split()


def test_the_tree_has_each_module_once_and_groups_only_true_copies():
    def block(sparse):
        experts = nn.ModuleDict({f"expert_{n}": nn.Sequential(nn.Tanh()) for n in range(64)})
        return nn.ModuleDict(
            {"fc1": nn.ReLU(), "fc2": nn.ReLU(), "mlp": experts if sparse else nn.ReLU()}
        )

    model = described(nn.Sequential(*(block(n % 2) for n in range(24))))
    nodes = list(ModuleTree(model).nodes(""))
    assert sorted(name for node in nodes for name in node.members) == sorted(model.modules)
    assert [(node.depth, node.title, len(node.members)) for node in nodes[5:]] == [
        *[(1, "1, 3, … 23", 12), (2, "fc1", 12), (2, "fc2", 12), (2, "mlp", 12)],
        *[(3, "expert_0–63", 768), (4, "0", 768)],
    ]


def test_modules_are_ordered_as_they_run_and_not_as_they_are_defined():
    inner = nn.Sequential(nn.Linear(1, 1), nn.ReLU())
    model = nn.ModuleDict({"head": nn.Linear(1, 1), "body": inner, "drop": nn.Dropout()})
    order = in_execution_order(described(model, ("body.0", "head")))
    assert order == ["body.0", "body.1", "body", "drop", "head", ""]


def test_the_tables_agree_with_the_stored_values(cache, sick_db):
    run = gradsift.load(sick_db)
    squares = run.frame("gradients").assign(square=lambda f: f.grad_norm_before_clip**2)
    norms = squares.dropna(subset="square").groupby(["layer", "step"]).square.sum() ** 0.5
    shown = parts(cache, "/runs/1/timeline")
    first, own = shown["leaders"][0], norms[f"{BLOCKS}.{SPIKED}"]
    assert (first["key"], first["role"]) == (f"/{BLOCKS}.{SPIKED}", "leads")
    usual = own.loc[SPIKE - 16 : SPIKE - 1].median()
    assert (first["norm"], first["usual"]) == pytest.approx((own[SPIKE], usual), rel=1e-3)
    total = (norms**2).groupby("step").sum() ** 0.5
    assert shown["timeline"]["data"][1]["y"] == pytest.approx(list(total), rel=1e-3)

    outputs = run.frame("activations").query("step == 14").set_index("layer")
    shown = parts(cache, "/runs/1/activations?step=14")
    stds = {row["key"][1:]: row["std"] for row in shown["outputs"]}
    assert stds == pytest.approx(outputs["std"].to_dict(), rel=1e-3)
    assert shown["saved"]["data"][0]["y"][-1] == pytest.approx(
        outputs.saved_bytes.sum() / 1e6, 1e-3
    )
    tree = {row["module"].strip(): row for row in parts(cache, "/runs/1/model")["tree"]}
    assert (tree["0–10"]["copies"], tree["0–10"]["elements"]) == (11, 11 * (16 + 3 * 72))
    assert tree["(model)"]["backward_ms"] == pytest.approx(12_000 - 100, rel=1e-3)


@pytest.fixture
def long_run(cache):
    """Its gradient norms, for 5000 steps. One of them is large at step 3141."""
    run, steps = cache.get(1), np.arange(5000)
    series = dict(run.data.series)
    for name in ("grad_norm", "grad_norm_ema", "grad_norm_before_clip"):
        rows = np.random.default_rng(0).integers(SPIKE, size=len(steps))
        series[name] = Series(steps, series[name].values[rows], series[name].measured[rows])
        series[name].values[3141, 0] = 1e4
    stored = [run.data.steps[-1]._replace(step=step) for step in steps.tolist()]
    run.data = dataclasses.replace(run.data, series=series, steps=stored)
    return run


def test_a_long_run_is_drawn_in_full_where_it_is_zoomed(cache, long_run):
    for page, chart, trace in [
        ("timeline", "timeline", 1),
        ("redundancy", "heat-map", 0),
        ("layer", "statistics", 0),
    ]:
        whole, zoomed = (
            set(np.ceil(parts(cache, f"/runs/1/{page}?name=stem{zoom}")[chart]["data"][trace]["x"]))
            for zoom in ("", f"&zoom.{chart}.x=3100_3200")
        )
        assert set(range(3100, 3201)) - whole and set(range(3100, 3201)) <= zoomed
    [spike] = [one for one in long_run.report.findings if one.kind == "spike"]
    assert (spike.first_step, spike.layers) == (3141, ("stem",))
    assert "zoom.timeline.x=3013_3269" in str(parts(cache, "/runs/1")["findings"])


def test_working_in_pieces_changes_no_value(long_run, monkeypatch):
    def computed(piece):
        monkeypatch.setattr(layers, "_PIECE", piece)
        found = [layers.by_layer(long_run.data, one.name) for one in STATISTICS]
        return [dataclasses.astuple(one) for one in (*found, layers.total_norms(long_run.data))]

    np.testing.assert_equal(computed(30_000), computed(10**9))


def test_a_row_that_layers_share_leads_to_all_of_them(cache, monkeypatch):
    monkeypatch.setattr("gradsift.dashboard.figures.maps.MOST_ROWS", 16)
    names = list(cache.read(1).model.columns_by_layer())
    second = list(
        parts(cache, "/runs/1/redundancy")["heat-map"]["layout"]["meta"]["links"].items()
    )[1]
    assert second[0] == f"{names[3]} +2"
    assert parts(cache, second[1])["heat-map"]["data"][0]["y"] == names[3:6]


def test_zero_rows_are_shown_and_their_saving_is_exact():
    _, data = profiled(CASES["pre_ln"], locate(None))
    cache = RunCache(locate(None))
    run = cache.get(1)
    run.data = with_large_products(data)
    shown = parts(cache, "/runs/1/redundancy?statistic=zero_rows")
    assert {cell for row in shown["heat-map"]["data"][0]["z"] for cell in row} == {0.5}
    assert {row["layer"]: row["zero_rows"] for row in shown["layers"]}["head"] == 0.5
    assert "zero rows: the share" in cli("report")
    exact = advisor.report(run.data).weighed[0].time_saved
    rules = [{"kind": "rows"}, {"kind": "freeze", "layers": "tokens"}]
    predicted = {"time_saved": round(exact, 2) + 0.07}
    mixed = gradsift.Policy(format=1, rules=rules, predicted=predicted)
    verdict = f"The recommended policy should save {predicted['time_saved']:.0%} of training time."
    with_report(run, policy=mixed, findings=(), verdict=verdict, advice=verdict)
    said = text(parts(cache, "/runs/1")["verdict"])
    assert said.count(verdict) == 1
    assert exact > 0.1 and f"Exact part{exact:.0%}Part that may cost quality7%" in said
    for layer, expected in {"head": ["exact"], "tokens": ["may cost quality"]}.items():
        rules = parts(cache, f"/runs/1/layer?name={layer}")["treatment"]
        assert [text(one.children[2]) for one in rules] == expected


@pytest.mark.parametrize("kind", ["0.1.0", "light", "no steps"])
def test_every_page_draws_for_a_run_that_measured_less(kind):
    if kind == "0.1.0":
        shutil.copy(Path(__file__).parents[2] / "releases/0.1.0/runs.db", locate(None))
    else:
        trained(network(), 12 * (kind == "light"), detail="light" if kind == "light" else "full")
    cache = RunCache(locate(None))
    shown = {page: parts(cache, f"/runs/1/{page}?step=3&zoom.heat-map.x=1_5") for page in RUN_PAGES}
    why = {"0.1.0": "did not store any", "light": "light profile", "no steps": "No step"}[kind]
    assert why in text(shown["activations"]["why"]) and why in offline.report(cache.read(1))
    assert bool(shown["timeline"]["leaders"]) == (kind != "no steps")
    assert len(shown["model"]["tree"]) > 2
