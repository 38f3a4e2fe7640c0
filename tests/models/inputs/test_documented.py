"""The reference pages say what the code does."""

import re
from pathlib import Path

from meshplan.models.base import limits
from meshplan.models.base.fields import key_paths
from meshplan.models.catalogue.huggingface.families import FAMILIES
from meshplan.models.files.documents import parse_document
from meshplan.models.hardware.gpu import Gpu
from meshplan.models.inputs.job_file import JobFile
from meshplan.models.inputs.jobs import load_job
from meshplan.models.inputs.runs import read_runs

DOCS = Path(__file__).parents[3] / "docs"


def page(name):
    return (DOCS / name).read_text(encoding="utf-8")


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", page(name), re.DOTALL)


def test_every_field_and_family_is_documented():
    assert [path for path in key_paths(JobFile) if f"`{'.'.join(path[1:] or path)}`" not in page("job-file.md")] == []
    assert [name for name in (*Gpu.model_fields, *FAMILIES) if f"`{name}`" not in page("models.md")] == []


def test_the_samples_load(tmp_path):
    least = parse_document(blocks("job-file.md", "yaml")[0])
    names = [load_job(least | parse_document(text)).cluster.gpus[0].name for text in blocks("models.md", "yaml")]
    assert names == ["H100_80G_SXM (memory_gib=95, hbm_gb_per_s=2400)", "X1"]
    (tmp_path / "runs.jsonl").write_text(blocks("job-file.md", "json")[0])
    assert read_runs(tmp_path / "runs.jsonl")[0].job.layout.cp == (2,)


def test_the_stated_limits_are_the_real_ones():
    rows = {
        "a job file": f"{limits.MAX_JOB_BYTES // 2**10} KiB",
        "a model config": f"{limits.MAX_CONFIG_BYTES // 2**20} MiB",
        "an nccl-tests log": f"{limits.MAX_DATA_BYTES // 2**20} MiB",
        "nesting": f"{limits.MAX_NESTING} levels",
        "YAML": f"{limits.MAX_YAML_ALIASES} aliases, and {limits.MAX_YAML_VALUES:,} values",
        "`pp`": f"{limits.MAX_LAYERS:,}",
        "GPUs": f"{limits.MAX_GPUS:,}",
        "`seq_len`": f"{limits.MAX_SEQ_LEN:,}",
        "`global_batch_size`": f"{limits.MAX_GLOBAL_BATCH_SIZE:,}",
        "`vpp`": f"{limits.MAX_VPP}",
        "searches for an allocation": f"{limits.MAX_SWEEP_CELLS:,}",
    }
    assert [what for what, most in rows.items() if not re.search(rf"{what} \| {most}\b", page("job-file.md"))] == []
