"""The Llama model, its config and its files, held to `transformers` in PyTorch."""

import jax
import numpy as np
import pytest
from flax import nnx
from language_models import (
    IDS,
    in_torch,
    save_config,
    save_plain_llama,
    save_random,
    torch_continuation,
    torch_logits,
    torch_loss,
)
from safetensors.numpy import load_file, save_file

import ipujax
from benchmarks.large_plan import loss_fn
from experiments._finetune.hub import read_config
from experiments._finetune.llama import Attention, Build, Llama, Places, rotate
from experiments._finetune.llama_config import as_own_llama
from experiments._finetune.llama_weights import PretrainedWeights
from experiments._finetune.model import Lora, Tuning
from experiments._finetune.own_model import OwnModel

slow, pytestmark = pytest.mark.slow, pytest.mark.thorough

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 48}


def own_config(folder, **options):
    return as_own_llama(read_config(save_config(folder, **options)))


def loaded(folder):
    config = read_config(folder)
    model = OwnModel(folder, config, as_own_llama(config), Tuning(None, False, False, True, 0))
    model.load(trainer := ipujax.Trainer(model.hand_over()))
    return trainer, model


@pytest.fixture
def plain_folder(tmp_path):
    return save_plain_llama(tmp_path / "model")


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
    folder = save_random(tmp_path, **variant)
    expected = torch_logits(in_torch(folder, dtype="float32"), IDS)
    np.testing.assert_allclose(loaded(folder)[0].predict(IDS), expected, atol=1e-4)


@slow
def test_the_padding_token_gets_pytorchs_gradient(tmp_path):
    folder = save_random(tmp_path, pad_token_id=int(IDS[0, 3]))
    torch_loss(model := in_torch(folder), IDS).backward()
    ours = nnx.jit(nnx.grad(loss_fn))(loaded(folder)[0].model, IDS)["embed_tokens"]["embedding"][...]
    np.testing.assert_allclose(ours, model.model.embed_tokens.weight.grad, atol=1e-5)
    assert not ours[IDS[0, 3]].any()


def test_old_and_new_spellings_of_the_rotary_options_agree(tmp_path):
    for old, new in [
        ({"rope_scaling": None}, {"rope_type": "default"}),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, {"rope_type": "linear", "factor": 2}),
        ({"rope_scaling": {"rope_type": "llama3", **LLAMA3}}, {"rope_type": "llama3", **LLAMA3}),
    ]:
        config = own_config(tmp_path, **old, rope_theta=500)
        assert config == own_config(tmp_path, rope_parameters=new | {"rope_theta": 500})
        assert config != own_config(tmp_path, **old)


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


def test_the_layers_are_stacked_and_annotated(tmp_path):
    model = nnx.eval_shape(lambda: Llama(own_config(tmp_path), Lora(2, 2), rngs=nnx.Rngs(0)))
    specs, mlp = nnx.get_partition_spec(nnx.state(model))["blocks"]["mlp"], model.blocks.mlp
    assert (mlp.up_proj.kernel.shape, mlp.up_proj.lora.lora_a.shape) == ((4, 32, 48), (4, 32, 2))
    assert specs["up_proj"]["kernel"].get_value() == jax.P(None, None, "model")
    assert specs["down_proj"]["kernel"].get_value() == jax.P(None, "model", None)


@slow
def test_a_continuation_compiles_twice(tmp_path, monkeypatch):
    trainer, own = loaded(folder := save_random(tmp_path, attention_bias=True, mlp_bias=True))
    trainer, prompt = trainer.with_layout(ipujax.Layout(split=3)), IDS[0, 15:20]
    (model := in_torch(folder)).generation_config.eos_token_id = None
    expected = torch_continuation(model, prompt.tolist(), 20)
    assert len(set(expected)) > 5
    calls, extend = [], Llama.extend
    monkeypatch.setattr(Llama, "extend", lambda self, ids, *rest: calls.append(ids.shape) or extend(self, ids, *rest))
    assert list(own.continuation(trainer, prompt, 20)) == expected
    assert calls == [(1, 5), (1, 1)]


def test_dropout_keeps_the_mean_of_attention_and_the_records_apart(tmp_path):
    layer = Attention(Build(own_config(tmp_path, attention_dropout=0.2), None, np.float32), nnx.Rngs(0))
    positions, keys = np.tile(np.arange(12, dtype=np.int32), (2, 2)), jax.random.split(jax.random.key(0), 400)
    x, places = jax.random.normal(keys[0], (2, 24, 32)), Places(positions, np.cumsum(positions == 0, axis=1))
    with_dropout = jax.jit(jax.vmap(lambda x, key: layer(x, places, None, key)[0], (None, 0)))
    dropped, plain = with_dropout(x, keys), layer(x, places, None, None)[0]
    assert np.abs(dropped.mean(0) - plain).mean() < 0.1 * np.abs(dropped[0] - plain).mean()  # 400 draws give 0.05
    np.testing.assert_array_equal(with_dropout(x.at[:, :12].add(1), keys)[:, :, 12:], dropped[:, :, 12:])


@pytest.mark.parametrize(
    "change",
    [
        {"model_type": "mistral"},
        {"hidden_act": "gelu"},
        {"sliding_window": 16},
        {"rope_scaling": {"type": "yarn", "factor": 2.0}},
        {"rope_parameters": {"partial_rotary_factor": 0.5}},
    ],
)
def test_what_ours_lacks_is_left_to_pytorch(change, tmp_path):
    assert own_config(tmp_path, **change) is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification .* no causal"),
        ({"model_type": "t5"}, 'model_type "t5". is no causal language model'),
        ({"model_type": "novel", "auto_map": {"AutoConfig": "novel.Config"}}, "its own repository, which is never run"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_parameters": {"rope_type": "linear"}}, r"config\.json.*factor"),
        ({"hidden_size": None}, r"config\.json.*hidden_size"),
        ({"num_hidden_layers": "4"}, r"config\.json.*num_hidden_layers"),
        ({"num_key_value_heads": 3}, "divides num_attention_heads"),
        ({"head_dim": 7}, "even"),
        ({"mlp_bias": "no"}, r"config\.json.*mlp_bias"),
        ({"eos_token_id": "</s>"}, r"config\.json.*eos_token_id"),
    ],
)
def test_a_config_that_cannot_be_used_is_named(change, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        own_config(tmp_path, **change)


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
        PretrainedWeights(plain_folder, own_config(plain_folder, **change))


def test_weights_that_cannot_be_read(plain_folder):
    file, config = plain_folder / "model.safetensors", own_config(plain_folder)
    save_file(load_file(file) | {"lm_head.weight": np.zeros((48, 32), np.int8)}, file)
    with pytest.raises(ValueError, match=r"lm_head\.weight as I8"):
        PretrainedWeights(plain_folder, config)
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(ValueError, match="missing or damaged"):
        PretrainedWeights(plain_folder, config)
    file.unlink()
    (plain_folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "model-1.safetensors"}}')
    with pytest.raises(ValueError, match=r"model-1\.safetensors is missing"):
        PretrainedWeights(plain_folder, config)
