"""The router's hottest steps, as PTX on NVIDIA and as plain Triton elsewhere."""

import triton
import triton.language as tl

from .launch import NVIDIA

_PTX = tl.constexpr(NVIDIA)


@triton.jit
def add_min(a, b, limit):
    """`min(a + b, limit)` of uint32: one instruction on Hopper, if LLVM is kept from regrouping a chain of them."""
    if _PTX:
        result = tl.inline_asm_elementwise(
            "{ .reg .u32 sum; add.u32 sum, $1, $2; min.u32 $0, sum, $3; }",
            "=r,r,r,r",
            [a, b, limit],
            dtype=tl.uint32,
            is_pure=True,
            pack=1,
        )
    else:
        result = tl.minimum(a + b, limit)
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
