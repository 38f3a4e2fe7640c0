"""`meshplan export`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from .common import DbOption, JsonOption, print_json, print_note, write


def command(
    plan_id: Annotated[int, typer.Argument(metavar="PLAN_ID", help="As `search` and `plans` print it.")],
    to: Annotated[
        Literal["megatron", "torchtitan", "deepspeed", "accelerate", "trace"] | None,
        typer.Option("--to", case_sensitive=False, help="Default: the plan's framework.", show_default=False),
    ] = None,
    folder: Annotated[
        Path | None,
        typer.Option("--dir", metavar="DIR", help="Write all that launches it into this folder.", show_default=False),
    ] = None,
    db: DbOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print the settings that launch a stored plan, or its simulated step as a Perfetto trace.

    With --dir, write a folder whose launch.sh runs a few steps on mock data. What the settings cannot say, and is left
    for you to do, goes to stderr.
    """
    from ..exports.run import Export
    from ..exports.stored import export_plan, write_plan_folder

    export = export_plan(plan_id, to, db) if folder is None else write_plan_folder(plan_id, folder, to, db)
    if as_json:
        print_json(export)
        return
    write(export.text if isinstance(export, Export) else "".join(f"{path}\n" for path in export.files))
    for note in export.notes:
        print_note(note)
