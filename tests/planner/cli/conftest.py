import pytest

JOB = """\
model: llama-3.2-1b
cluster: {gpu: H100_80G_SXM, num_gpus: 8, price_per_gpu_hour: 2.5}
train: {seq_len: 2048, global_batch_size: 64, total_tokens: 100B}
search: {top: 3, refine: false}
"""


@pytest.fixture
def job_file(tmp_path):
    path = tmp_path / "small.yaml"
    path.write_text(JOB)
    return path


@pytest.fixture
def searched(cli, job_file):
    """The JSON of one stored search."""
    return cli("search", job_file, "--json").json
