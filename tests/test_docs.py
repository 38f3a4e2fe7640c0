"""The docs' commands run, their links lead somewhere, and each example is run by one of those commands."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from fnmatch import fnmatchcase
from itertools import groupby
from pathlib import Path

import pytest
import typer

from meshplan.planner.cli.main import COMMANDS, build_app

ROOT = Path(__file__).parents[1]
PAGES = [
    "README.md",
    "CONTRIBUTING.md",
    *sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/**/*.md")),
]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)

# The commands that are not run here, by page and pattern, with the reason. Flags of meshplan are still parsed.
NOT_RUN = {
    ("README.md", "python3 -m venv*"): "installs",
    ("README.md", ". .venv/bin/activate*"): "installs",
    ("README.md", "pip install*"): "installs",
    ("README.md", "scripts/test.sh*"): "runs this test",
    ("README.md", "meshplan serve*"): "run for docs/service.md",
    ("docs/calibration.md", "meshplan calibrate --device cuda*"): "needs a GPU",
    ("docs/calibration.md", "meshplan calibrate --if-older-than*"): "needs a GPU; test_schedule.py stands one in",
    ("docs/exports/accelerate.md", "*"): "needs a plan of its framework; tests/launch/hugging_face trains from one",
    ("docs/exports/deepspeed.md", "*"): "the same",
    ("docs/kernels.md", "pip install*"): "installs",
    ("docs/kernels.md", "meshplan profile --out mixers.jsonl*"): "needs a GPU",
    ("docs/speed.md", "python scripts/bench_kernels*"): "a benchmark; needs a GPU",
    ("docs/calibration.md", "meshplan profile --out mine.jsonl*"): "a 70B model's shapes need a GPU",
    ("docs/calibration.md", "PYTHONPATH=src python -m meshplan.kernels*"): "run by kernels/test_profiler.py",
    ("docs/calibration.md", "torchrun*"): "kernels/test_profiler.py runs the same profiler on two gloo ranks",
    ("docs/sizing.md", "dask*"): "planner/sweeps/test_dask.py starts these on free ports",
    ("docs/sizing.md", "meshplan sweep examples/sweep.yaml --scheduler*"): "run by planner/sweeps/test_dask.py",
    ("docs/calibration.md", "meshplan verify*"): "needs a GPU; planner/verification/test_verify.py stands one in",
    ("docs/database.md", "meshplan sweep*"): "run for docs/sizing.md",
    ("docs/walkthroughs.md", "meshplan calibrate*"): "needs a cluster; planner/test_trials.py makes up its logs",
}
# Refined searches of all the examples would take many minutes, so only the README's are.
SEARCHES = ("search", "size", "sweep", "trials")
DOES_NOT_FIT = ["check", "examples/out-of-memory.sh"]
PYTHON_NOT_RUN = {"docs/commands.md": "run by planner/test_api.py", "docs/sizing.md": "needs Slurm"}


def blocks(page, *languages):
    return [code for language, code in FENCE.findall((ROOT / page).read_text()) if language in languages]


def prose(path):
    return FENCE.sub("", path.read_text())


def commands(page):
    """Each command's words. A quoted word may span lines."""
    found, pending = [], ""
    for line in "".join(blocks(page, "sh", "")).replace("\\\n", "").splitlines(keepends=True):
        try:
            words, pending = shlex.split(pending + line, comments=True), ""
        except ValueError:
            pending += line
            continue
        found += [list(part) for joins, part in groupby(words, lambda word: word in ("&&", "&")) if not joins]
    assert not pending
    return found


def excuse(page, words):
    return next((key for key in NOT_RUN if key[0] == page and fnmatchcase(" ".join(words), key[1])), None)


def runnable(page):
    return [words for words in commands(page) if not excuse(page, words)]


def click_command(name):
    return typer.main.get_command(build_app([name])).commands[name]


def write_readers_own_files(folder):
    """What the pages call the reader's profile, logs and runs."""
    shape = {"m": 8192, "n": 8192, "k": 8192}
    gemm = {"op": "gemm", "dtype": "bf16", "shape": shape, "time_us": 1700, "spread_us": 10}
    gemm |= {"device": "NVIDIA H100 80GB HBM3", "device_type": "cuda"}
    (folder / "h100-profile.jsonl").write_text(json.dumps(gemm))
    (folder / "my_runs.jsonl").write_text(blocks("docs/calibration.md", "json")[0])
    (folder / "logs").mkdir()
    for nodes, bus_gb_per_s in ((1, 400), (2, 150)):
        ranks = 8 * nodes
        lines = ["# Collective test starting: all_reduce_perf"]
        lines += [
            f"#  Rank {rank} Group 0 Pid {rank} on host{rank // 8} device {rank % 8} [0x1b] NVIDIA H100 80GB HBM3"
            for rank in range(ranks)
        ]
        for size in (2**20, 2**25, 2**30):
            bus_bytes = size * (2 - 2 / ranks)
            time_us = 50 + bus_bytes / bus_gb_per_s / 1e3
            figures = f"{time_us:.2f} {size / time_us / 1e3:.2f} {bus_bytes / time_us / 1e3:.2f} 0"
            lines.append(f"{size} {size // 4} float sum -1 {figures} {figures}")
        (folder / "logs" / f"all_reduce-{nodes}.log").write_text("\n".join(lines) + "\n")


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if runnable(page) and page != "docs/service.md"])
def test_a_pages_commands_run_in_order(page, cli, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    write_readers_own_files(tmp_path)
    monkeypatch.chdir(tmp_path)
    for program, *words in runnable(page):
        assert program == "meshplan", f"run {program} here, or give the reason in NOT_RUN"
        words = words[: words.index(">")] if ">" in words else words
        words = [match for word in words for match in (sorted(Path().glob(word)) if "/*" in word else [word])]
        if words[0] == "profile":
            pytest.importorskip("torch", reason="needs the gpu extra")
            words += ["--device", "cpu"]
        if words[0] in SEARCHES and page != "README.md":
            words += ["--no-refine"]
        outcome = cli(*words)
        assert outcome.code == 3 * (words == DOES_NOT_FIT), (words, outcome.err)
        assert outcome.out.strip(), words
        assert "warning:" not in outcome.err, (words, outcome.err)


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_services_commands_run():
    serve, *requests = runnable("docs/service.md")
    program = [sys.executable, "-m", "meshplan.planner.cli.main", *serve[1:], "--port", "0", "--json", "--workers", "1"]
    with subprocess.Popen(program, stdout=subprocess.PIPE) as server:
        try:
            url = json.loads(server.stdout.readline())["url"]
            for request in requests:
                words = [word.replace("http://127.0.0.1:8000", url) for word in request]
                answer = json.loads(subprocess.check_output([*words, "--fail", "--noproxy", "*"]))
                assert answer["status"] in ("queued", "running", "proven")
        finally:
            server.terminate()


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python") and page not in PYTHON_NOT_RUN])
def test_a_pages_python_runs(page):
    code = "\n".join(blocks(page, "python"))
    if "import torch" in code:
        pytest.importorskip("torch", reason="needs the gpu extra")
    exec(code, {})


def test_each_command_that_is_not_run_is_in_the_docs_and_parses():
    excused = [(key, words) for page in PAGES for words in commands(page) if (key := excuse(page, words))]
    assert {key for key, _ in excused} == set(NOT_RUN)
    assert all(blocks(page, "python") for page in PYTHON_NOT_RUN)
    for _, (program, *words) in excused:
        if program == "meshplan":
            words = words[: words.index(">")] if ">" in words else words
            click_command(words[0]).make_context(words[0], words[1:])


def test_each_example_is_run_and_listed():
    run = {word for page in PAGES for words in runnable(page) for word in words}
    examples = {f"examples/{path.name}" for path in (ROOT / "examples").iterdir()}
    assert examples - run == set()
    assert examples - set(re.findall(r"\(\.\./(.+?)\)", prose(ROOT / "docs/job-file.md"))) == set()


@pytest.mark.parametrize("page", PAGES)
def test_commands_flags_and_files_named_in_prose_exist(page):
    names = [name for panel in COMMANDS.values() for name in panel]
    for span in re.findall(r"`([^`]+)`", prose(ROOT / page)):
        words = span.split()
        if words[0] == "meshplan" and words[1:] and words[1].isalpha() and words[1].islower():
            assert words[1] in names, span
            flags = {flag for option in click_command(words[1]).params for flag in option.opts}
            assert {word for word in words if word.startswith("--")} <= flags | {"--help"}, span
        for word in words:
            if re.fullmatch(r"(scripts|tests|planner|models|kernels|storage|examples|docs)/[\w./-]*", word):
                assert (ROOT / word).exists(), span


def anchors(path):
    headings = re.findall(r"^#+ (.+)$", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(ROOT / page)):
        file, _, anchor = link.partition("#")
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    table = prose(ROOT / "README.md").partition("\n## Docs\n")[2]
    assert [page for page in PAGES[1:] if f"]({page})" not in table] == []
