import meshplan


def test_the_route_answers_as_the_function_does(server, job):
    job["layout"] = {"pp": 1, "cp": 1, "zero": 1, "recompute": "none"}
    answer = server.post("/v1/trials", json={"job": job, "count": 3})
    assert answer.json() == meshplan.trials(job, server.db, count=3).model_dump(mode="json")

    among = [{"id": "a", "job": job | {"layout": {"tp": 2}}}]
    assert server.post("/v1/trials", json={"among": among}).json()["trials"][0]["id"] == "a"
    local = [{"id": "a", "job": job | {"model": "./config.json"}}]
    for bad in ({}, {"job": job, "among": among}, {"job": job, "count": 0}, {"among": []}, {"among": local}):
        assert server.post("/v1/trials", json=bad).status_code == 422
