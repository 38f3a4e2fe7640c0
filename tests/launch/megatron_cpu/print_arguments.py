"""Megatron's own dump of each case's arguments: `print_arguments.py FRAMEWORKS_FOLDER CASES.json FOUND.json`."""

import copy
import json
import sys
from pathlib import Path

import probe


def dump(_case):
    probe.arguments.validate_args(copy.deepcopy(probe.arguments.parse_args()), {"tokenizer_type": "GPT2BPETokenizer"})
    return {"log": sys.stdout.getvalue()}


if __name__ == "__main__":
    probe.install_stand_ins()
    probe.examine = dump
    cases, found = map(Path, sys.argv[2:])
    found.write_text(json.dumps([probe.run(case) for case in json.loads(cases.read_text())]))
