import csv
import io
import json
from pathlib import Path
from unittest.mock import Mock
from urllib.parse import urlencode

import pytest
from fastapi.testclient import TestClient

import gradsift
from gradsift.dashboard.run_cache import RunCache
from gradsift.dashboard.server import asgi, router
from gradsift.dashboard.server.access import checked_root
from gradsift.dashboard.server.asgi import create_app
from gradsift.dashboard.ui.links import Links
from tests.dashboard.names import HOSTILE


@pytest.fixture(scope="module")
def client(zoo_db):
    return TestClient(create_app(zoo_db), base_url="http://localhost:8050")


def strict(response):
    assert response.status_code == 200
    return json.loads(response.text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def test_the_api_serves_runs_reports_and_the_policy_without_writing(client, zoo_db):
    before = zoo_db.read_bytes()
    assert client.get("/api/health").json() == {"status": "ok"}
    listed = client.get("/api/runs?offset=1&limit=2")
    assert [run["name"] for run in listed.json()] == ["baseline", "faster"]
    assert listed.headers["x-total-count"] == "6"
    assert "should save" in client.get("/api/runs/1").json()["verdict"]
    for syntax in ("json", "yaml"):
        text = client.get(f"/api/runs/1/policy?total_steps=300&format={syntax}").content
        Path(f"policy.{syntax}").write_bytes(text)
        expected = gradsift.recommend(zoo_db, run=1, total_steps=300)
        assert gradsift.Policy.load(f"policy.{syntax}") == expected
    assert strict(client.get("/api/compare?a=2&b=3"))["b"]["name"] == "faster"
    assert "/runs/{run_id}/tables/{table}" in client.get("/api/openapi.json").json()["paths"]
    assert zoo_db.read_bytes() == before


def test_pages_of_a_table_add_up_to_the_frame(client, zoo_db):
    frame = gradsift.load(zoo_db, run=4).frame("gradients").query("layer == 'stem' and step >= 7")
    address = "/api/runs/4/tables/gradients?layer=stem&from_step=7&limit=20&offset="
    pages = [strict(client.get(f"{address}{offset}")) for offset in (0, 20, 40, 60)]
    assert {one["total"] for one in pages} == {len(frame)} == {46}
    assert [row["grad_norm"] for one in pages for row in one["rows"]] == list(frame.grad_norm)


def test_a_diverged_run_is_valid_json_and_its_names_are_no_formulas(client):
    assert strict(client.get("/api/runs/6"))["findings"][0]["kind"] == "nonfinite"
    rows = strict(client.get("/api/runs/6/tables/gradients", params={"layer": HOSTILE[2]}))["rows"]
    assert (rows[-1]["grad_norm"], rows[-1]["cosine"]) == ("NaN", None)
    table = client.get("/api/runs/6/tables/gradients.csv")
    assert table.headers["content-disposition"] == 'attachment; filename="run-6-gradients.csv"'
    layers = {row["layer"] for row in csv.DictReader(io.StringIO(table.text))}
    assert layers == {HOSTILE[0], "'=1+1", HOSTILE[2]}


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/api/runs/99", 404),
        ("/api/runs/1/tables/nothing", 404),
        ("/api/compare?a=1&b=99", 404),
        ("/api/nothing", 404),
        ("/api/docs", 404),
        ("/api/runs/x", 422),
        ("/api/runs?limit=0", 422),
        ("/api/runs/1/tables/steps?limit=10001", 422),
        (f"/api/runs/{10**30}", 404),
        (f"/api/compare?a=1&b=2&control={10**30}", 404),
        ("/api/runs?offset=-1", 422),
        (f"/api/runs?offset={10**12 + 1}", 422),
        (f"/api/runs/1/tables/steps?offset={10**30}", 422),
        (f"/api/runs/1/tables/steps?from_step={10**30}", 422),
        (f"/api/runs/1/policy?total_steps={10**30}", 422),
        ("/api/runs/1/tables/steps?layer=head", 422),
        ("/api/runs/3/policy", 422),
        ("/api/runs/1/policy?total_steps=0", 422),
        ("/api/runs/1/policy?min_cosine=nan", 422),
        ("/api/compare?a=2&b=3&metric=f1", 422),
        ("/api/compare?a=2&b=3&target=nan", 422),
    ],
)
def test_a_bad_request_gets_a_reason(client, path, status):
    response = client.get(path)
    assert response.status_code == status
    assert response.json()["detail"].strip()


def test_the_largest_allowed_arguments_are_answered(client):
    most = 10**12
    found = strict(client.get(f"/api/runs/1/tables/steps?limit=10000&offset={most}"))
    assert (found["total"], found["rows"]) == (40, [])
    assert strict(client.get(f"/api/runs/1/policy?total_steps={most}"))["reason"]
    assert client.get("/api/runs?limit=10001").json()["detail"].startswith("limit: ")


def test_the_limits_on_a_policy_hold_in_the_dashboard(client, zoo_db):
    layers = json.dumps([f"*.{number}" for number in range(1001)])
    query = urlencode({"fisher.on": "true", "fisher.layers": layers})
    drawn = router.draw(RunCache(zoo_db), Links(""), f"/runs/1/policy?{query}")
    assert "over 1000 names with a *" in str(drawn.builder.parts["text", "outcome"])
    assert client.post("/_dash-update-component", json="x" * 8_000_001).status_code == 413


@pytest.mark.parametrize("path", ["/", "/api/runs", "/_dash-layout"])
def test_on_loopback_a_foreign_host_header_is_refused(client, path):
    for host in ("example.invalid", "localhost.example.invalid", "example.invalid@localhost", ""):
        assert client.get(path, headers={"host": host}).status_code == 400
    for host in ("[::1]:9000", "LOCALHOST", "127.0.0.1:9000"):
        assert client.get(path, headers={"host": host}).status_code == 200


@pytest.mark.parametrize("root", ["", "/lab"])
def test_a_token_guards_everything_but_the_health_check(runs_db, root):
    app = create_app(runs_db, local_only=False, token="sésame", root=root)
    client = TestClient(app, base_url="http://trainer.invalid")
    assert client.get(f"{root}/api/health").status_code == 200
    for path in ("/", "/runs/1", "/api/runs", "/api/openapi.json", "/_dash-layout", "/api/health/"):
        assert client.get(root + path).status_code == 401
        assert client.get(root + path, params={"token": "wrong"}).status_code == 401
    assert client.post(f"{root}/_dash-update-component", json={}).status_code == 401
    assert "<form>" in client.get(f"{root}/", headers={"accept": "text/html"}).text
    bearer = {"authorization": "Bearer sésame".encode()}
    assert client.get(f"{root}/api/runs", headers=bearer).status_code == 200
    assert not client.cookies
    assert client.get(f"{root}/", params={"token": "sésame"}).status_code == 200
    assert client.get(f"{root}/_dash-layout").status_code == 200


def test_a_prefix_works_whether_or_not_the_proxy_takes_it_off(runs_db):
    client = TestClient(create_app(runs_db, root="/lab"), base_url="http://localhost")
    for prefix in ("", "/lab"):
        assert client.get(f"{prefix}/api/openapi.json").json()["servers"] == [{"url": "/lab/api"}]
        assert 'src="/lab/assets/app.js' in client.get(f"{prefix}/runs/1").text
    for wrong in ("https://example.invalid/lab", "/a b", "/..", '/"><b>'):
        with pytest.raises(gradsift.GradsiftError, match="plain path"):
            checked_root(wrong)


@pytest.mark.parametrize("given", ["", "mine"])
def test_away_from_loopback_a_token_is_always_required(runs_db, monkeypatch, capsys, given):
    class PublicSocket:
        """Claims to listen on every interface, and opens nothing."""

        def getsockname(self):
            return "0.0.0.0", 8050

    apps = []
    monkeypatch.setenv("GRADSIFT_TOKEN", given)
    monkeypatch.setattr(asgi, "gc", Mock())
    monkeypatch.setattr(asgi, "sys", Mock())
    monkeypatch.setattr("uvicorn.Server.run", lambda self, sockets: apps.append(self.config.app))
    asgi.serve(runs_db, PublicSocket())
    said = capsys.readouterr().err
    assert "mine" not in said
    token = given or said.split("?token=")[1].split()[0]
    client = TestClient(apps[0], base_url="http://trainer.invalid")
    assert client.get("/api/runs").status_code == 401
    assert client.get("/api/runs", params={"token": token}).status_code == 200
