"""The casts around a matmul in fp8 or fp4."""

from ..graph.ops import Elementwise, Launches, Linear, Op
from ..graph.style import Style
from ..graph.tensors import Tensor

# Uncompiled torchao, for each element: abs and max for the scale; then to fp32, a product, a clamp, and to fp8.
EAGER_CAST_BYTES = 4 + 2 + 6 + 8 + 8 + 5
# The next two were set from one run on an H200.
EAGER_TRANSPOSE_BYTES = 16  # a strided copy of single bytes takes as long as streaming this many for each
EAGER_CAST_LAUNCHES = 48  # a dozen kernels and the Python of its tensor subclass, as so many plain launches


def with_casts(style: Style, gemm: Op, source: Tensor, output: Tensor) -> list[Op]:
    """`source` and `output` are the matmul's, in 16 bits."""
    work = gemm.work
    assert isinstance(work, Linear)
    inputs, outputs = (tensor.bytes_per_token / style.element_bytes for tensor in (source, output))
    # Scales by blocks, and grouped GEMMs, come with cast kernels of their own.
    plain = style.precision == "fp8" and style.fp8_recipe in ("tensorwise", "rowwise") and not work.routes
    if plain and style.casts_eagerly:
        # Each of the three GEMMs casts both of its operands afresh. Backward also transposes each operand once.
        once, transposed = EAGER_CAST_BYTES, EAGER_CAST_BYTES + EAGER_TRANSPOSE_BYTES
        gemm = gemm._replace(work=work._replace(weight_cast_bytes=(once, transposed)))
        before = Elementwise(once * inputs, transposed * inputs, source.share)
        after = Elementwise(0, (once + transposed) * outputs, output.share)
        launches = Launches(2 * EAGER_CAST_LAUNCHES, 2 * EAGER_CAST_LAUNCHES), Launches(0, 2 * EAGER_CAST_LAUNCHES)
    else:  # of the input now, and of the gradient in backward
        before = Elementwise(style.cast_bytes * inputs, 0, source.share)
        after = Elementwise(0, style.cast_bytes * outputs, output.share)
        launches = Launches(1, 0), Launches(0, 1)
    return [Op(gemm.module, before, launches[0]), gemm, Op(gemm.module, after, launches[1])]
