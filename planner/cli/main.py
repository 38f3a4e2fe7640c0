"""The `meshplan` program. It imports only the command that was asked for."""

import atexit
import gc
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated, Any, NoReturn

import typer

from ... import __version__
from ...models.base.errors import InputError, MeshplanError
from .common import EXIT_BAD_INPUT, EXIT_FAILED, print_error, write

ALLOCATIONS_BETWEEN_COLLECTIONS = 100_000  # at Python's 700, collecting takes a good part of each import
_UsageError: Any = typer.BadParameter.__base__  # Typer does not export it, and its home differs between releases

# Each name is a file in this folder that defines `command`: a function, or a typer.Typer of subcommands.
COMMANDS = {
    "Plan": {
        "search": "Rank the layouts that fit, and store the best.",
        "estimate": "Memory, time and cost of one layout.",
        "import": "The job of a run, from its launch scripts, configs and logs.",
        "check": "Will a launch script fit, is its log's speed normal, and what to change.",
    },
    "Wider questions": {
        "sweep": "Search many models, GPUs, counts and settings; resumable.",
        "size": "The fewest GPUs that fit, or that finish by a deadline.",
        "allocate": "Share a fleet among jobs: each one's GPU type, size and start day.",
        "tune": "Fit the order in which searches simulate layouts.",
    },
    "Stored results": {
        "plans": "List stored plans.",
        "show": "Explain a stored plan: where its memory and time go.",
        "sql": "Run a read-only SQL query on the stored results.",
    },
    "Launch and serve": {
        "export": "Print the settings that launch a stored plan, or its trace.",
        "serve": "Serve the HTTP API and the page.",
    },
    "Your hardware": {
        "validate": "Score predictions against measured runs, built in or your own.",
        "profile": "Time kernels on this device.",
        "trials": "The layouts most worth a short real run, with their launch folders.",
        "calibrate": "Build a cost table from profiles, nccl-tests logs or training logs.",
        "tables": "List, compare and roll back cost tables.",
        "replan": "Search again where stored plans are stale.",
        "verify": "Run one rank of a plan on one GPU: predicted against measured.",
    },
    "Catalogues": {
        "model": "Parameters, FLOPs and shapes of one model.",
        "models": "List the built-in models.",
        "gpus": "List the built-in GPUs.",
    },
}
_FILES = {"import": "import_run"}  # where the name is a keyword


def main(args: Sequence[str] | None = None) -> NoReturn:
    gc.set_threshold(ALLOCATIONS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # a last collection over the libraries' objects would take half a second
    args = list(sys.argv[1:] if args is None else args) or ["--help"]
    try:
        code = build_app(args[:1])(args, prog_name="meshplan", standalone_mode=False)
    except _UsageError as error:
        problem = " ".join(error.format_message().split()).replace("Value error, ", "")
        helped = error.ctx.command_path if error.ctx else "meshplan"
        print_error(f"{problem}{'' if problem[-1] in '.?' else '.'} See `{helped} --help`.")
        sys.exit(EXIT_BAD_INPUT)
    except MeshplanError as error:
        print_error(str(error))
        sys.exit(EXIT_BAD_INPUT if isinstance(error, InputError) else EXIT_FAILED)
    except MemoryError:
        print_error("this machine ran out of memory. Narrow the job: pin an axis, or give fewer GPU types or counts.")
        sys.exit(EXIT_FAILED)
    sys.exit(code or 0)


def build_app(loaded: Sequence[str]) -> typer.Typer:
    """Commands outside `loaded` are only listed."""
    app = typer.Typer(
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_program)
    for panel, summaries in COMMANDS.items():
        for name, summary in summaries.items():
            command = (
                import_module(f".{_FILES.get(name, name)}", __package__).command if name in loaded else _not_loaded
            )
            if isinstance(command, typer.Typer):
                app.add_typer(command, name=name, short_help=summary, rich_help_panel=panel)
            else:
                app.command(name, short_help=summary, rich_help_panel=panel)(command)
    return app


def _print_version(asked: bool) -> None:
    if asked:
        write(f"meshplan {__version__}\n")
        raise typer.Exit


def _program(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Plans LLM training: which parallel layouts fit, which is fastest, and what the run will cost.

    Exit codes: 0 done, 2 bad input, 3 nothing fits, 1 anything else.
    """


def _not_loaded() -> None:
    raise InputError("the command must come first", fix="Write: meshplan COMMAND [OPTIONS].")


if __name__ == "__main__":
    main()
