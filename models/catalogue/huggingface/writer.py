"""A Hugging Face config from an architecture: what the config readers do, backwards."""

from ...architecture.model import Architecture
from ...base.errors import InputError
from ...base.fields import Reading
from .defaults import numerics_notes, numerics_of
from .families import FAMILIES
from .family import Keys
from .numerics_writer import ignored_by_transformers
from .own_config import own_config
from .reader import read_config
from .shapes_writer import sizes

MODEL_TYPES = {name: family.model_type for name, family in FAMILIES.items() if family.model_type}

_FIX = "Plan it from a Hugging Face config.json that transformers builds as it is written."


def transformers_config(model: Architecture) -> Keys:
    """A config.json of numbers and our own words: no text of the user's is in it. Show `transformers_notes` with it."""
    if own := own_config(model):
        return own
    numerics, cannot = numerics_of(model), f"transformers cannot build {model.name} as it was planned"
    if model.family not in FAMILIES:
        raise InputError(f"{cannot}: its family is not known", fix=_FIX)
    ropes = numerics.rope, numerics.local_rope, numerics.compressed_rope
    if any(rope and rope.scaling and rope.scaling.kind == "unknown" for rope in ropes):
        raise InputError(f"{cannot}: its RoPE scaling is not known ({'; '.join(numerics.not_carried)})", fix=_FIX)
    if model.family == "mpt" and numerics.attention_dropout:
        raise InputError(f"{cannot}: it takes no rate of attention dropout for MPT", fix="Set attn_pdrop to 0.")
    family, valued = FAMILIES[model.family], model.model_copy(update={"numerics": numerics})
    config = {"model_type": family.model_type or model.family} | sizes(model)
    for write in family.write:
        config |= write(valued)
    config |= {"initializer_range": numerics.init_std, "pad_token_id": numerics.padding_token}
    for part in family.numerics:
        config |= part.write(numerics)
    try:
        rebuilt = _compared(read_config(config, None, Reading()))
    except InputError as error:
        raise InputError(f"{cannot}: {error}", fix=_FIX) from None
    if differing := [name for name, value in _compared(model).items() if rebuilt[name] != value]:
        raise InputError(f"{cannot}: its {', '.join(differing)} would differ", fix=_FIX)
    return config


def transformers_notes(model: Architecture) -> list[str]:
    """Where the model that transformers trains from `transformers_config` is not the one that was asked for."""
    if model.numerics and model.numerics.own_config:
        return []
    family = FAMILIES.get(model.family)
    takes_aux_loss = family is not None and "router_aux_loss_coef" in family.all_defaults and model.family != "llama4"
    ignored = list(ignored_by_transformers(model, numerics_of(model), takes_aux_loss))
    return numerics_notes(model) + (
        [f"transformers trains this model without {'; '.join(ignored)}."] if ignored else []
    )


def _compared(model: Architecture) -> Keys:
    numerics = numerics_of(model).model_dump(exclude={"not_carried", "assumed"})
    # A model that was cut short may list layers that it no longer has.
    numerics["layers_without_rope"] = [index for index in numerics["layers_without_rope"] if index < model.num_layers]
    shapes = model.model_dump(exclude={"name", "family", "max_positions", "numerics"})
    return shapes | {f"numerics.{name}": value for name, value in numerics.items()}
