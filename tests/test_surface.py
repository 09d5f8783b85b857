"""The public surface, which later releases must keep.

Add to these lists only together with docs/reference.md, and never take from them.
"""

import dataclasses
import importlib
import inspect
import json
import re
from pathlib import Path

import pydantic
import pytest
import typer.main
from fastapi.testclient import TestClient

import gradsift
from gradsift import api
from gradsift.cli import app
from gradsift.dashboard.server import create_app
from gradsift.demo.sequence import Result
from gradsift.records import Finding
from gradsift.tables import TABLE_NAMES
from tests import zoo
from tests.command import cli

DOCS = Path(__file__).parent.parent / "docs"
REFERENCE = (DOCS / "reference.md").read_text("utf-8")

CALLS = {
    "profile": "(model, optimizer, *, db=None, name=None, steps=1000, detail='standard', "
    "probes=True, start_step=0, log_to=None)",
    "apply": "(model, optimizer, policy, *, total_steps=None, db=None, name=None, start_step=0)",
    "recommend": "(db=None, *, run=None, total_steps=None, goal='balanced', min_cosine=0.99)",
    "trial": "(train, policy, *, total_steps, metric, mode='min', seeds=3, target=None, db=None)",
    "load": "(db=None, *, run=None)",
    "log": "(**values)",
}
CALLBACK = "(policy=None, *, db=None, name=None, steps=1000)"
RUN = {"id", "name", "log(**metrics)", "close()"}
APPLIED_RUN = RUN | {"state_dict()", "load_state_dict(state_dict)"}
STORED_RUN = {"id", "name", "status", "steps", "frame(table)"}

POLICY = "format seed guards rules reason predicted source"
SECTIONS = {
    "guards": "warmup ramp min_gap max_skipped min_density backoff reason",
    "predicted": "time_saved",
    "source": "run model",
}
GUARDS = {"warmup": 0.1, "ramp": 0.1, "min_gap": 3, "max_skipped": 0.3, "min_density": 0.05}
EVERY_RULE = "kind layers exclude after until reason"
RULES = {
    "rows": {"variance": 0.2},
    "freeze": {"clear_flags": True},
    "periodic": {"skip_every": 3, "fill": "stale"},
    "magnitude": {"threshold": 0.5, "fill": "stale"},
    "fisher": {"fraction": 0.2, "update_every": 3, "fill": "stale"},
    "branch_drop": {"rate": 0.3},
    "highway": {"k": 2, "gamma": 0.2, "min_cosine": 0.99, "max_k": 8},
}

#: Besides --db, which they all take.
COMMANDS = {
    "demo": "--workload=gpt --quick --no-serve --host=127.0.0.1 --port=8050 --json",
    "dashboard": "--host=127.0.0.1 --port=8050 --root-path",
    "run": "SCRIPT ARGUMENTS --policy --total-steps --start-step --steps=1000 --log-to --model "
    "--name --metric --pattern",
    "trial": "SCRIPT ARGUMENTS --policy --total-steps --metric --mode --pattern --seeds=3 --model "
    "--json",
    "runs": "--json",
    "delete": "RUN",
    "report": "--run --json --html --force --group",
    "recommend": "-o --output --total-steps --goal=balanced --min-cosine=0.99 --run --force --json",
    "check": "FILE --run --total-steps --json",
    "export": "--table=gradients --format -o --output --run --force",
    "compare": "A B --control --metric --mode --target --json",
}
ROUTES = {
    "/health": "",
    "/runs": "limit offset",
    "/runs/{run_id}": "",
    "/runs/{run_id}/policy": "total_steps goal min_cosine format",
    "/runs/{run_id}/tables/{table}": "limit offset layer from_step",
    "/runs/{run_id}/tables/{table}.csv": "",
    "/compare": "a b control metric mode target",
}
TABLES = {
    "gradients": "step parameter layer grad_norm grad_norm_ema weight_norm cosine update_ratio "
    "density loss_decrease repeated stuck fisher snr grad_norm_before_clip",
    "steps": "step wall_ms data_ms optimizer_ms lr overhead_ms traced eval_ms backward_ms "
    "unplaced_ms clipped norm_before_clip page_faults system_share held_by communication_ms "
    "slowest_rank lag_ms",
    "timings": "step layer forward_ms backward_ms input_grad_ms weight_grad_ms optimizer_ms "
    "zero_rows",
    "kernels": "step layer kernel calls total_ms flops bytes",
    "histograms": "step parameter low high share",
    "heads": "step layer mean_cosine max_cosine",
    "highway": "step scope layer k gamma cosine relative_error",
    "skips": "step layer rule",
    "metrics": "step name value",
    "activations": "step layer mean std abs_max zero_share dead_share saved_bytes",
}
#: A result may hold more, which is private.
RESULTS = {
    "run": "id name kind status steps planned_steps model device detail started notes",
    "report": "run verdict advice time policy notes findings layers highway time_saved held spikes",
    "time": "step_ms data_ms forward_ms backward_ms unplaced_ms optimizer_ms overhead",
    "finding": "kind severity layers evidence advice first_step time_at_stake",
    "layer": "layer elements forward_ms backward_ms grad_norm cosine update_ratio density snr "
    "progress redundancy zero_rows",
    "highway": "k gamma cosine min_cosine speedup",
    "comparison": "a b control measured_saving saving_deviation predicted_saving metric "
    "target_metric target against_baseline against_control verdict summary policy notes others",
    "side": "id name runs steps step_ms seconds metrics quality seconds_to_target",
    "difference": "mean deviation pairs over",
    "demo": "profile_id policy_file advice baseline policy control predicted_saving "
    "measured_saving",
}


def signature(function):
    """Without the annotations, whose names are private."""
    found = inspect.signature(function).parameters.values()
    return str(inspect.Signature([one.replace(annotation=one.empty) for one in found]))


def members(thing, base=object):
    """All that has no underscore and is not inherited from a library."""
    found = {n: getattr(thing, n) for n in dir(thing) if n[0] != "_" and not hasattr(base, n)}
    return {name + signature(value) if callable(value) else name for name, value in found.items()}


def undocumented(names, text):
    code = " ".join(re.findall(r"`+([^`]+)`+", text))
    return {re.split("[(=]", name)[0] for name in names} - set(re.findall(r"[\w-]+", code))


def section(heading):
    return REFERENCE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]


def row(start, under):
    """The reference's table row that starts with this name."""
    return re.search(rf"^\| `{re.escape(start)}[`( ?].*", section(under), re.MULTILINE)[0]


def test_the_package():
    assert {name: signature(getattr(gradsift, name)) for name in CALLS} == CALLS
    assert set(gradsift.__all__) == {*CALLS, "Policy", "GradsiftError", "GradsiftWarning"}
    assert set(dir(gradsift)) == {*gradsift.__all__, "__version__"}
    assert cli("--version") == f"gradsift {gradsift.__version__}\n"
    assert issubclass(gradsift.GradsiftWarning, UserWarning)
    assert not undocumented(dir(gradsift), REFERENCE)
    for name in CALLS:
        assert not undocumented(
            inspect.signature(getattr(gradsift, name)).parameters, row(name, under="Python")
        )


def test_the_runs(policy):
    _, model, optimizer = zoo.start("mlp")
    with gradsift.profile(model, optimizer) as run:
        assert members(run) == RUN
    with gradsift.apply(model, optimizer, policy()) as run:
        assert members(run) == APPLIED_RUN
    assert members(gradsift.load()) == STORED_RUN
    assert not undocumented(APPLIED_RUN | STORED_RUN, REFERENCE)


@pytest.mark.parametrize("framework", ["lightning", "transformers"])
def test_a_callback_adds_nothing_to_its_frameworks_own(framework):
    module = importlib.import_module(f"gradsift.integrations.{framework}")
    assert module.__all__ == ["GradsiftCallback"]
    callback = module.GradsiftCallback
    assert signature(callback) == CALLBACK
    assert members(callback(), *callback.__bases__) == set()


def test_the_policy():
    rules = [{"kind": kind, "layers": kind, **keys} for kind, keys in RULES.items()]
    policy = gradsift.Policy(format=1, rules=rules, predicted={"time_saved": 0.2}, source={})
    assert members(policy, pydantic.BaseModel) == {*POLICY.split(), "load(path)", "save(path)"}
    assert dict(policy.guards) == GUARDS | {"backoff": True, "reason": None}
    keys = [*POLICY.split(), *EVERY_RULE.split()]
    for name, own in SECTIONS.items():
        assert list(dict(getattr(policy, name))) == own.split()
        keys += own.split()
    for rule, (kind, own) in zip(policy.rules, RULES.items(), strict=True):
        assert dict(rule) == dict.fromkeys(EVERY_RULE.split()) | own | {
            "kind": kind,
            "layers": (kind,),
            "exclude": (),
        }
        keys += [kind, *own]
    pages = ((DOCS / f"{name}.md").read_text("utf-8") for name in ("policies", "rules", "highway"))
    assert not undocumented(keys, "".join(pages))


def test_the_commands():
    def spelt(parameter):
        if parameter.param_type_name == "argument":
            return [parameter.name.upper()]
        default = f"={parameter.default}" if parameter.default else ""
        return [flag + default for flag in (*parameter.opts, *parameter.secondary_opts)]

    commands = typer.main.get_command(app).commands
    assert commands.keys() == COMMANDS.keys()
    for name, command in commands.items():
        found = [word for parameter in command.params for word in spelt(parameter)]
        found.remove("--db")
        assert found == COMMANDS[name].split()
        flags = [word for word in found if word.startswith("-") and word != "--output"]
        assert not undocumented(flags, row(name, under="Commands"))


def test_the_routes(runs_db):
    client = TestClient(create_app(runs_db), base_url="http://localhost")
    paths = client.get("/api/openapi.json").json()["paths"]
    assert {path: list(methods) for path, methods in paths.items()} == {p: ["get"] for p in ROUTES}
    for path, expected in ROUTES.items():
        found = [p["name"] for p in paths[path]["get"].get("parameters", ()) if p["in"] == "query"]
        assert found == expected.split()
        assert not undocumented(
            found, row("GET /api" + path.format(run_id="ID", table="T"), under="HTTP")
        )
    page = client.get("/api/runs/1/tables/steps").json()
    assert list(page) == ["total", "offset", "limit", "rows"]


def test_the_tables(runs_db):
    run = gradsift.load(runs_db, run=1)
    assert {name: " ".join(run.frame(name).columns) for name in TABLE_NAMES} == TABLES
    for name, columns in TABLES.items():
        assert f"| `{name}` | `{', '.join(columns.split())}`" in REFERENCE


def test_the_results(runs_db):
    def printed(*command):
        return json.loads(cli(*command, "--db", runs_db, "--json"))

    report, compared = printed("report", "--run", 1), printed("compare", 2, 3)
    comparison = api.compare(runs_db, 2, 3, None, None, None, None)  # As `trial` returns it.
    found = {
        "run": [printed("runs")[0], report["run"]],
        "report": [report],
        "time": [report["time"]],
        "finding": [field_names(Finding)],
        "layer": report["layers"],
        "highway": [report["highway"]],
        "comparison": [compared, members(comparison)],
        "side": [compared["a"], members(comparison.a)],
        "difference": [compared["against_baseline"], members(comparison.against_baseline)],
        "demo": [field_names(Result)],
    }
    for name, keys in RESULTS.items():
        assert found[name] and all(set(keys.split()) <= set(one) for one in found[name]), name
        assert not undocumented(keys.split(), section("Results"))


def field_names(record):
    """The JSON keys of a result that would be slow or chancy to produce."""
    return [field.name for field in dataclasses.fields(record)]
