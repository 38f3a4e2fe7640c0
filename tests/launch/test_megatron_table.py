"""The table of Megatron's arguments against megatron-core's own parser."""

import json
import subprocess
import sys
from pathlib import Path

from meshplan.planner.exports.megatron.table import ARGUMENTS

MEGATRON = Path(sys.prefix) / "frameworks" / "megatron"
PRINT_ARGUMENTS = """
import argparse, json, sys, typing
sys.path.insert(0, sys.argv[1])
typing.override = getattr(typing, "override", lambda function: function)
from megatron.training.arguments import add_megatron_arguments
parser = add_megatron_arguments(argparse.ArgumentParser())
defaults = vars(parser.parse_args([]))
found = {flag: (it.dest, defaults.get(it.dest), it.nargs == 0) for it in parser._actions for flag in it.option_strings}
print(json.dumps(found, default=lambda value: getattr(value, "name", None)))
"""


def test_each_argument_has_megatrons_name_and_default(needs):
    needs(MEGATRON.exists(), "megatron-core 0.21.0")
    done = subprocess.run([sys.executable, "-c", PRINT_ARGUMENTS, MEGATRON], capture_output=True, text=True, check=True)
    theirs = json.loads(done.stdout.splitlines()[-1])

    def plain(default):
        default = default[0] if isinstance(default, list) and default else default or None
        return str(float(default)) if isinstance(default, int) else str(default)

    for argument in ARGUMENTS:
        name, default, is_switch = theirs[argument.flag]
        assert (argument.name, argument.kind is bool) == (name, is_switch), argument.flag
        if name not in ("moe_layer_freq", "yarn_correction_range_round_to_int"):  # 1 as text; None, taken as true
            assert plain(argument.default) == plain(default), argument.flag
