"""The Llama model, its config and its files, held to `transformers` in PyTorch."""

import json

import jax
import numpy as np
import pytest
from flax import nnx
from llamas import (
    IDS,
    OPTIONS,
    in_torch,
    loaded,
    save_plain_llama,
    save_random_llama,
    torch_logits,
    torch_loss,
)
from safetensors.numpy import load_file, save_file

import ipujax
from experiments import _llama_export, finetune
from experiments._hugging_face import read_json
from experiments._llama import Llama, rotate
from experiments._llama_config import parse_config, parse_end_ids
from experiments._llama_weights import PretrainedWeights

slow = pytest.mark.slow

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 48}


def edit_json(path, **changes):
    path.write_text(json.dumps(read_json(path) | changes))


@pytest.fixture
def plain_folder(tmp_path):
    return save_plain_llama(tmp_path)


@slow
@pytest.mark.parametrize(
    "variant",
    [
        {"head_dim": 12, "num_key_value_heads": 1, "rms_norm_eps": 0.01, "dtype": "float16", "shard_size": "20KB"},
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 50.0, "factor": 4.0}, "num_key_value_heads": 4},
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 50.0, **LLAMA3}, "head_dim": 16},
    ],
    ids=["sharded", "linear", "llama3"],
)
def test_the_options_of_a_config_are_honoured(variant, tmp_path):
    folder = save_random_llama(tmp_path, **variant)
    expected = torch_logits(in_torch(folder, dtype="float32"), IDS)
    np.testing.assert_allclose(loaded(folder)[0].predict(IDS), expected, atol=1e-4)


@slow
def test_the_padding_token_gets_pytorchs_gradient(tmp_path):
    folder = save_random_llama(tmp_path, pad_token_id=int(IDS[0, 3]))
    torch_loss(model := in_torch(folder), IDS).backward()
    ours = nnx.jit(nnx.grad(finetune.loss_fn))(loaded(folder)[0].model, IDS)["embed_tokens"]["embedding"][...]
    np.testing.assert_allclose(ours, model.model.embed_tokens.weight.grad, atol=1e-5)
    assert not ours[IDS[0, 3]].any()


def test_old_and_new_spellings_of_the_rotary_options_agree():
    for old, new in [
        ({"rope_scaling": None}, {"rope_type": "default"}),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, {"rope_type": "linear", "factor": 2}),
        ({"rope_scaling": {"rope_type": "llama3", **LLAMA3}}, {"rope_type": "llama3", **LLAMA3}),
    ]:
        config = parse_config(OPTIONS | old | {"rope_theta": 500})
        assert config == parse_config(OPTIONS | {"rope_parameters": new | {"rope_theta": 500}})
        assert config != parse_config(OPTIONS | old)


@pytest.mark.promotes
def test_rotary_angles_survive_16_bit_compute():
    def turn(model, positions):
        return rotate(model["x"] * np.ones((1, 3, 1, 4), np.float32), positions, (1.0, 0.37))

    trainer = ipujax.Trainer({"x": np.float32([1, 1, 0, 0])}, precision=ipujax.Precision(compute="bfloat16"))
    positions = np.int32([[256, 257, 4001]])
    angles = positions[0, :, None] * [1.0, 0.37]
    np.testing.assert_allclose(
        trainer.predict(positions, turn)[0, :, 0], np.hstack([np.cos(angles), np.sin(angles)]), atol=1e-3
    )


def test_the_layers_are_stacked_and_annotated():
    model = nnx.eval_shape(lambda: Llama(parse_config(OPTIONS), 2, rngs=nnx.Rngs(0)))
    specs, mlp = nnx.get_partition_spec(nnx.state(model))["blocks"]["mlp"], model.blocks.mlp
    assert (mlp.up_proj.kernel.shape, mlp.up_proj.lora.lora_a.shape) == ((4, 32, 48), (4, 32, 2))
    assert specs["up_proj"]["kernel"].get_value() == jax.P(None, None, "model")
    assert specs["down_proj"]["kernel"].get_value() == jax.P(None, "model", None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, 'GPT2LMHeadModel .model_type "gpt2". is not'),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"model_type": "mistral"}, "architecture mistral"),
        ({"hidden_act": "gelu"}, 'hidden_act "gelu", which is not supported. Use a model with hidden_act "silu"'),
        ({"attention_dropout": 0.1}, "attention_dropout 0.1"),
        ({"sliding_window": 16}, "without sliding_window"),
        ({"quantization_config": {"bits": 4}}, "without quantization_config"),
        ({"rope_scaling": {"type": "yarn", "factor": 2}}, 'rope_scaling of type "yarn"'),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor 0.5"),
        ({"rope_parameters": {"rope_type": "linear"}}, "no factor. It must be a positive number"),
        ({"hidden_size": None}, "no hidden_size"),
        ({"num_hidden_layers": "4"}, "must be a positive whole number"),
        ({"num_key_value_heads": 3}, "a divisor of num_attention_heads"),
        ({"head_dim": 7}, "an even head_dim"),
        ({"mlp_bias": "no"}, "true or false"),
        ({"pad_token_id": 48}, "below vocab_size"),
    ],
)
def test_an_unsupported_config_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        parse_config(OPTIONS | change)


def test_the_ids_that_end_a_text():
    assert [parse_end_ids({"eos_token_id": given}) for given in (None, 0, [2, 5])] == [[], [0], [2, 5]]
    with pytest.raises(ValueError, match="eos_token_id"):
        parse_end_ids({"eos_token_id": "</s>"})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 5}, r"model\.layers\.4\..* is missing"),
        ({"num_hidden_layers": 3}, r"no place for model\.layers\.3"),
        ({"intermediate_size": 40}, r"has the shape \[32, 48\], not \[32, 40\]"),
        ({"tie_word_embeddings": True}, "Set tie_word_embeddings to false"),
    ],
)
def test_weights_that_do_not_fit_the_config(change, message, plain_folder):
    with pytest.raises(ValueError, match=message):
        PretrainedWeights(plain_folder, parse_config(OPTIONS | change))


def test_weights_that_cannot_be_read(plain_folder):
    file, config = plain_folder / "model.safetensors", parse_config(OPTIONS)
    save_file(load_file(file) | {"lm_head.weight": np.zeros((48, 32), np.int8)}, file)
    with pytest.raises(ValueError, match=r"lm_head\.weight as I8"):
        PretrainedWeights(plain_folder, config)
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(ValueError, match="missing or damaged"):
        PretrainedWeights(plain_folder, config)
    file.rename(plain_folder / "pytorch_model.bin")
    with pytest.raises(ValueError, match=r"has no model\.safetensors"):
        PretrainedWeights(plain_folder, config)
    (plain_folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "model-1.safetensors"}}')
    with pytest.raises(ValueError, match=r"model-1\.safetensors is missing"):
        PretrainedWeights(plain_folder, config)


def test_an_export_replaces_only_an_earlier_export(plain_folder, tmp_path, monkeypatch):
    trainer, out = loaded(plain_folder)[0], tmp_path / "out"
    out.mkdir()
    (out / "notes.txt").write_text("mine")
    with monkeypatch.context() as patch:
        patch.setattr(_llama_export, "SHARD_BYTES", 50_000)
        _llama_export.write_model(trainer, plain_folder, out)
    _llama_export.write_model(trainer, plain_folder, out)
    names = {"notes.txt", "config.json", "model.safetensors", "tokenizer_config.json", "ipujax-export.json"}
    assert {file.name for file in out.iterdir()} == names
    assert len({file.stat().st_mode for file in out.iterdir()}) == 1
    np.testing.assert_equal(load_file(out / "model.safetensors"), load_file(plain_folder / "model.safetensors"))

    edit_json(out / "config.json", note="mine")
    with pytest.raises(ValueError, match=r"would replace .*config\.json"):
        _llama_export.write_model(trainer, plain_folder, out)
    assert {file.name for file in out.iterdir()} == names
    assert read_json(out / "config.json")["note"] == "mine"
