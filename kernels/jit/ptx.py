"""Steps that are tuned to single instructions: PTX on NVIDIA, plain Triton elsewhere."""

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
def max_without_nan(block, AXIS: tl.constexpr):
    """The maximum of the numbers; NaN or -inf if there are none. Only PTX is sure to drop a signalling NaN itself."""
    return tl.max(block if _PTX else tl.where(block > float("-inf"), block, float("-inf")), axis=AXIS)


@triton.jit
def opaque(CONSTANT: tl.constexpr):
    """A uint32 that the compiler cannot see through, as the grid's second axis always has one program.

    A product with a known power of two becomes a shift, on the busy integer pipe; this one stays a multiplication.
    """
    return tl.num_programs(1).to(tl.uint32) * CONSTANT


@triton.jit
def depth_of(score):
    """A uint32 that grows as the score falls. NaN counts as -inf, and -0.0 as +0.0."""
    if _PTX:  # LLVM takes twice the instructions
        depth = tl.inline_asm_elementwise(
            """{
            .reg .b32 bits, sign;
            max.f32 bits, $1, 0fFF800000;
            add.rn.f32 bits, bits, 0f00000000;
            shr.s32 sign, bits, 31;
            lop3.b32 $0, bits, sign, 0x7FFFFFFF, 0xD2;
            }""",
            "=r,f",
            [score],
            dtype=tl.uint32,
            is_pure=True,
            pack=1,
        )
    else:
        bits = (tl.where(score > float("-inf"), score, float("-inf")) + 0.0).to(tl.int32, bitcast=True)
        depth = (bits ^ (~(bits >> 31) & 0x7FFFFFFF)).to(tl.uint32, bitcast=True)
    return depth


@triton.jit
def equal_flags(block, value):
    """Bit i says whether `block[i]` equals `value`, for uint32 blocks of at most 32."""
    SIZE: tl.constexpr = block.shape[0]
    BYTE: tl.constexpr = min(SIZE, 8)  # eight flags at a time, as each takes a register
    if _PTX:
        differs = tl.inline_asm_elementwise(
            "{ .reg .u32 gap; add.u32 gap, $1, $2; min.u32 $0, gap, 1; }",
            "=r,r,r",
            [block, 0 - value],
            dtype=tl.uint32,
            is_pure=True,
            pack=1,
        )
    else:
        differs = (block != value).to(tl.uint32)
    differs = tl.reshape(differs, (SIZE // BYTE, BYTE, block.shape[1], block.shape[2]))
    packed = tl.sum(differs * (opaque(1) << tl.arange(0, BYTE).to(tl.uint32))[None, :, None, None], axis=1)
    packed <<= (8 * tl.arange(0, SIZE // BYTE)).to(tl.uint32)[:, None, None]
    return tl.sum(packed, axis=0, keep_dims=True) ^ (2**SIZE - 1)


@triton.jit
def wait_for_inputs(EARLY: tl.constexpr):
    """Must come before any load or store of a kernel that is launched EARLY, while the one before it winds down."""
    if EARLY:
        tl.extra.cuda.gdc_wait()


@triton.jit
def _approximate(INSTRUCTION: tl.constexpr, x):
    return tl.inline_asm_elementwise(
        INSTRUCTION + ".approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1
    )


@triton.jit
def sigmoid(x, MASKS: tl.constexpr):
    """With MASKS it is NaN for a logit of -inf, as for NaN. That costs an instruction, and changes no other bit."""
    if _PTX:
        # 0.25 / (0.25 + 2^(-x log2(e) - 2) * unmasked). The approximate instructions flush denormals; the quarter
        # keeps the range of PyTorch's sigmoid. Saturating 2^-126 x + 8 gives `unmasked` as 0 or 1, and inf * 0 is
        # NaN: masking then takes no turn on the integer pipe, which the selection needs.
        power = _approximate("ex2", tl.fma(x, -1.4426950408889634, -2.0))
        if MASKS:
            power *= tl.inline_asm_elementwise(
                "fma.rn.sat.f32 $0, $1, 0f00800000, 0f41000000;", "=f,f", [x], tl.float32, is_pure=True, pack=1
            )
        result = 0.25 * _approximate("rcp", power + 0.25)
    else:
        result = 1.0 / (1.0 + tl.exp(-x))
        if MASKS:
            result = tl.where(x > float("-inf"), result, float("nan"))
    return result
