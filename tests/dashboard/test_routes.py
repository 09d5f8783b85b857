from pathlib import Path

import pytest
from fastapi.testclient import TestClient

import gradsift
from gradsift.dashboard.server import create_app


@pytest.fixture
def client(runs_db):
    return TestClient(create_app(runs_db), base_url="http://localhost:8050")


def test_the_api_serves_runs_reports_and_the_policy_without_writing(client, runs_db):
    before = runs_db.read_bytes()
    assert client.get("/api/health").json() == {"status": "ok"}
    assert [run["name"] for run in client.get("/api/runs").json()] == [
        "watched",
        "baseline",
        "faster",
    ]
    assert "should save" in client.get("/api/runs/1").json()["verdict"]
    Path("policy.json").write_bytes(client.get("/api/runs/1/policy?total_steps=300").content)
    assert gradsift.Policy.load("policy.json") == gradsift.recommend(runs_db, total_steps=300)
    assert runs_db.read_bytes() == before


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/api/runs/99", 404),
        ("/api/nothing", 404),
        ("/api/docs", 404),
        ("/api/runs/x", 422),
        ("/api/runs/3/policy", 422),
        ("/api/runs/1/policy?total_steps=0", 422),
    ],
)
def test_a_bad_request_gets_a_reason(client, path, status):
    response = client.get(path)
    assert response.status_code == status
    assert response.json()["detail"]


@pytest.mark.parametrize("path", ["/", "/api/runs"])
def test_on_loopback_a_foreign_host_header_is_refused(client, path):
    assert client.get(path, headers={"host": "example.invalid"}).status_code == 400
    assert client.get(path, headers={"host": "[::1]:9000"}).status_code == 200
