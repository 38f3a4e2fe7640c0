FLAGS = "pretrain_gpt.py --seq-length 1024 --micro-batch-size 2 --bf16 --tensor-model-parallel-size $TP"


def test_pasted_texts_give_a_job_and_read_no_file(server, tmp_path):
    (tmp_path / "sizes.sh").write_text("TP=4\n")
    script = {"name": "run.sh", "text": f"source {tmp_path}/sizes.sh\ntorchrun --nproc_per_node 8 {FLAGS}"}
    refused = server.post("/v1/import", json={"files": [script], "job": {"model": "gpt2"}})
    assert refused.status_code == 422
    assert {"job.cluster.gpu", "job.layout.tp"} <= {problem["field"] for problem in refused.json()["detail"]}
    files = [script, {"name": "sizes.sh", "text": "TP=2"}]
    answer = server.post("/v1/import", json={"files": files, "job": {"model": "gpt2", "cluster": {"gpu": "h100"}}})
    assert server.post("/v1/estimate", json=answer.json()["job"]).json()["layout"]["dp"] == 4
