import json
from pathlib import Path

import pytest

from meshplan.models.base.errors import InputError
from meshplan.models.inputs.runs import read_runs


def run(name, tp, measured):
    job = {"model": "llama-3.1-8b", "cluster": {"gpu": "H100", "num_gpus": 8}, "layout": {"tp": tp}}
    job["train"] = {"seq_len": 4096, "global_batch_size": 64}
    return {"id": name, "source": "lab", "job": job, "measured": measured}


RUNS = [run("é", 1, {"step_time_s": 1.234, "peak_allocated_gib": 61.5}), run("b", 2, {"oom": True})]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RUNS)
HEADER = "id,source,model,gpu,num_gpus,seq_len,global_batch_size,tp,oom,step_time_s,peak_allocated_gib\n"
ROWS = "é,lab,llama-3.1-8b,H100,8,4096,64,1,,1.234,61.5\nb,lab,llama-3.1-8b,H100,8,4096,64,2,true,,\n"
CSV = HEADER + ROWS
EUROPEAN = CSV.replace(",", ";").replace("1.234", "1,234").replace("61.5", "61,5").replace("4096", "4.096")
FORMS = {
    "blank lines.jsonl": "# my runs\n\n" + LINES.replace("\n", "\n  \n"),
    "title.jsonl": "Runs of March\n" + LINES,
    "array.json": json.dumps(RUNS, indent=1),
    "plain.csv": CSV,
    "title.csv": 'Runs of March, "final",,\n,,,\n' + HEADER + ",,,,\n" + ROWS + "\n\n",
    "joined.csv": HEADER + ROWS.replace("\nb", "\n" + HEADER + "b"),
    "european.csv": "sep=;\n" + EUROPEAN,
    "semicolons.csv": CSV.replace(",", ";"),
    "tabs.txt": CSV.replace(",", "\t"),
    "quoted commas.csv": CSV.replace("1.234", '"1,234"').replace("61.5", '"61,5"').replace("4096", '"4,096"'),
    "loose.csv": HEADER.title().replace("_", " ").replace(",", " , ") + ROWS.replace("true,,", " Yes , n/a, -"),
    "dotted.csv": CSV.replace("seq_len", "job.train.seq_len").replace("tp", "layout.tp").replace("oom", "measured.oom"),
    "units.csv": CSV.replace("step_time_s", "Step time (s)").replace("_gib", " [GiB]"),
    "totals.csv": CSV + "Total,,,,16,,,,,1.234,61.5\n,,Average:,,,,,,,1.234,\n",
    "units row.csv": HEADER + ",,,,GPUs,tokens,sequences,-,yes/no,[s],(GiB)\n" + ROWS,
    "margin.csv": "".join(f",{line},\n" for line in CSV.splitlines()),
}


def read(folder, name, text, encoding="utf-8"):
    (folder / name).write_text(text, encoding=encoding, newline="\r\n")
    return read_runs(folder / name)


def contents(runs):
    return [(run.id, run.source, run.job, dict(run.measured)) for run in runs]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", FORMS)
def test_however_it_was_saved(tmp_path, name, encoding):
    clean = read(tmp_path, "clean.jsonl", LINES)
    assert [(run.measured.step_time_s, run.measured.oom) for run in clean] == [(1.234, False), (None, True)]
    assert contents(read(tmp_path, name, FORMS[name], encoding)) == contents(clean)


def test_a_model_and_a_gpu_in_columns_or_as_json(tmp_path):
    columns = (
        "model.model_type,model.num_hidden_layers,gpu.base,gpu.memory_gib,seq_len,global_batch_size,stage_layers,oom"
    )
    (parts,) = read(tmp_path, "a.csv", f"{columns},Date\nllama,3,H100,95,8,8,1 2,no,today\n")
    cells = '"{""model_type"": ""llama"", ""n_layer"": 3}","{""base"": ""H100"", ""memory_gib"": 95}",8,8,"[1,2]",no'
    (whole,) = read(tmp_path, "b.csv", f"model,gpu,seq_len,global_batch_size,stage_layers,oom\n{cells}\n")
    assert parts.job == whole.job
    assert (parts.job.layout.stage_layers, parts.job.cluster.gpus[0].memory_gib) == ((1, 2), 95)
    assert (parts.id, parts.source) == ("line 2", "a")
    assert any("'date' is not a field" in note for note in parts.job.notes)


def test_the_example_loads():
    assert read_runs(Path(__file__).parents[3] / "examples" / "runs.csv")[0].measured.step_time_s == 12.91


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", CSV.replace("1.234", '"1,234"'), "line 2: measured.step_time_s: '1,234' is ambiguous"),
        ("a.csv", CSV.replace("4096", "4,096"), "line 2 has 12 cells, and the header has 11"),
        ("a.csv", CSV.replace("step_time_s", "step_time_ms"), "Did you mean step_time_s?"),
        ("a.csv", CSV.replace(",tp,", ",tp_size,"), "Did you mean tp?"),
        ("a.csv", CSV.replace(",tp,", ",GPU,"), "two columns are called 'gpu'"),
        ("a.csv", CSV.replace("\nb,", "\né,"), "line 3: id: 'é' is an earlier run's too"),
        ("a.csv", CSV.replace("true", ""), "line 3: measured: nothing was measured"),
        ("a.csv", CSV.replace("é", '"é'), "a quote that opens on line 2 is never closed"),
        ("a.csv", HEADER + ",,,,,,,,,ms,GiB\n" + ROWS, "line 2: step_time_s: its unit is given as 'ms'"),
        ("a.csv", CSV + "c,,,,8,4096,64,4,,1.5,\n", "line 4: model: missing"),
        ("a.csv", ROWS, "no header"),
        ("a.csv", HEADER, "no runs"),
        ("a.jsonl", LINES[:-20], "line 2: not valid JSON"),
        ("a.jsonl", LINES.replace("1.234", "NaN"), "line 1: measured.step_time_s: expected a finite number"),
        ("a.jsonl", LINES.replace('"tp": 2', '"tp": 0'), "line 2: layout.tp: must be at least 1"),
    ],
)
def test_errors_name_the_line(tmp_path, name, text, message):
    with pytest.raises(InputError) as caught:
        read(tmp_path, name, text)
    assert name in caught.value.file and message in str(caught.value)
