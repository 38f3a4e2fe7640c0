"""The job file as it is written: the model and the GPUs are still references."""

from collections.abc import Mapping
from typing import Any

from ..base.errors import InputError
from ..base.fields import Name, Reading, Section, listed, validate
from ..base.messages import did_you_mean, located, shown
from ..base.scalars import add_key, folded
from ..catalogue import load_gpu
from ..catalogue.gpus import known_gpu
from ..hardware.gpu import Gpu, GpusPerNode, HostMemoryGib, Oversubscription, ScaleoutGbps
from ..jobs.job import Cluster, GpuCounts, LayoutPins, Price, Reliability, SearchSettings, Software, Train


class ClusterSection(Section):
    gpu: Any
    num_gpus: GpuCounts = ()
    gpus_per_node: GpusPerNode | None = None
    scaleout_gbps: ScaleoutGbps | None = None
    pod_gpus: GpusPerNode | None = None
    oversubscription: Oversubscription | None = None
    host_memory_gib: HostMemoryGib | None = None
    price_per_gpu_hour: Any = None


class JobFile(Section):
    name: Name | None = None
    model: Any
    cluster: ClusterSection
    train: Train
    software: Software = Software()
    layout: LayoutPins = LayoutPins()
    search: SearchSettings = SearchSettings()
    reliability: Reliability | None = None


class _Priced(Section):
    price_per_gpu_hour: Price | None = None


NETWORK_FIELDS = ("gpus_per_node", "scaleout_gbps", "pod_gpus", "oversubscription", "host_memory_gib")


def resolve_cluster(section: ClusterSection, reading: Reading) -> Cluster:
    network = {name: value for name in NETWORK_FIELDS if (value := getattr(section, name)) is not None}
    gpus: dict[str, Gpu] = {}
    with located(within="cluster.gpu"):
        for reference in listed(section.gpu, reading.about("gpu")):
            gpu = load_gpu(reference, reading).model_copy(update=network)
            if gpus.setdefault(gpu.name, gpu) != gpu:
                raise InputError(f"two different GPUs are called {gpu.name}", fix="Give each a name of its own.")
        if not gpus:
            raise InputError("the list is empty", fix="Name a GPU; `meshplan gpus` lists them.")
    with located(within="cluster"):
        prices = _prices(section.price_per_gpu_hour, list(gpus.values()), reading)
    return Cluster(gpus=tuple(gpus.values()), num_gpus=section.num_gpus, prices_per_gpu_hour=prices)


def _prices(given: object, gpus: list[Gpu], reading: Reading) -> tuple[float | None, ...]:
    def price(value: object) -> float | None:
        return validate(_Priced, {"price_per_gpu_hour": value}, reading).price_per_gpu_hour

    if not isinstance(given, Mapping):
        return (None if given is None else price(given),) * len(gpus)
    by_name: dict[str, float | None] = {}
    for key, value in given.items():
        add_key(by_name, _priced_gpu(key, gpus), price(value))
    return tuple(by_name.get(gpu.name, by_name.get(gpu.base or "")) for gpu in gpus)


def _priced_gpu(key: object, gpus: list[Gpu]) -> str:
    """A price list may name catalogue GPUs that the job does not use, but no GPU that does not exist."""
    name = key if isinstance(key, str) else shown(key)
    own = [gpu for gpu in gpus if gpu.name == name] or [gpu for gpu in gpus if folded(gpu.name) == folded(name)]
    if gpu := own[0] if own else known_gpu(name):
        return gpu.name
    fix = did_you_mean(name, [gpu.name for gpu in gpus], "`meshplan gpus` lists the names.")
    raise InputError(f"no GPU is called {shown(key)}", field="price_per_gpu_hour", fix=fix)
