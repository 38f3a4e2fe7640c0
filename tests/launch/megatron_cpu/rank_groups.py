"""As probe.py, but finds only the ranks of each process group that Megatron makes, by the group's name."""

import json
import sys
from collections import defaultdict
from pathlib import Path
from unittest import mock

import probe


def rank_groups(case):
    args, _ = probe.configure(case["script"])
    state, groups = probe.parallel_state, defaultdict(list)
    order = "tp-cp-ep-pp-dp" if args.use_tp_pp_dp_mapping else "tp-cp-ep-dp-pp"  # as in training/initialize.py
    initialize = state.initialize_model_parallel
    with (
        mock.patch.object(
            state, "initialize_model_parallel", lambda *it, **keys: initialize(*it, **keys | {"order": order})
        ),
        mock.patch.object(state, "create_group", wraps=state.create_group) as create,
        probe.as_rank(0, case["world"], args),
    ):
        for call in create.call_args_list:
            groups[call.kwargs.get("group_desc")].append(call.args[0])
    return groups


if __name__ == "__main__":
    probe.install_stand_ins()
    probe.examine = rank_groups
    Path(sys.argv[3]).write_text(json.dumps([probe.run(case) for case in json.loads(Path(sys.argv[2]).read_text())]))
