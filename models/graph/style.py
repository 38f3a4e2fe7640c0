"""Which kernels a software stack runs. The defaults are plain, eager PyTorch with fused attention."""

from math import ceil
from typing import Literal, NamedTuple

from ..base.values import Fp8Recipe, Precision

Loss = Literal[
    "plain",  # PyTorch's own, on each tp rank's share of the vocabulary
    "gathered",  # PyTorch's own, on logits gathered over tp
    "vocabulary_parallel",  # an fp32 softmax over the shares, turned into the gradient in place
    "compiled",  # the same steps, joined by a compiler and still in fp32
    "fused",  # one kernel, whose gradient overwrites the logits
    "chunked",  # the head and the loss for a part of the tokens at a time
    "fused_linear",  # Liger's: as chunked, with a fused loss, and with chunks whose logits are as large as the input
]


# An element with its part of the scales: fp32 for each 128, or a byte for each 32. Other recipes have next to none.
_FP8_BYTES: dict[Fp8Recipe, float] = {"blockwise": 1 + 4 / 128, "mxfp8": 1 + 1 / 32}
_FP4_BYTES = 1 / 2 + 1 / 16


class Style(NamedTuple):
    precision: Precision = "bf16"
    fp8_recipe: Fp8Recipe = "tensorwise"
    quantizes_in_torchao: bool = False  # and not in Transformer Engine, unless the kernels are all fused
    remembers_scales: bool = False  # from earlier steps, whatever the recipe: the release has no other way
    reads_fp8_either_way: bool = False  # a matmul needs no transposed copy of an operand that has one scale
    fused_elementwise: bool = False  # rotary embeddings, activations, softmax and dropout, one kernel each
    eager_activation: bool = False  # the MLP's, even so
    fused_norm: bool = False
    norms_in_linears: bool = False  # a norm that only one matmul reads is part of that module, and none of its own
    fused_projections: bool = False  # one GEMM for query, key and value, and one for gate and up
    fused_attention: bool = True
    fused_routing: bool = False  # permutation kernels, with the router's weights applied inside the experts
    fused_scan: bool = False  # FLA's or mamba-ssm's kernels run, and not the model code's fallback in plain PyTorch
    fused_sparse: bool = False  # sparse attention has kernels of its own, and is not a mask on dense attention
    weighs_rows_in_fp32: bool = False  # the experts' outputs, by the router's scores
    saves_fp32_rows: bool = False  # as it copies them to fp32 first
    saves_fp8_activation_inputs: bool = False  # of the routed experts, as Megatron's activation_func_fp8_input_store
    splits_mtp_projection: bool = True  # over tp
    attention_kernel: Literal["flash1", "flash2", "vendor"] = "vendor"
    loss: Loss = "plain"
    parallel_loss_in_steps: bool = False  # under tp the plain loss is DTensor's, a kernel for each arithmetic step
    runs_model_code: bool = False  # Hugging Face's, as written: a sliding window is then a dense mask
    ring_has_windows: bool = True  # otherwise cp splits the heads of a layer with a window, or gathers its keys

    @property
    def fused_loss(self) -> bool:
        return self.loss in ("compiled", "fused", "chunked", "fused_linear")

    @property
    def element_bytes(self) -> int:
        return 4 if self.precision == "fp32" else 2

    @property
    def quantized(self) -> bool:
        return self.precision in ("fp8", "fp4")

    @property
    def matmul_input_bytes(self) -> float:
        if not self.quantized:
            return self.element_bytes
        return _FP4_BYTES if self.precision == "fp4" else _FP8_BYTES.get(self.fp8_recipe, 1)

    @property
    def casts_eagerly(self) -> bool:
        """torchao, without a compiler."""
        return self.quantizes_in_torchao and not self.fused_elementwise

    def saved_input_bytes(self, elements: int) -> int:
        """What a matmul keeps of its input, for its weight's gradient. Eager torchao casts it again in backward."""
        return ceil((self.element_bytes if self.casts_eagerly else self.matmul_input_bytes) * elements)

    @property
    def cast_bytes(self) -> float:
        """An operand is read, and written narrow in each orientation. A scale that spans it takes a read before."""
        recipe = self.fp8_recipe if self.precision == "fp8" else "fp4"
        reads = 2 if recipe in ("fp4", "tensorwise", "rowwise") and not self.remembers_scales else 1
        orientations = 1 if recipe in ("tensorwise", "delayed") and self.reads_fp8_either_way else 2
        return reads * self.element_bytes + orientations * self.matmul_input_bytes

    @property
    def unquantized(self) -> Precision:
        return "bf16" if self.quantized else self.precision
