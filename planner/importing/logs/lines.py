"""The lines of logs that tell something. Each pattern starts with fixed words, which makes the search quick.

None is tied to the start or the end of a line, since launchers put prefixes there and ranks' lines run together.
"""

import re
from typing import Literal, NamedTuple

Tool = Literal["Megatron-LM", "torchtitan", "NeMo", "Trainer", "DeepSpeed", "nanotron", "Automodel", ""]


class Line(NamedTuple):
    tool: Tool  # that it is a sign of
    pattern: re.Pattern[str]
    defines_run: bool  # another value later in the log is another run


def _line(tool: Tool, pattern: str, defines_run: bool = False) -> Line:
    count, real = r"(\d{1,15}+(?:,\d{3}){0,4}+)", r"(\d{1,12}+(?:\.\d++)?(?:[eE][-+]?\d{1,2})?)"
    return Line(tool, re.compile(pattern.replace("<n>", count).replace("<x>", real)), defines_run)


_MEGATRON_MEMORY = r"memory \(MB\) \| allocated: [\d.]++ \| max allocated: <x> \| \w++: [\d.]++ \| max \w++: <x>"
# Those that come at every step. `Scan` has a method for each.
STEP_LINES = {
    "iteration": _line(
        "Megatron-LM",
        r"iteration[ =]++<n>/ *+\d++ \|(?:[^|\n]*+\|){0,3}? *+elapsed.time.per.iteration.\(?(ms|s)\)?[:=] *+<x>[ /|]"
        r"(?:(?:[^|\n]*+\|){0,8}? *+global.batch.size[:=] *+<n> )?",
    ),
    "memory": _line("Megatron-LM", rf"\(after <n> iterations\) {_MEGATRON_MEMORY}"),
    "bridge_memory": _line("NeMo", r"mem-max-allocated-gigabytes: <x>[^\n]{0,300}?mem-max-reserved-gigabytes: <x>"),
    "titan_step": _line(
        "torchtitan", r"step:(?<!validate step:) ++<n> ++loss:.{0,60}?memory: *+<x>GiB\S*+ ++[tw]ps: <n>"
    ),
    "nemo_step": _line("NeMo", r"train_step_timing in s[:=] ?<x>"),
    "mlperf_step": _line("NeMo", r'"train_step_time": <x>[^\n]{0,400}?"step": (\d{1,12}+)'),
    "bridge_step": _line("NeMo", r"Step Time ?: <x>s"),
    "nanotron_step": _line(
        "nanotron", r"iteration: <n> / \d++ \|(?:[^|\n]*+\|){0,3}? *+\w*?time_per_iteration_ms: <x>([KM]?)"
    ),
    "nanotron_memory": _line("nanotron", r"Peak allocated:? <x>MiB\. Peak reserved: <x>MiB"),
    "automodel_step": _line("Automodel", r"step <n> \| epoch[^\n]{0,120}?\| mem:? <x> GiB \| tps [\d.]++\(<x>/gpu"),
    "exported_step": _line(  # of the train.py in our own launch folders
        "", r"step <n> \| loss [^|\n]*+\| step_time_s <x> \| peak_allocated_gib <x> \| peak_reserved_gib <x>"
    ),
    "engine_memory": _line("DeepSpeed", r"MaxMemAllocated=<x>GB"),
    "engine_step": _line("DeepSpeed", r"global_step=<n>, RunningAvgSamplesPerSec=[^,\n]*+, CurrSamplesPerSec=<x>"),
    "progress": _line("", r"\| <n>/<n> \[[\d:]++<[^,\n]{1,20}+, *+<x>(s/it|it/s)"),
    "loss": _line("Trainer", r"\{'loss': "),
    "swift_step": _line("", r"train_speed\((s/it|iter/s)\)['\"]: '?<x>"),
    "swift_memory": _line("Trainer", r"memory\(GiB\)['\"]: '?<x>"),
    "axolotl_memory": _line("Trainer", r"max_allocated \(GiB\)': '?<x>'?, 'memory/device_reserved \(GiB\)': '?<x>"),
    "start": _line("", r"raining(?: starts at step|(?<=\* Running training)|(?<=the start of training) step)"),
    "out_of_memory": _line(
        "",
        r"out of memory(?:(?<=CUDA out of memory)|(?<=HIP out of memory)|(?<=rror: out of memory)"
        r"|(?<= 'out of memory))([^\n]{0,500}+)",
    ),
}
# Those that come once in a run. The last of each is kept.
FACT_LINES = {
    "world": _line("Megatron-LM", r"using world size: <n>,([^\n]{0,300}+)", True),
    "vocabulary": _line("Megatron-LM", r"padded vocab \(size: <n>\)"),
    "billions": _line("Megatron-LM", r"Total number of parameters in billions: <x>"),
    "fullest_shard": _line("Megatron-LM", r"in most loaded shard in billions: <x>"),
    "other_shards": _line("Megatron-LM", r"in other shards in billions: <x>"),
    "state_mib": _line("Megatron-LM", r"footprints: weight and optimizer=<x> MB"),
    "in_flight": _line("Megatron-LM", r"Number of in-flight microbatches: <x>"),
    "length": _line("Megatron-LM", r"actual.seqlen[:=] *+<n>"),
    "mesh": _line("torchtitan", r"-D device mesh with \[([^]\n]*+)\], \[([\d, ]{0,100}+)\]", True),
    "degrees": _line("torchtitan", r"device mesh with parallelism: ([\w=, ]{0,200}+)", True),
    "flavor": _line("torchtitan", r"Building (\w++) ([\w.-]++) with (?:\w*?Args\(|\{)([^\n]{0,2000}+)"),
    "size": _line("torchtitan", r"size: <n> total parameters"),
    "named_size": _line("torchtitan", r"Model (\w++) ([\w.-]++) size: \d"),
    "device": _line("", r" capacity: ([^\n]{1,60}?)(?: \(\d++\))? with [\d.]++GiB memory"),
    "batch": _line(
        "torchtitan",
        r"with local batch size <n>, global batch size <n>,(?: gradient [\w ]++,)? sequence length <n>",
        True,
    ),
    "tokens": _line(
        "torchtitan", r"with <n> tokens per DP rank, <n> tokens per train step[^\n]{0,100}?length <n>", True
    ),
    "schedule": _line("torchtitan", r"Using pipeline schedule (\w++) with <n> microbatches"),
    "checkpointing": _line("torchtitan", r"Applied (selective|full|\w++AC) activation checkpointing"),
    "compiled": _line("torchtitan", r"Compiling each TransformerBlock"),
    "float8": _line("torchtitan", r"Float8 (?:\w++ scaled )?training active(?: with recipe (\w++))?"),
    "async_tp": _line("torchtitan", r"Async T(?:ensor Parallelism|P is enabled)"),
    "offloads": _line("torchtitan", r"Applied CPU Offloading"),
    "micro_batch": _line("Trainer", r"Instantaneous batch size per device = <n>", True),
    "global_batch": _line("Trainer", r"Total train batch size \([^)\n]*+\) = <n>", True),
    "accumulation": _line("Trainer", r"Gradient Accumulation steps = <n>", True),
    "trainable": _line("", r"trainable params: <n> \|\| all params: <n>"),
    "checkpoint": _line("Trainer", r"loading configuration file (\S{1,300}?)/config\.json"),
    "hub_checkpoint": _line("Trainer", r"config\.json from cache at \S{0,200}?models--([\w.-]{1,100}+)/"),
    "dtype": _line("Trainer", r"compute dtype: torch\.(\w++)"),
    "trained": _line("Trainer", r"train_steps_per_second'?\"? *+[:=] '?<x>"),
    "recomputes": _line(
        "Trainer", r" checkpointing(?:(?<=Gradient checkpointing) enabled|(?<=with gradient checkpointing))"
    ),
    "zero": _line("DeepSpeed", r"Creating (?:torch\.)?(\w++) ZeRO stage (\d) optimizer"),
    "host_killed": _line("", r"oom[-_]kill"),
}
SHARD_LINE = re.compile(r"\(tensor, pipeline\) model parallel rank \((\d{1,2}), (\d{1,3})\): (\d{1,14}+)")
STAGE_LINE = re.compile(r"is building stage_idx (\d{1,4}+) with modules \[([^]\n]*+)\]")
# Where a dump of settings begins.
DUMPS = {
    "arguments": re.compile(r"-- arguments --"),
    "sections": re.compile(r"\t- job:\n"),
    "json": re.compile(r"Running with configs: (?=\{)"),
    "yaml": re.compile(r"Experiment configuration \*"),
    "task": re.compile(r"- Task Configuration -"),
    "engine": re.compile(r"json = (?=\{)"),
    "trainer": re.compile(r"Training/evaluation parameters \w++\("),
    "model": re.compile(r"Model config \w++ (?=\{)"),
}
