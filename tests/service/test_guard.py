import socket

import pytest
from fastapi.testclient import TestClient

from meshplan.planner.service.app import create_app
from meshplan.planner.service.settings import MAX_BODY_BYTES, Settings

JSON = {"Content-Type": "application/json"}
SITE = "https://dashboard.example"


def in_process(**settings):
    """Without the lifespan, so no worker starts."""
    return TestClient(create_app(Settings(**settings)), base_url="http://localhost")


@pytest.mark.parametrize(
    "options",
    [("--host", "0.0.0.0"), ("--host", "::"), ("--host", ""), ("--cors-origin", "*"), ("--cors-origin", f"{SITE}/")],
)
def test_an_unsafe_set_up_is_refused_before_anything_listens(cli, monkeypatch, db, options):
    monkeypatch.delenv("MESHPLAN_TOKEN", raising=False)
    monkeypatch.setattr("meshplan.planner.cli.serve._bind", lambda *address: pytest.fail("it went on to bind"))
    outcome = cli("serve", *options)
    assert (outcome.code, db.exists()) == (2, False)
    assert options[0] in outcome.err


def test_a_port_in_use_is_an_ordinary_error(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        outcome = cli("serve", "--port", taken.getsockname()[1])
    assert outcome.code == 2
    assert "cannot listen" in outcome.err


def test_every_route_with_data_needs_the_token():
    client = in_process(token="sesame")
    paths = client.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods if path != "/"]
    assert len(routes) > 10
    for method, path in routes:
        for given in ({}, {"Authorization": "Bearer sesam"}, {"Authorization": "sesame"}):
            assert client.request(method, path, headers=given).status_code == 401, path
    assert client.get("/v1/gpus", headers={"Authorization": "Bearer sesame"}).is_success
    assert all(client.get(path).is_success for path in ("/", "/ui", "/ui/main.js", "/docs"))


def test_without_a_token_only_loopback_names_are_answered():
    client = in_process()
    answers = {host: client.get("/v1/gpus", headers={"Host": host}).status_code for host in ("[::1]:80", "a.example")}
    assert answers == {"[::1]:80": 200, "a.example": 403}


def test_cors_is_off_unless_origins_are_given():
    def allowed(client, origin):
        asking = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        return client.options("/v1/estimate", headers=asking).headers.get("Access-Control-Allow-Origin")

    client = in_process(token="sesame", cors_origins=(SITE,))
    assert (allowed(client, SITE), allowed(client, "https://other.example")) == (SITE, None)
    assert allowed(in_process(), SITE) is None


def test_a_body_that_another_site_could_send_without_asking_is_refused(server, job):
    response = server.post("/v1/searches", json=job, headers={"Content-Type": "text/plain"})
    assert response.status_code == 422
    assert "application/json" in response.text


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(("size", "status"), [(MAX_BODY_BYTES, 422), (MAX_BODY_BYTES + 1, 413)])
def test_a_body_past_the_limit_gets_413(server, chunked, size, status):
    body = b"{}".ljust(size)
    assert server.post("/v1/estimate", content=iter([body]) if chunked else body, headers=JSON).status_code == status


def test_only_the_pages_own_files_are_served(server):
    assert server.get("/ui/style.css").is_success
    assert server.get("/ui/%2e%2e/app.py").status_code == 404
