"""LoRA, as peft runs it: a graph's weights are frozen, and two thin matmuls run beside each targeted one."""

from collections.abc import Iterator
from typing import NamedTuple

from .ops import Elementwise, Graph, Launches, Linear, Op
from .style import Style
from .tensors import Share, Tensor
from .weights import Weight, WeightSplit

_FP32 = 4


class Adapters(NamedTuple):
    rank: int
    matrices: frozenset[str]  # by their weights' names
    every_mixer: bool  # and all matrices of attention, or of what stands in its place
    casts_inputs: bool  # they are fp32 under autocast, so each widens its input, narrows it again and saves that
    dequantizes: bool  # the layers' frozen matrices are stored in four bits

    def targets(self, op: Op) -> list[Weight]:
        of_mixer = self.every_mixer and not op.regions & {"mlp", "moe"}
        return [weight for weight in adaptable(op) if of_mixer or weight.name in self.matrices]


def adaptable(op: Op) -> list[Weight]:
    return [weight for weight in op.weights if weight.matmul] if op.input else []


def with_adapters(graph: Graph, adapters: Adapters, style: Style) -> Graph:
    ops: list[Op] = []
    alive: dict[tuple[object, ...], bool] = {}  # for the latest matmul input of each size: whether backward keeps it
    for op in graph.ops:
        ops.append(_frozen(op, adapters.dequantizes))
        targets = adapters.targets(op)
        if targets and op.input:
            # What the model code holds as one matrix has one adapter.
            joined = style.runs_model_code and isinstance(op.work, Linear) and not op.work.routes
            for weights in [targets] if joined else [[weight] for weight in targets]:
                saves_input = adapters.casts_inputs or not alive.get(op.input[:2])
                ops += _adapter(op, op.input, weights, adapters, style, saves_input)
                alive[op.input[:2]] = True
        alive |= {tensor[:2]: tensor.need != "matmul" for tensor in op.saved if "matmul" in tensor.need}
    return graph._replace(ops=tuple(ops))


def _frozen(op: Op, dequantizes: bool) -> Op:
    work, scratch = op.work, op.scratch
    saved = tuple(tensor for tensor in op.saved if tensor.need in ("input", "input_and_matmul"))
    if isinstance(work, Linear):
        work = work._replace(frozen=True, dequantized=dequantizes and op.input is not None)
        op = op._replace(launches=Launches(1 + work.dequantized, 1 + work.dequantized))
    elif isinstance(work, Elementwise) and (own := [tensor for tensor in op.saved if tensor.need == "own_weight"]):
        # The weight's gradient was a product and a sum. The other temporaries are as before, with less saved beside.
        work = work._replace(backward_bytes=work.backward_bytes - 4 * sum(tensor.bytes_per_token for tensor in own))
        scratch += tuple(tensor for tensor in op.saved if tensor not in saved) * bool(scratch)
    weights = tuple(weight._replace(frozen=True) for weight in op.weights)
    return op._replace(work=work, saved=saved, scratch=scratch, weights=weights)


def _adapter(
    base: Op, source: Tensor, weights: list[Weight], adapters: Adapters, style: Style, saves_input: bool
) -> Iterator[Op]:
    linear, rank, name = base.work, adapters.rank, weights[0].name
    assert isinstance(linear, Linear)
    routes, outputs = linear.routes, sum(weight.shape[-2] for weight in weights)
    stack, row = ((routes.experts,), routes.top_k) if routes else ((), 1)
    row *= style.element_bytes
    cut, uncut = (
        (WeightSplit.EXPERT, WeightSplit.EXPERT_ONLY) if routes else (WeightSplit.TENSOR, WeightSplit.REPLICATED)
    )
    narrow, wide = (Share.EXPERT, Share.ROUTED) if routes else (Share.TENSOR, Share.SEQUENCE)
    cuts_input, cuts_output = linear.split == "row", linear.split == "column"
    incoming = Tensor(row * linear.inputs, source.share, input_of=source.input_of)
    latent, outgoing = Tensor(row * rank, wide), Tensor(row * outputs, narrow if cuts_output else wide)
    casts = adapters.casts_inputs and style.element_bytes < _FP32

    def op(work: Linear | Elementwise, launches: Launches, *saved: Tensor) -> Op:
        return Op(base.module, work, launches, saved, regions=base.regions)

    # Backward adds its gradient to the frozen matmul's. Each cast reads one precision and writes the other.
    cast_bytes = 2 * (1 + _FP32 / style.element_bytes) * incoming.bytes_per_token * casts
    fork = Elementwise(cast_bytes, cast_bytes + 3 * incoming.bytes_per_token, incoming.share)
    yield op(fork, Launches(4 * casts, 1 + 4 * casts), *[incoming] * saves_input)
    down = Linear(linear.inputs, rank, "row" if cuts_input else "none", style.unquantized, routes)
    weight = Weight(f"{name}.lora_A", (*stack, rank, linear.inputs), cut if cuts_input else uncut, matmul=True)
    gradients = (incoming,) * (1 + casts * _FP32 // style.element_bytes)
    yield op(down, Launches(1, 2), latent)._replace(output=latent, scratch=gradients, weights=(weight,))
    up = Linear(rank, outputs, "column" if cuts_output else "none", style.unquantized, routes)
    weight = Weight(f"{name}.lora_B", (*stack, outputs, rank), cut if cuts_output else uncut, matmul=True)
    yield op(up, Launches(1, 2))._replace(weights=(weight,))
    clones, size = adapters.dequantizes, outgoing.bytes_per_token  # peft copies a 4-bit matmul's result first
    scale_and_add = Elementwise((5 + 2 * clones) * size, 2 * size, outgoing.share)
    yield op(scale_and_add, Launches(2 + clones, 1))
