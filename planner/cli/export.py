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
    from ..exports.folder import save_folder
    from ..exports.run import export_plan, plan_folder

    if folder is None:
        export = export_plan(plan_id, to, db)
        document, text, notes = export.model_dump(mode="json"), export.text, export.notes
    else:
        launch = plan_folder(plan_id, to, db)
        paths = list(map(str, save_folder(launch.files, folder)))
        document = {"to": launch.to, "files": paths, "notes": launch.notes}
        text, notes = "".join(f"{path}\n" for path in paths), launch.notes
    if as_json:
        print_json(document)
        return
    write(text)
    for note in notes:
        print_note(note)
