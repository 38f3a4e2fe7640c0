"""A multimodal config gives the language model that transformers builds in it, and counts the rest."""

import copy
import random

import pytest

from meshplan.models.architecture.counts import parameter_counts
from meshplan.models.catalogue import load_model
from meshplan.models.catalogue.huggingface.towers import WRAPPERS

TEXT = {"hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 4}
TEXT |= {"vocab_size": 100, "pad_token_id": 0, "head_dim": 16}
QWEN4 = {f"indexer_{key}": 1 for key in ("n_heads", "kv_heads", "budget", "compress_ratio")} | {"indexer_head_dim": 16}
SIZES = ["intermediate_size", "out_hidden_size", "projector_input_dim", "projector_output_dim", "vision_output_dim"]
SIZES += ["pos_emb_height", "pos_emb_width", "position_embedding_size", "output_proj_dims", "head_dim"]
SMALL = ["depth", "num_hidden_layers", "patch_size", "spatial_merge_size", "temporal_patch_size", "conv_kernel_size"]


def tower_config(draw, known):
    keys = {key: 8 * draw.randint(2, 9) for key in SIZES} | {key: draw.randint(2, 5) for key in SMALL}
    keys |= {"deepstack_visual_indexes": [0], "merge_kernel_size": [1, 3], "hidden_size": 192, "image_size": 160}
    keys |= {"num_position_embeddings": 49, "subsampling_conv_channels": [16, 8]}
    return {key: value for key, value in keys.items() if key in known and draw.random() < 0.7} | {"patch_size": 4}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_language_model_and_the_towers_make_up_transformers_count(wrapper, seed):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    draw = random.Random(f"{wrapper} {seed}")
    keys = {"model_type": wrapper, "text_config": TEXT | (QWEN4 if wrapper == "qwen4_exp" else {})}
    towers = ["vision_config", "audio_config"] if wrapper == "gemma4" and seed else ["vision_config"]
    defaults = transformers.AutoConfig.for_model(wrapper, **{tower: {} for tower in towers})
    keys |= {tower: tower_config(draw, getattr(defaults, tower).to_dict()) for tower in towers}
    keys |= {"tie_word_embeddings": bool(seed), "multimodal_projector_bias": bool(seed)}
    keys["text_config"]["tie_word_embeddings"] = bool(seed)
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**copy.deepcopy(keys))
        built = transformers.AutoModelForImageTextToText.from_config(config)
    sizes = {name: weight.numel() for name, weight in built.named_parameters()}
    text = sum(size for name, size in sizes.items() if "language_model" in name or "lm_head" in name)
    audio = sum(size for name, size in sizes.items() if "audio" in name)
    notes = []
    assert parameter_counts(load_model(keys, allow_files=False, notes=notes)).total == text
    assert f"the {sum(sizes.values()) - text - audio:,} parameters of its vision tower" in notes[0]
    assert (f"the {audio:,} parameters of its audio tower" in notes[0]) == bool(audio)


def test_the_whole_models_tie_goes_before_the_language_models():
    keys = {"model_type": "qwen3_vl", "text_config": TEXT | {"tie_word_embeddings": False}}
    assert not load_model(keys).tied_embeddings
    assert load_model(keys | {"tie_word_embeddings": True}).tied_embeddings


@pytest.mark.parametrize(
    ("wrapper", "vision", "note"),
    [("llava", {"depth": 3}, "were not counted"), ("mistral3", {"patch_size": "wide"}, "could not be counted")],
)
def test_a_tower_that_cannot_be_counted_stops_nothing_and_is_named(wrapper, vision, note):
    text, notes = TEXT | {"model_type": "llama"}, []
    keys = {"model_type": wrapper, "text_config": text, "vision_config": vision}
    assert load_model(keys, allow_files=False, notes=notes) == load_model(text)
    assert "only the language model" in notes[0] and note in notes[0]
