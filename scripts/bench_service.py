"""Times a `meshplan serve` that it starts on loopback, with a database of its own.

python scripts/bench_service.py [--seconds S]

Exits 1 when a target is missed: 100 estimates a second, no error with 32 clients while two searches run, and
/tab1/analyze for DeepSeek-V3 within 10 s.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

CLIENTS = 32
TARGET_ESTIMATES_PER_S = 100
TARGET_TAB1_S = 10
LONG_SEARCH = {
    "model": "deepseek-v3",
    "cluster": {"gpu": ["H100", "H200", "B200", "H800"], "num_gpus": list(range(1920, 30_000, 960))},
    "train": {"seq_len": 8192, "global_batch_size": 30720},
    "software": {"framework": "generic"},
    "search": {"top": 1000, "degrees": "any", "time_budget_s": 600},
}
TAB1 = {"sim": {"model": "deepseek-v3", "train": {"seq_len": 4096, "global_batch_size": 4096, "total_tokens": 14800}}}


class Client:
    def __init__(self, port: int):
        self._connection = HTTPConnection("127.0.0.1", port, timeout=120)

    def call(self, method: str, path: str, body: Any = None) -> Any:
        try:
            self._connection.request(
                method, path, body and json.dumps(body).encode(), {"Content-Type": "application/json"}
            )
            response = self._connection.getresponse()
            text = response.read()
        except OSError:
            self._connection.close()
            raise
        if response.status >= 300:
            raise OSError(f"{path}: {response.status} {text!r}")
        return json.loads(text)


def some_job(chance: random.Random) -> dict[str, Any]:
    """One of thousands, so that a cache of answers would not help."""
    model, ep = chance.choice([("llama-3.1-8b", 1), ("llama-3.1-70b", 1), ("mixtral-8x7b", 8), ("deepseek-v3", 16)])
    return {
        "model": model,
        "cluster": {"gpu": chance.choice(["H100", "A100 80G", "B200"]), "num_gpus": chance.choice([256, 512, 1024])},
        "train": {"seq_len": chance.choice([2048, 4096, 8192]), "global_batch_size": 2048},
        "layout": {
            "tp": chance.choice([1, 2, 4, 8]),
            "pp": chance.choice([1, 2, 4, 8]),
            "ep": ep,
            "micro_batch_size": chance.choice([1, 2]),
            "recompute": chance.choice(["none", "selective", "full"]),
        },
    }


def hammer(port: int, seed: int, until_s: float, health: bool) -> tuple[list[float], int]:
    """Latencies, and the number of errors."""
    client, chance, latencies_s, errors = Client(port), random.Random(seed), [], 0
    while (start_s := time.perf_counter()) < until_s:
        try:
            client.call("GET", "/") if health else client.call("POST", "/v1/estimate", some_job(chance))
            latencies_s.append(time.perf_counter() - start_s)
        except OSError as error:
            errors += 1
            print(error, file=sys.stderr)
        time.sleep(0.05 if health else 0)
    return latencies_s, errors


def load(label: str, port: int, clients: int, seconds: float, server_pid: int) -> tuple[float, int]:
    """Estimates a second, and errors."""
    start_s, start_cpu_s = time.perf_counter(), cpu_time_s(server_pid)
    with ThreadPoolExecutor(clients + 1) as threads:
        *estimates, health = threads.map(lambda n: hammer(port, n, start_s + seconds, n == clients), range(clients + 1))
    latencies_s = [latency for own, _ in estimates for latency in own]
    rate = len(latencies_s) / (time.perf_counter() - start_s)
    errors = health[1] + sum(count for _, count in estimates)
    cpu_ms = 1e3 * (cpu_time_s(server_pid) - start_cpu_s) / len(latencies_s)
    print(f"{label}: {rate:.0f} estimates/s, {errors} errors, {cpu_ms:.1f} ms of server CPU each")
    print(f"  estimate {quantiles(latencies_s)}; GET / {quantiles(health[0])}")
    return rate, errors


def quantiles(latencies_s: list[float]) -> str:
    cuts = statistics.quantiles(latencies_s, n=100, method="inclusive")
    return f"median {cuts[49] * 1e3:.1f} ms, p99 {cuts[98] * 1e3:.0f} ms"


def cpu_time_s(pid: int) -> float:
    """NaN where there is no /proc."""
    stat = Path(f"/proc/{pid}/stat")
    if not stat.exists():
        return float("nan")
    user, system = stat.read_text().rpartition(") ")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def measure(port: int, seconds: float, server_pid: int) -> bool:
    tab1_times_s = []
    for _ in range(2):
        start_s = time.perf_counter()
        rows = Client(port).call("POST", "/tab1/analyze", TAB1)["gpu_rows"]
        tab1_times_s.append(time.perf_counter() - start_s)
    schemes = sum(len(row["feasible_schemes"]) for row in rows)
    print(f"tab 1, DeepSeek-V3: {tab1_times_s[0]:.1f} s at start-up, then {tab1_times_s[1]:.1f} s; {schemes} schemes")
    rate, idle_errors = load("1 client", port, 1, seconds, server_pid)
    searches = [f"/v1/searches/{Client(port).call('POST', '/v1/searches', LONG_SEARCH)['id']}" for _ in range(2)]
    _, errors = load(f"{CLIENTS} clients, two searches", port, CLIENTS, seconds, server_pid)
    statuses = [Client(port).call("GET", search)["status"] for search in searches]
    print(f"  the searches afterwards: {', '.join(statuses)}")
    met = rate >= TARGET_ESTIMATES_PER_S and max(tab1_times_s) <= TARGET_TAB1_S
    return met and not errors + idle_errors and statuses == ["running"] * 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10.0, help="of each load")
    seconds = parser.parse_args().seconds
    with tempfile.TemporaryDirectory() as folder:
        options = ["--port", "0", "--workers", "2", "--json", "--db", f"{folder}/bench.db"]
        command = [sys.executable, "-m", "meshplan.planner.cli.main", "serve", *options]
        environment = {name: value for name, value in os.environ.items() if name != "MESHPLAN_TOKEN"}
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as server:
            try:
                assert server.stdout is not None
                met = measure(int(json.loads(server.stdout.readline())["url"].rpartition(":")[2]), seconds, server.pid)
            finally:
                server.terminate()
    print("every target was met" if met else "a target was missed")
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
