"""A family without a reader is taken from what transformers builds, or refused by the part that is not modelled."""

import json
import subprocess

import pytest

from meshplan.models.architecture.counts import forward_flops_per_token, parameter_counts
from meshplan.models.base.errors import InputError
from meshplan.models.catalogue import load_model
from meshplan.models.catalogue.huggingface import unknown
from meshplan.models.catalogue.huggingface.families import FAMILIES
from meshplan.models.catalogue.huggingface.mapping import map_model
from meshplan.models.catalogue.huggingface.mapping_parts import Unmapped
from meshplan.models.catalogue.huggingface.writer import MODEL_TYPES, transformers_config
from meshplan.models.catalogue.stored import model_to_dict

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from meshplan.kernels.meta_model import describe  # noqa: E402

SMALL = {"hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2}
SMALL |= {"intermediate_size": 96, "vocab_size": 100, "pad_token_id": 0}
EXAONE = SMALL | {"model_type": "exaone4", "sliding_window": 12}


def mapped(keys):
    """In this process, which has transformers loaded already."""
    return map_model(json.loads(json.dumps(describe(keys))), "mapped", keys["model_type"])


def their_total(keys):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**keys)).num_parameters()


@pytest.mark.parametrize(
    "family",
    [
        "mistral",
        "qwen2",
        "gemma2",
        "olmo3",
        "apertus",
        "gpt2",
        "gpt_neox",
        "qwen2_moe",
        "deepseek_v3",
        "mimo_v2_flash",
        "qwen3_next",
        "kimi_linear",
        "nemotron_h",
        "granitemoehybrid",
    ],
)
def test_the_mapping_finds_what_a_familys_reader_does(family):
    keys = {"model_type": MODEL_TYPES.get(family, family), "num_hidden_layers": 6}
    read, found = load_model(keys), mapped(keys)
    assert found.layers == read.layers and found.experts == read.experts
    assert parameter_counts(found) == parameter_counts(read)
    assert forward_flops_per_token(found, 2**16) == forward_flops_per_token(read, 2**16)
    for trait in ("activation", "norm", "norm_placement", "parallel_residual", "residual_dropout", "logit_softcap"):
        assert getattr(found, trait) == getattr(read, trait), trait


@pytest.mark.parametrize(
    ("keys", "windows", "mixers"),
    [
        (EXAONE, [12, 12, 12, None], {"attention"}),
        ({"model_type": "starcoder2", "sliding_window": 9}, [9] * 4, {"attention"}),
        ({"model_type": "granitemoe", "sliding_window": 9}, [None] * 4, {"attention"}),  # a key that it ignores
        ({"model_type": "phimoe", "sliding_window": 9}, [9] * 4, {"attention"}),
        ({"model_type": "bamba", "attn_layer_indices": [1], "mamba_n_heads": 8}, [None] * 4, {"attention", "mamba2"}),
    ],
)
def test_families_without_a_reader_map_with_their_count(keys, windows, mixers):
    assert keys["model_type"] not in FAMILIES
    model = mapped(SMALL | keys)
    assert parameter_counts(model).total == their_total(SMALL | keys)
    assert [layer.window for layer in model.layers] == windows
    assert {layer.mixer for layer in model.layers} == mixers


@pytest.mark.parametrize(
    ("keys", "part"),
    [
        ({"model_type": "jamba"}, "JambaMambaMixer is a recurrent mixer other than Mamba-2"),
        ({"model_type": "rwkv"}, "attention.time_"),
        ({"model_type": "electra"}, "bidirectional"),
        ({"model_type": "falcon_h1", "mamba_d_ssm": 128}, "several mixers"),
        ({"model_type": "diffllama"}, "several mixers"),
        ({"model_type": "lfm2", "full_attn_idxs": [1]}, "conv.conv.weight"),
        ({"model_type": "cohere"}, "order: norm, mixer, feed-forward"),
        ({"model_type": "phi"}, "lm_head.bias"),
        ({"model_type": "persimmon"}, "layer 0 has .* parameters where the nearest layer kind has"),
    ],
)
def test_what_would_be_mispriced_is_refused_by_name(keys, part):
    with pytest.raises(Unmapped, match=part):
        mapped(SMALL | keys)


def test_a_folder_is_read_in_another_process_without_its_code_and_exports_its_own_config(tmp_path, monkeypatch):
    for name in ("transformers.py", "modeling_own.py"):
        (tmp_path / name).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    code = {"auto_map": {"AutoModelForCausalLM": "modeling_own.Model"}, "attn_implementation": "own", "about": "a b"}
    (tmp_path / "config.json").write_text(json.dumps(EXAONE | code))
    monkeypatch.chdir(tmp_path)
    notes = []
    model = load_model("./config.json", notes=notes)
    assert not (tmp_path / "ran").exists()
    assert "meta device" in notes[0] and f"{their_total(EXAONE):,}" in notes[0]
    stored = json.loads(json.dumps(model_to_dict(model)))
    assert transformers_config(load_model(stored, allow_files=False)) == EXAONE
    with pytest.raises(InputError, match="no longer the model that its own config builds"):
        transformers_config(load_model(stored | {"vocab_size": 200}))


def test_nothing_is_built_without_files_without_transformers_or_past_a_limit(monkeypatch):
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: pytest.fail("a process was started"))
    with pytest.raises(InputError, match="no model code is run here"):
        load_model(EXAONE, allow_files=False)
    with pytest.raises(InputError, match="num_hidden_layers"):
        load_model(EXAONE | {"num_hidden_layers": 10**6})
    monkeypatch.setattr(unknown, "find_spec", lambda name: None)
    with pytest.raises(InputError, match="is not installed"):
        load_model(EXAONE)


def test_a_build_that_takes_too_long_is_stopped(monkeypatch):
    monkeypatch.setattr(unknown, "BUILD_TIMEOUT_S", 0.01)
    with pytest.raises(InputError, match="did not build it within"):
        load_model(EXAONE | {"vocab_size": 101})


def test_a_type_that_transformers_lacks_is_said_to_be_one():
    assert "has no causal language model of that type" in describe({"model_type": "own_model"})["problem"]
