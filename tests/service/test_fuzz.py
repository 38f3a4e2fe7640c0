import random
import subprocess
import sys
from collections import Counter

import pytest

pytestmark = pytest.mark.slow

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


def test_schemathesis_finds_no_500_and_nothing_undocumented(serving, db, job, tmp_path):
    pytest.importorskip("schemathesis")
    with serving(db, "--workers", "1") as server:
        server.wait(server.start(job))  # so that ids 1 to 4 exist
        operations = sum(map(len, server.get("/openapi.json").json()["paths"].values()))
        options = f"--checks {CHECKS} --phases examples,fuzzing --max-examples 12 --seed 1 --suppress-health-check all"
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", *options.split()]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:]
    assert f"Tested: {operations}" in done.stdout


def test_odd_but_well_formed_requests_never_give_500(server):
    """Bodies made from the schema alone seldom name a real model, so they do not reach the engine. These do."""
    pick, statuses = random.Random(7).choice, Counter()
    models = [model["name"] for model in server.get("/v1/models").json()]
    gpus = [gpu["name"] for gpu in server.get("/v1/gpus").json()]
    degrees = [1] * 8 + [2, 2, 3, 4, 8, 64]
    for _ in range(120):
        model, gpu = pick(models), pick(gpus)
        train = {"seq_len": pick([1, 7, 4096, 2**24]), "global_batch_size": pick([1, 48, 768])}
        train["total_tokens"] = pick([None, 1, 10**18])
        job = {
            "model": model,
            "cluster": {"gpu": gpu},
            "train": train | {"precision": pick(["bf16", "bf16", "fp8", "fp32"])},
            "software": {"framework": pick(["megatron", "torchtitan", "deepspeed", "transformers"])},
            "layout": {axis: pick(degrees) for axis in ("dp", "tp", "pp", "cp", "ep", "vpp")}
            | {"zero": pick(range(4))},
        }
        to = job["software"]["framework"].replace("transformers", "accelerate")
        legacy = {
            "sim": {"model": model, "train": train | {"num_micro_batches": pick([None, 1, 5, 2**20])}},
            "gpu": {"gpu_sku": gpu},
            "parallel": {f"{axis}_size": pick(degrees) for axis in ("dp", "tp", "pp", "ep")},
        }
        requests = {"/v1/estimate": job, "/v1/timeline": job, f"/v1/export?to={to}": job, "/tab2/analyze": legacy}
        if pick(range(6)) == 0:
            legacy["sim"]["train"]["tab1_pod_sizes"] = [pick([1, 3, 24, 4096])]
            requests["/tab1/analyze"] = legacy | {"gpu_skus": [gpu]}
        for route, body in requests.items():
            response = server.post(route, json=body)
            assert response.status_code in (200, 422), (route, body, response.text)
            statuses[response.status_code] += 1
    assert statuses[200] > 100
