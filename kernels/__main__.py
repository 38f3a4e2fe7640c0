"""`python -m meshplan.kernels --out FILE`: the profiler, from a bare copy with only torch and triton."""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path
from time import monotonic

PROGRESS_EVERY_S = 5


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m meshplan.kernels",
        description="Times kernels on this device, as JSON lines for `meshplan calibrate --from`.",
    )
    parser.add_argument("--out", type=Path, default=Path("/dev/stdout"), help="the file to write (default: stdout)")
    parser.add_argument("--device", default="auto", help="auto, cuda, cuda:1, mps or cpu")
    parser.add_argument("--only", action="append", default=[], metavar="SECTION", help="time this section alone")
    parser.add_argument("--json", action="store_true", help="print a summary as JSON; needs --out")
    arguments = parser.parse_args()
    if arguments.json and arguments.out == parser.get_default("out"):
        parser.error("--json needs --out")
    started = monotonic()
    shown = "", started

    def show(section: str, done: int, total: int) -> None:
        nonlocal shown
        if section != shown[0] or monotonic() > shown[1] + PROGRESS_EVERY_S:
            shown = section, monotonic()
            print(f"{shown[1] - started:4.0f} s  {done}/{total}  {section}", file=sys.stderr, flush=True)

    try:
        from .profiler.run import run_profile

        summary = run_profile(arguments.out, arguments.device, arguments.only, progress=show)
    except (ValueError, ModuleNotFoundError, OSError, RuntimeError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, ValueError) else 1
    if summary is None:
        return 0
    for skipped in summary.skipped:
        print(f"skipped {skipped['kernel']}: {skipped['reason']}", file=sys.stderr)
    print(f"{summary.measurements} measurements of {summary.device} in {summary.seconds} s", file=sys.stderr)
    if arguments.json:
        print(json.dumps(asdict(summary)))
    return 0


if __name__ == "__main__":
    sys.exit(main())
