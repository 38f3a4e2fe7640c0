"""The parts of a layout that trade time for memory and are one value for a whole search."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, TypeAdapter, ValidationInfo

from ..base.errors import InputError
from ..base.fields import ONE_OR_SEVERAL, Section, choice, real
from ..base.scalars import parse_bool

# Megatron's names for --recompute-modules, and mlp_act
RecomputedModule = Literal[
    "core_attn", "layernorm", "mla_up_proj", "mlp", "mlp_act", "moe", "moe_act", "shared_experts", "gdn", "gdn_norm_out"
]
# Megatron's names for --offload-modules
OffloadedModule = Literal[
    "attn_norm", "qkv_linear", "core_attn", "attn_proj", "mlp_norm", "expert_fc1", "moe_act", "fused_group_mlp"
]

_AS_SET = AfterValidator(lambda names: tuple(sorted(set(names))))
RecomputedModules = Annotated[
    tuple[Annotated[RecomputedModule, choice(RecomputedModule)], ...], ONE_OR_SEVERAL, _AS_SET
]
OffloadedModules = Annotated[tuple[Annotated[OffloadedModule, choice(OffloadedModule)], ...], ONE_OR_SEVERAL, _AS_SET]


def _share_of_flag(value: object) -> object:
    try:
        return float(parse_bool(value))
    except InputError:
        return value


Fraction = Annotated[float, real(0, 1, fix="It is a share: write true, 0.5 or 50%."), BeforeValidator(_share_of_flag)]


def _share_or_modules(value: Any, info: ValidationInfo) -> Any:
    value = _share_of_flag(value)
    names = isinstance(value, list | tuple) or (isinstance(value, str) and value.strip(" [")[:1].isalpha())
    return TypeAdapter(OffloadedModules if names else Fraction).validate_python(value, context=info.context) or 0.0


class Offload(Section):
    """The shares that are kept in the host's memory."""

    optimizer: Fraction = 0.0
    weights: Fraction = 0.0
    activations: Annotated[float | tuple[OffloadedModule, ...], BeforeValidator(_share_or_modules)] = 0.0


def _named_parts(value: object) -> object:
    """`false` keeps everything on the GPU, and so keeps a search from offloading."""
    try:
        wanted = parse_bool(value)
    except InputError:
        return value
    if wanted:
        fix = "Write {optimizer: true}, or name weights or activations there; each takes true or a share."
        raise InputError("say what goes to the host", fix=fix)
    return Offload()


OffloadSetting = Annotated[Offload, BeforeValidator(_named_parts)]
