"""Compiles each kernel for sm90 with no GPU, by running the ops on meta tensors. Prints the kernels' names.

It has a process of its own because Triton cannot compile once it has been imported as an interpreter.
"""

import torch
import triton
from triton.backends.compiler import GPUTarget

from meshplan.kernels import moe
from meshplan.kernels.activation import swiglu
from meshplan.kernels.jit import launch
from meshplan.kernels.loss import cross_entropy
from meshplan.kernels.norm import rms_norm

POINTERS = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int32: "*i32", torch.int64: "*i64"}


def compile_kernel(plan, tensors, numbers):
    kernel = plan.kernel
    types = [POINTERS[x.dtype] for x in tensors] + ["i32" if isinstance(n, int) else "fp32" for n in numbers]
    aligned = [True] * len(tensors) + [isinstance(n, int) and n % 16 == 0 for n in numbers]
    source = triton.compiler.ASTSource(
        kernel,
        dict(zip(kernel.arg_names, types + ["constexpr"] * len(plan.constants), strict=True)),
        dict(zip(kernel.arg_names[len(types) :], plan.constants, strict=True)),
        {(position,): [["tt.divisibility", 16]] for position, yes in enumerate(aligned) if yes},
    )
    return triton.compile(source, target=GPUTarget("cuda", 90, 32), options=plan.compile_options())


def compile_instead_of_launching(report):
    launch.Plan.launch = lambda plan, _, *rest: report(plan.kernel, compile_kernel(plan, *rest))
    launch.multiprocessors = lambda _: 132
    launch.launches_early = lambda _: True
    launch.NVIDIA = True
    from meshplan.kernels.jit import layout  # only now: the kernels' modules copy the names above

    layout.needs_portable = lambda _: False


def tensor(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)


def run_every_op():
    for backend in ("triton", "portable"):
        for tokens, n in [(512, 72), (8192, 72), (4096, 256)]:  # one for each of the router's selections
            moe.topk_gate(tensor(tokens, n, dtype=torch.float32), 8, backend=backend)
            scale, bias = tensor(1), tensor(n, dtype=torch.float32)
            routed = moe.sigmoid_gate_topk_renorm(tensor(tokens, n + 1), 6, 1, 2.5, scale, bias, backend=backend)[0]
    x, slots = tensor(4096, 1024), tensor(4096, 6, dtype=torch.int64)
    x = moe.unpermute(moe.permute(x, slots, backend="triton"), slots, routed, backend="triton")
    x = swiglu(rms_norm(x, tensor(1024), backend="triton"), x, backend="triton")
    cross_entropy(x[:, :1001].contiguous(), slots[:, 0], backend="triton").backward()


if __name__ == "__main__":
    compile_instead_of_launching(lambda kernel, built: print(kernel.fn.__module__, built.name, len(built.asm["cubin"])))
    run_every_op()
