"""What communication adds to the tensors of any graph. Each is empty in a layout that does not use that axis."""

from ..base.values import CpKind
from .ops import CoreAttention, ExpertExchange, Graph, Op, TensorExchange
from .style import Style
from .tensors import ByHeads, Share, Tensor


def with_context_buffers(
    graph: Graph, style: Style, kind: CpKind | None, saves_gathered_keys: bool, may_deal_heads: bool
) -> Graph:
    """Without a `kind` it is a ring, but for the windows that the stack's ring lacks: those bring their own buffers.

    All-to-alls leave attention's output in two layouts, and both are saved. Room is left for that if they may run.
    """
    two_outputs = kind == "all_to_all" if kind else may_deal_heads

    def buffered(op: Op) -> Op:
        core = op.work
        if not (isinstance(core, CoreAttention) and core.fused):
            return op._replace(saved=tuple(each for each in op.saved if two_outputs or each.share is not Share.RING))
        if kind is None and core.window and not style.ring_has_windows:
            return op
        scratch = tuple(each for each in op.scratch if not (isinstance(each.share, ByHeads) and each.share.all_keys))
        queries = style.element_bytes * core.heads * core.head_dim
        keys = style.element_bytes * core.kv_heads * (core.head_dim + core.value_dim)  # with the values
        if kind == "all_gather":  # the whole sequence's keys, their gradients, and a copy of those in the ranks' order
            whole = Tensor(keys, ByHeads(core.kv_heads, all_keys=True, may_deal_heads=False))
            saved = (whole,) * saves_gathered_keys
            return op._replace(saved=op.saved + saved, scratch=scratch + (whole,) * (3 - len(saved)))
        # All-to-alls reorder the gradients, and receive them. A ring has keys and gradients both arriving and in use.
        return op._replace(
            scratch=(*scratch, Tensor(2 * (queries + keys) if kind == "all_to_all" else 4 * keys, Share.RING))
        )

    return graph._replace(ops=tuple(map(buffered, graph.ops)))


def with_gathered_inputs(graph: Graph) -> Graph:
    """Plain matmuls save the input that tp has gathered. Each gives a partial gradient of all of it, to be summed."""
    ops = list(graph.ops)
    for index, op in enumerate(graph.ops):
        if not (isinstance(op.work, TensorExchange) and op.work.kind == "enter"):
            continue
        whole = Tensor(op.work.bytes_per_token, Share.GATHERED)
        reader = next((later for later in range(index, len(ops)) if ops[later].input), None)
        if reader is None or (source := ops[reader].input) is None:
            continue
        ops[reader] = ops[reader]._replace(scratch=(*ops[reader].scratch, whole, whole))
        extra = source._replace(share=Share.REGATHERED)
        ops[index] = op._replace(saved=(*op.saved, extra), output=extra)
    return graph._replace(ops=tuple(ops))


def with_gathered_tokens(graph: Graph) -> Graph:
    """The `allgather` dispatcher holds all its group's tokens, or their gradients, on each side of the experts."""

    def buffered(op: Op) -> Op:
        if not isinstance(op.work, ExpertExchange):
            return op
        tokens, rows = op.work.bytes_per_token, op.work.bytes_per_token * op.work.routes.top_k
        return op._replace(scratch=(Tensor(tokens, Share.EXPERT_GROUP), Tensor(rows, Share.ROUTED)))

    return graph._replace(ops=tuple(map(buffered, graph.ops)))
