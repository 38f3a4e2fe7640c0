"""POST /v1/check."""

SCRIPT = "NPROC_PER_NODE=4 swift sft --model Qwen/Qwen3-8B --train_type full --max_length 8192 --deepspeed zero2 "


def test_a_pasted_script_is_checked_and_its_gaps_are_asked_for(server):
    files = [{"text": SCRIPT + "--per_device_train_batch_size 4"}]
    refused = server.post("/v1/check", json={"files": files})
    assert refused.status_code == 422 and "--gpu" in refused.text
    answer = server.post(
        "/v1/check", json={"files": files, "job": {"cluster.gpu": "h100", "search.refine": False}}
    ).json()
    assert answer["verdict"] == "does_not_fit"
    assert ["--use_liger_kernel true"] in [fix["edits"] for fix in answer["fixes"]]
    again = server.post("/v1/check", json={"job": answer["job"]}).json()
    assert again["estimate"] == answer["estimate"]
