"""The router's hottest steps, as PTX on NVIDIA and as plain Triton elsewhere."""

import triton
import triton.language as tl

from .launch import NVIDIA

_PTX = tl.constexpr(NVIDIA)


@triton.jit
def _add_min(a, a_offset, b, b_offset):
    least = tl.inline_asm_elementwise(
        "{ .reg .u32 a, b; add.u32 a, $1, $2; add.u32 b, $3, $4; min.u32 $0, a, b; }",
        "=r,r,r,r,r",
        [a, a_offset, b, b_offset],
        dtype=tl.uint32,
        is_pure=True,
        pack=1,
    )
    return least, tl.zeros_like(least)


@triton.jit
def least_sum(block, offset):
    """The minimum of `block + offset` over the first dim, in uint32.

    Hopper adds and takes a minimum in one instruction, but only where the two stand side by side in a chain.
    """
    if _PTX:
        least, rest = tl.reduce((block, tl.broadcast_to(offset, block.shape)), 0, _add_min, keep_dims=True)
        result = least + rest
    else:
        result = tl.min(block + offset, axis=0, keep_dims=True)
    return result


@triton.jit
def sigmoid_or_nan(x):
    """The sigmoid, or NaN for a masked logit (-inf or NaN)."""
    if _PTX:
        # 0.25 / (0.25 + 2^(-x log2(e) - 2) * unmasked). The approximate instructions flush denormals; the quarter
        # keeps the range of PyTorch's sigmoid. Saturating 2^-126 x + 8 gives `unmasked` as 0 or 1, and inf * 0 is
        # NaN: masking then takes no turn on the integer pipe, which the selection needs.
        result = 0.25 * tl.inline_asm_elementwise(
            """{
            .reg .f32 power, unmasked;
            fma.rn.f32 power, $1, 0fBFB8AA3B, 0fC0000000;
            ex2.approx.ftz.f32 power, power;
            fma.rn.sat.f32 unmasked, $1, 0f00800000, 0f41000000;
            fma.rn.f32 power, power, unmasked, 0f3E800000;
            rcp.approx.ftz.f32 $0, power;
            }""",
            "=f,f",
            [x],
            dtype=tl.float32,
            is_pure=True,
            pack=1,
        )
    else:
        result = tl.where(x > float("-inf"), 1.0 / (1.0 + tl.exp(-x)), float("nan"))
    return result
