import copy

import numpy as np
import plotly.graph_objects as go
import pytest
from dash import no_update
from hypothesis import given
from hypothesis import strategies as st

import gradsift
from gradsift.advisor.analysis.groups import groups
from gradsift.advisor.cost.preview import preview
from gradsift.dashboard.figures import costs, lines, maps
from gradsift.dashboard.pages import RUN_PAGES
from gradsift.dashboard.run_cache import RunCache
from gradsift.dashboard.server import patches, router
from gradsift.dashboard.ui.links import Links
from gradsift.records import Series
from gradsift.statistics import STATISTICS
from gradsift.statistics.norms import GradientNorm
from gradsift.store import locate
from tests import zoo


@pytest.fixture(scope="module")
def cache(zoo_db):
    return RunCache(zoo_db)


def charts(cache, address):
    drawn = router.draw(cache, Links(), address)
    assert drawn.title not in ("Not found", "Nothing to show"), drawn.content
    return {name: part for (kind, name), part in drawn.builder.parts.items() if kind == "chart"}


def test_thinning_a_large_map_hides_no_spike_and_no_nan_and_tells_zero_from_unmeasured():
    values, measured = np.ones((10_000, 1000)), np.ones((10_000, 1000), bool)
    values[1234, 3], values[7777, 999], values[:, 500:505] = 500, np.nan, 0
    values[:, 600:605], measured[:, 600:605] = np.nan, False
    series, names = Series(np.arange(10_000), values, measured), list(map(str, range(1000)))
    shades, broken = maps.statistic_map(series, names, GradientNorm.labels, str, "")["data"]
    shown = np.array(shades["customdata"], float)
    assert shown.size <= 32_000
    assert shown[0, np.searchsorted(shades["x"], 1234) - 1] == 500
    [[row, column]] = np.argwhere(np.array(broken["z"], float) == 1)
    assert (broken["y"][row], column) == ("995 +4", np.searchsorted(broken["x"], 7777) - 1)
    assert None not in shades["z"][100]
    assert set(shades["z"][120]) == {None}


def test_thinning_a_line_keeps_its_peaks_its_dips_and_its_nans():
    values = np.random.default_rng(0).uniform(1, 2, 100_000)
    values[[31_415, 31_416, 92_653]] = 50, -7, np.nan
    found = lines.curves([lines.Line("loss", np.arange(100_000), values, "")], "step", "loss")
    [trace], [band] = found["data"], found["layout"]["shapes"]
    points = dict(zip(trace["x"], trace["y"], strict=True))
    assert len(points) < 1100
    assert (points[31_415], points[31_416], points[92_653], band["x0"]) == (50, -7, None, 92_653)


@pytest.mark.parametrize("run", [1, 3, 5, 6])
def test_every_figure_is_one_that_plotly_accepts(cache, run):
    for address in [*(f"/runs/{run}/{page}" for page in RUN_PAGES), f"/compare?a=2&b={run}"]:
        for figure in charts(cache, address).values():
            if not hasattr(go.layout.YAxis, "minorloglabels"):  # Early Plotly 6 draws without it.
                for axis in (one for one in figure["layout"].values() if isinstance(one, dict)):
                    axis.pop("minorloglabels", None)
            assert go.Figure(figure).layout.height > 100


def test_every_statistic_draws_in_execution_order_and_marks_its_threshold(cache):
    model = cache.read(1).model
    for statistic in STATISTICS:
        address = f"/runs/1/redundancy?statistic={statistic.name}"
        figure = charts(cache, address)["heat-map"]
        if statistic.name == "grad_norm_before_clip":  # This run does not clip.
            assert "has not been measured" in figure["layout"]["annotations"][0]["text"]
            continue
        shades, _, *bars = figure["data"]
        assert tuple(shades["y"]) == model.layers
        assert None not in [row[-1] for row in shades["z"]]
        marked = any("◂" in text for text in shades["colorbar"]["ticktext"])
        assert len(bars) == marked == (statistic.labels.threshold is not None)


def test_a_group_has_the_norm_of_its_members(cache):
    data = cache.read(1)
    assert list(groups(data.model, data.model.layers, "type")) == [
        "Embedding",
        "LayerNorm",
        "Linear",
    ]
    shades = charts(cache, "/runs/1/redundancy?group=block&filter=MLP")["heat-map"]["data"][0]
    members = [p.name.startswith("blocks.1.mlp") for p in data.model.parameters]
    assert shades["y"] == ["blocks.0", "blocks.1"]
    expected = np.linalg.norm(data.series["grad_norm"].values[:, members], axis=1)
    assert shades["customdata"][1] == pytest.approx(expected, rel=0.006)


@pytest.mark.parametrize("by_phase", [True, False])
def test_the_icicle_adds_up(cache, by_phase):
    times = cache.get(4).module_times
    [trace] = costs.icicle(times, "ResNet", 100.0, by_phase=by_phase)["data"]
    whole = sum(t.forward + t.input_grad + t.weight_grad + t.optimizer for t in times.values())
    assert trace["values"][0] == pytest.approx(whole)
    for box, value in zip(trace["ids"], trace["values"], strict=True):
        inside = zip(trace["parents"], trace["values"], strict=True)
        assert sum(ms for parent, ms in inside if parent == box) <= value
    assert set(trace["parents"][1:]) <= set(trace["ids"])


def test_the_preview_shows_when_each_layer_is_skipped(cache, policy):
    rules = (
        {"kind": "periodic", "layers": "head", "skip_every": 4},
        {"kind": "freeze", "layers": "tokens", "after": "35%"},
    )
    skips = preview(policy(*rules), cache.read(1), 4000).skips
    assert skips.layers == ["tokens", "head"]
    assert skips.shares[0] == pytest.approx([float(start >= 1400) for start in skips.edges[:-1]])
    assert skips.shares[1] == pytest.approx(0.25)


@pytest.mark.parametrize(
    "query",
    [
        "steps=0",
        "steps=1e99",
        "steps=x",
        "1.after=-5",
        "warmup=100",
        "min_gap=0",
        "1.layers=[[",
        "1.layers=[]",
        "highway.on=true&highway.k=exact",
        "fisher.on=true&fisher.update_every=0.5",
        "goal=fast",
        "ramp=nan",
    ],
)
def test_a_mangled_policy_address_still_draws(cache, query):
    assert "skip-map" in charts(cache, f"/runs/1/policy?{query}")


_JSON = st.recursive(
    st.none() | st.integers(0, 2),
    lambda inner: st.lists(inner, max_size=4) | st.fixed_dictionaries({"a": inner, "b": inner}),
)


@given(st.lists(_JSON, max_size=3), st.lists(_JSON, max_size=3), st.lists(_JSON, max_size=2))
def test_a_patch_turns_the_old_part_into_the_new(shared, old, more):
    old, new = copy.deepcopy([shared, old]), [shared + more, more + old, more]
    patch = patches.update("grid", old, new)
    assert patches.update("grid", new, new) is no_update
    operations = [] if patch is new else patch.to_plotly_json()["operations"]
    for operation in operations:
        *path, last = (0, *operation["location"])
        place = [old]
        for key in path:
            place = place[key]
        if operation["operation"] == "Extend":
            place[last].extend(operation["params"]["value"])
        else:
            place[last] = operation["params"]["value"]
    assert patch is new or old == new


def test_a_value_that_is_logged_after_the_last_step_reaches_the_pages():
    case, model, optimizer = zoo.start("mlp")
    cache = RunCache(locate(None))
    with gradsift.profile(model, optimizer, steps=3) as run:
        zoo.train(case, model, optimizer, 2, run)
        zoo.train(case, model, optimizer, 1)
        assert cache.get(1) is cache.get(1)
        run.log(loss=7.0)
    assert cache.read(1).metrics[-1] == (2, "loss", 7.0)


def test_the_icicle_can_start_from_one_module(cache):
    [trace] = charts(cache, "/runs/4/timing?within=blocks.1&order=module")["icicle"]["data"]
    inside = [t for name, t in cache.get(4).module_times.items() if name.startswith("blocks.1")]
    assert trace["values"][0] == pytest.approx(
        sum(t.forward + t.input_grad + t.weight_grad + t.optimizer for t in inside)
    )
    assert {"blocks.1", "conv1"} <= set(trace["labels"])


@pytest.mark.parametrize("name", ["", "+"])
def test_the_root_module_has_a_page(cache, name):
    time, *_ = charts(cache, f"/runs/4/layer?name={name}")["statistics"]["layout"]["annotations"]
    assert "Own time" in time["text"]
