"""How many GPUs a command starts on, and of which type, by its launchers and its variables."""

import re
from collections.abc import Mapping, Sequence

from ...models.catalogue.gpus import known_gpu
from .findings import GPUS_PER_HOST, NODES, Basis, Findings, Known
from .launchers import Launcher
from .slurm import Allocation, allocation_of
from .sources import is_unknown

Count = tuple[str | int | None, str]  # a value, and where it stands

_COUNT = re.compile(r"(?:\d++:)?0*([1-9]\d{0,6})")  # torchrun takes the fewest and the most nodes


def read_world(launchers: Sequence[Launcher], environment: Mapping[str, str], found: Findings) -> None:
    slurm = allocation_of([word for each in launchers if each.name in ("sbatch", "srun") for word in each.words])
    _read_gpu(slurm, found)
    by_name = {each.name: each for each in launchers}

    def option(launcher: str, *names: str) -> Count:
        return by_name[launcher].option(*names) if launcher in by_name else None, f"{launcher} --{names[0]}"

    def variables(*names: str) -> list[Count]:
        return [(environment.get(name), name) for name in names]

    devices = next(filter(None, (environment.get(f"{maker}_VISIBLE_DEVICES") for maker in ("CUDA", "HIP"))), "")
    visible = [(None if is_unknown(devices) else len(devices.split(",")) * bool(devices), "CUDA_VISIBLE_DEVICES")]
    of_slurm = [(slurm.gpus_per_node, "#SBATCH --gpus-per-node")]
    allocated = (slurm.nodes, "#SBATCH --nodes")
    included = _included(option("deepspeed", "include", "i")[0])
    nodes = [option("torchrun", "nnodes"), option("deepspeed", "num_nodes"), option("accelerate", "num_machines")]
    per_host = [option("torchrun", "nproc_per_node", "nproc"), option("deepspeed", "num_gpus")]
    if total := _first([option("accelerate", "num_processes"), (included, "deepspeed --include")]):
        found.state("cluster.num_gpus", *total, Basis.OVERRIDE)
    elif "torchrun" in by_name:  # which takes one node, and one rank on it, unless it is told more
        nodes = [nodes[0], allocated] if nodes[0][0] is not None else [*variables("PET_NNODES"), (1, nodes[0][1])]
        others = (
            [*visible, *of_slurm]
            if per_host[0][0] is not None
            else [*variables("PET_NPROC_PER_NODE"), (1, per_host[0][1])]
        )
        _state(found, nodes, [per_host[0], *others])
    elif total := _first([option("mpirun", "np", "n"), (_ranks(slurm, by_name), "srun --ntasks")]):
        found.state("cluster.num_gpus", *total)
        _state(found, [allocated], [(slurm.nodes and total[0] // slurm.nodes, total[1])], needed=False)
    elif is_unknown(ranks := option("mpirun", "np", "n")[0]):
        found.ask("cluster.num_gpus", f"mpirun -np is {ranks}, which the script does not settle")
    elif not by_name and (total := _first(variables("WORLD_SIZE"))) and "NPROC_PER_NODE" not in environment:
        found.state("cluster.num_gpus", *total)
    elif "accelerate" not in by_name:  # whose config may tell
        nodes += [*variables("NNODES"), allocated, *[(1, "one node")] * (not option("deepspeed", "hostfile", "H")[0])]
        per_host += [*variables("NPROC_PER_NODE", "NGPU"), *visible, *of_slurm]
        _state(found, nodes, per_host, needed="deepspeed" in by_name)


def _ranks(slurm: Allocation, by_name: Mapping[str, Launcher]) -> int | None:
    """One task on each node starts the others itself."""
    own = "srun" in by_name and not by_name.keys() & {"deepspeed", "accelerate"}
    return slurm.tasks if own and (slurm.tasks != slurm.nodes or slurm.gpus_per_node == 1) else None


def _included(hosts: str | int | None) -> int | None:
    """Of DeepSpeed's host1:0,1@host2:0,1."""
    slots = [host.partition(":")[2] for host in str(hosts).split("@")]
    return sum(len(each.split(",")) for each in slots) if all(slots) and not is_unknown("".join(slots)) else None


def _first(counts: Sequence[Count]) -> tuple[int, str] | None:
    return next(((int(match[1]), source) for value, source in counts if (match := _COUNT.fullmatch(str(value)))), None)


def _state(found: Findings, nodes: Sequence[Count], per_host: Sequence[Count], needed: bool = True) -> None:
    counts = {NODES: _first(nodes), GPUS_PER_HOST: _first(per_host)}
    unsettled = [f"{source} is {value}" for value, source in (*nodes, *per_host) if is_unknown(value)]
    if all(counts.values()) and not (unsettled and counts[NODES] == (1, "one node")):
        for key, count in counts.items():
            found.state(key, *count)  # type: ignore[misc]
    elif needed or unsettled:
        why = (
            f"{unsettled[0]}, which the script does not settle" if unsettled else "it takes all the GPUs that it finds"
        )
        found.ask("cluster.num_gpus", why)


def _read_gpu(slurm: Allocation, found: Findings) -> None:
    gpus = [gpu for word in slurm.gpu_words if (gpu := known_gpu(word))]
    if gpus:

        def noted(_: Known) -> str:
            found.note(f"gpu: taken as {gpus[0].name}, by what Slurm is asked for")
            return gpus[0].name

        found.later("cluster.gpu", noted, "#SBATCH", Basis.INFERRED)

    def gpus_per_rack(known: Known) -> int | None:
        gpu = known_gpu(name) if isinstance(name := known.get("cluster.gpu"), str) else None
        if not (gpu and gpu.has_racks and slurm.segment and (slurm.nodes or 0) > slurm.segment):
            return None
        return slurm.segment * (slurm.gpus_per_node or gpu.host_gpus)

    found.later("layout.gpus_per_rack", gpus_per_rack, "#SBATCH --segment")
