"""`meshplan gpus`."""

from .common import JsonOption, number, print_json, print_table


def command(as_json: JsonOption = False) -> None:
    """List the built-in GPUs. Rates are dense datasheet peaks, and bandwidths are per GPU in one direction.

    --json adds the aliases and the host's memory, in the format that a job takes for a GPU of your own.
    """
    from ...models.catalogue import builtin_gpus

    gpus = builtin_gpus()
    if as_json:
        print_json(gpus)
        return
    columns = {
        "memory_gib": "memory\nGiB",
        "bf16_tflops": "bf16\nTFLOPS",
        "fp8_tflops": "fp8\nTFLOPS",
        "fp4_tflops": "fp4\nTFLOPS",
        "hbm_gb_per_s": "HBM\nGB/s",
        "gpus_per_node": "GPUs a\nnode",
        "scaleup_gb_per_s": "node\nGB/s",
        "scaleout_gbps": "network\nGbit/s",
    }
    rows = (
        [gpu.name, *(number(getattr(gpu, field), 3 if field == "memory_gib" else 1) for field in columns)]
        for gpu in gpus
    )
    print_table(["name", *columns.values()], rows)
