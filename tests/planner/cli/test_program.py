"""What all commands share: start-up, output and the ends of a pipe."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import meshplan
from meshplan.planner.cli.common import number, print_table, progress_bar
from meshplan.planner.cli.main import COMMANDS

PROGRAM = [sys.executable, "-m", "meshplan.planner.cli.main"]
NAMES = [name for panel in COMMANDS.values() for name in panel]
HEAVY = {"ortools", "optuna", "numba", "sqlalchemy", "alembic", "fastapi", "torch"}


def imported_by(code):
    script = f"import sys, atexit; atexit.register(lambda: print(*sys.modules, file=sys.stderr))\n{code}"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    return set(done.stderr.split())


def imported_by_command(*args):
    return imported_by(f"from meshplan.planner.cli.main import main; main({list(map(str, args))})")


def test_importing_meshplan_imports_no_dependency():
    assert not imported_by("import meshplan") & (HEAVY | {"pydantic", "numpy"})


def test_no_help_imports_the_solver():
    code = f"""
from contextlib import suppress
from meshplan.planner.cli.main import main
for words in [[], *([name] for name in {NAMES})]:
    with suppress(SystemExit):
        main([*words, "--help"])
"""
    assert not imported_by(code) & HEAVY


def test_an_estimate_imports_neither_the_solver_nor_a_database_that_is_not_there(job_file):
    assert not imported_by_command("estimate", job_file) & (HEAVY - {"numba"})


def test_a_search_imports_no_torch(job_file):
    modules = imported_by_command("search", job_file)
    assert "ortools" in modules
    assert not modules & {"torch", "triton"}


@pytest.mark.parametrize("name", NAMES)
def test_each_command_is_listed_and_has_help(cli, name):
    assert f" {name} " in cli().out
    outcome = cli(name, "--help")
    assert outcome.code == 0
    assert f"meshplan {name}" in outcome.out


def test_version_and_unknown_commands(cli):
    assert cli("--version").out == f"meshplan {meshplan.__version__}\n"
    assert cli("serach").code == 2


@pytest.mark.parametrize("args", [["gpus"], ["gpus", "--json"], ["sql", "SELECT 1", "--csv"]])
def test_a_closed_pipe_ends_quietly(db, args):
    db.touch()
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*PROGRAM, *args], stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_output_to_a_full_disk_is_an_error():
    with Path("/dev/full").open("w") as full:
        done = subprocess.run([*PROGRAM, "gpus"], stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert (done.returncode, done.stderr) == (1, "error: cannot write the output: No space left on device\n")


def test_a_narrow_terminal_wraps_words_and_cuts_nothing(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    row = ["1,234,567,890", "dp128 tp8 pp16 ep64 zero1 selective", "0.000123"]
    print_table(["a", "b", "c"], [row], left=(1,), wrap=1)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) > 2
    assert sorted(" ".join(lines[1:]).split()) == sorted(" ".join(row).split())


def test_a_name_is_neither_markup_nor_a_terminal_command(capsys):
    print_table(["[/bold]"], [["[red]x[/] :smile: \x1b[2J"]])
    assert capsys.readouterr().out == "[/bold]\n[red]x[/] :smile: \\x1b[2J\n"


@pytest.mark.parametrize(
    ("value", "text"),
    [(None, "-"), (0, "0"), (0.012345, "0.0123"), (9.996, "10.0"), (12.34, "12.3"), (1234567.8, "1,234,568")],
)
def test_numbers_keep_three_digits(value, text):
    assert number(value) == text


def test_progress_goes_to_a_terminals_stderr_only(capsys, monkeypatch):
    def drawn():
        with progress_bar() as update:
            update("simulating", 3, 10)
        return capsys.readouterr()

    monkeypatch.delenv("FORCE_COLOR", raising=False)
    assert drawn() == ("", "")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    out, err = drawn()
    assert out == ""
    assert "simulating" in err
    assert "3/10" in err


@pytest.mark.parametrize("args", [["serach"], ["show"], ["plans", "--limt", "3"], ["tables", "compare", "x"]])
def test_a_mistyped_command_line_is_one_error_line(cli, args):
    outcome = cli(*args)
    assert (outcome.code, outcome.out) == (2, "")
    assert outcome.err.startswith("error: ")
    assert outcome.err.endswith(" --help`.\n")
    assert outcome.err.count("\n") == 1
