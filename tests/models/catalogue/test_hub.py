"""Hub ids, through the real client against a mock Hub on this machine."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

CONFIG = json.dumps({"model_type": "llama", "num_hidden_layers": 3}).encode()
ANSWERS = {
    "/acme/tiny/resolve/main/config.json": (200, None),
    "/acme/tiny/resolve/v2/config.json": (200, None),
    "/acme/tiny/resolve/v3/config.json": (404, "RevisionNotFound"),
    "/acme/gated/resolve/main/config.json": (403, "GatedRepo"),
    "/acme/gguf/resolve/main/config.json": (404, "EntryNotFound"),
    **{f"/acme/{status}/resolve/main/config.json": (status, "Other") for status in (403, 429, 503)},
}
CLIENT = """
import sys, time
time.sleep = lambda seconds: None  # between the client's retries
from meshplan.models.catalogue import load_model
from meshplan.models.base.errors import InputError

for reference in sys.argv[1:]:
    try:
        model = load_model(reference.removeprefix("!"), allow_files=not reference.startswith("!"))
        print(model.name, model.num_layers)
    except InputError as error:
        print(error)
"""


class MockHub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.paths.append(self.path)
        status, error = ANSWERS.get(self.path, (404, "RepoNotFound"))
        self.send_response(status)
        headers = {"X-Error-Code": error} if error else {"ETag": '"abc"', "X-Repo-Commit": "a" * 40}
        for name, value in (headers | {"Content-Length": 0 if error else len(CONFIG)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        return status

    def do_GET(self):
        if self.do_HEAD() == 200:
            self.wfile.write(CONFIG)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHub) as server:
        server.paths = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def load(hub, folder, *references, offline=False):
    """In a process of its own, since the client reads its settings on import."""
    env = {
        name: value for name, value in os.environ.items() if "PROXY" not in name.upper() and not name.startswith("HF_")
    }
    env |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(folder)}
    env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": str(int(offline))}
    command = [sys.executable, "-c", CLIENT, *references]
    return subprocess.run(command, env=env, cwd=folder, capture_output=True, text=True, check=True).stdout.splitlines()


def test_only_the_config_is_fetched_and_it_is_kept_for_offline_use(hub, tmp_path):
    assert load(hub, tmp_path, "acme/tiny", "acme/tiny@v2") == ["acme/tiny 3", "acme/tiny@v2 3"]
    assert hub.paths and all(path.endswith("/config.json") for path in hub.paths)
    cached, unknown = load(hub, tmp_path, "acme/tiny", "acme/other", offline=True)
    assert cached == "acme/tiny 3" and "cannot be reached" in unknown


def test_each_failure_has_its_own_message(hub, tmp_path):
    causes = {"acme/gated": "is gated", "acme/gone": "nor on the Hub", "acme/gguf": "has no config.json"}
    causes |= {"acme/tiny@v3": "revision", "acme/403": "forbidden", "acme/429": "rate limit", "acme/503": "unavailable"}
    for cause, message in zip(causes.values(), load(hub, tmp_path, *causes), strict=True):
        assert cause in message


def test_paths_and_forbidden_ids_never_reach_the_hub(hub, tmp_path):
    (tmp_path / "models" / "empty").mkdir(parents=True)
    assert len(load(hub, tmp_path, "!acme/tiny", "models/typo.json", "models/empty", "./typo", "../typo", "typo")) == 6
    assert hub.paths == []
