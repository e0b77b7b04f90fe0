"""Fine-tuning a Llama, held to `transformers` in PyTorch. The quick tests need none of Hugging Face's clients."""

import json
import shutil
import sys
from itertools import islice

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file
from zoo import STOCK_COMPILER, run_python

import ipujax
from experiments import _llama_export, finetune
from experiments._hugging_face import fetch, read_json, read_tokenizer
from experiments._llama import Llama, rotate
from experiments._llama_config import parse_config, parse_end_ids
from experiments._llama_weights import PretrainedWeights, merged_tensors

slow = pytest.mark.slow

WORDS = ["?", "<s>", "</s>", *(f"w{number}" for number in range(45))]
SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}
OPTIONS = {"model_type": "llama", **SIZES}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 48}
IDS = np.random.default_rng(0).integers(len(WORDS), size=(2, 24), dtype=np.int32)
LENGTH, BATCH, HELD_OUT, RATE = 12, 8, 10, 3e-3


def save_random_llama(folder, dtype="float32", shard_size="1GB", **options):
    import tokenizers
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | options))
    for weight in model.parameters():  # as made, biases are zero, norms are one, and attention is nearly even
        weight.data += 0.15 * torch.randn_like(weight)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def in_torch(folder, **options):
    import transformers

    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values())
    return model


def torch_logits(model, ids):
    import torch

    return model(torch.tensor(ids).long()).logits.detach().numpy()


def torch_loss(model, rows):
    import torch

    return model(ids := torch.tensor(rows).long(), labels=ids).loss


def torch_continuation(model, prompt, count):
    import torch

    return model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)[0, len(prompt) :].tolist()


def loaded(folder):
    config = parse_config(read_json(folder / "config.json"))
    trainer = ipujax.Trainer(nnx.eval_shape(lambda: Llama(config, rngs=nnx.Rngs(0))))
    trainer.load(PretrainedWeights(folder, config))
    return trainer, config


def edit_json(path, **changes):
    path.write_text(json.dumps(read_json(path) | changes))


def main(*arguments):
    return finetune.main(finetune.parser.parse_args(map(str, arguments)))


@pytest.fixture(scope="module")
def untied(tmp_path_factory):
    return save_random_llama(tmp_path_factory.mktemp("untied"), attention_bias=True, mlp_bias=True)


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    """Like the default model, it is in bfloat16 and pads with the token that ends a text."""
    return save_random_llama(tmp_path_factory.mktemp("tied"), "bfloat16", tie_word_embeddings=True, pad_token_id=2)


@pytest.fixture(scope="module")
def lines():
    random = np.random.default_rng(0)
    return [list(range(start, start + random.integers(2, 9))) for start in random.integers(3, 40, size=120)]


@pytest.fixture
def options(tmp_path, lines):
    (tmp_path / "text").write_text("\n\n".join(" ".join(WORDS[each] for each in line) for line in lines))
    return ["--data", tmp_path / "text", "--seq-len", LENGTH, "--held-out-rows", HELD_OUT, "--learning-rate", RATE]


@pytest.fixture
def trainers(monkeypatch):
    """Those that the experiment makes."""
    made, make = [], finetune.make_trainer
    monkeypatch.setattr(finetune, "make_trainer", lambda *arguments: made.append(make(*arguments)) or made[-1])
    return made


@pytest.fixture
def plain_folder(tmp_path):
    """A model's folder with no tokenizer, made without `transformers`."""
    (folder := tmp_path / "model").mkdir()
    config = parse_config(OPTIONS)
    shapes = nnx.to_flat_state(nnx.state(nnx.eval_shape(lambda: Llama(config, rngs=nnx.Rngs(0)))))
    random = np.random.default_rng(0)
    save_file({"/".join(path): random.random(each.shape, np.float32) for path, each in shapes}, tmp_path / "stacked")
    save_file(dict(merged_tensors(tmp_path / "stacked", config)), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(OPTIONS))
    return folder


@slow
@pytest.mark.parametrize(
    ("base", "layout", "stages"),
    [("tied", ["--split", 4], 4), ("untied", ["--split", 2, "--stage-mesh", "model=2"], 2)],
    ids=["four stages", "two stages of two shards"],
)
def test_training_agrees_with_transformers(base, layout, stages, request, options, lines, trainers, tmp_path):
    import torch

    folder, out = request.getfixturevalue(base), tmp_path / "out"
    results = main("--model", folder, *options, *layout, "--updates", 5, "--out", out, "--prompt", "w3 w4 w5")
    assert trainers[0].layout.split == stages

    ids = [each for line in lines for each in (1, *line, 2)]
    rows = np.array([ids[start : start + LENGTH + 1] for start in range(0, len(ids) - LENGTH, LENGTH)])
    model, losses = in_torch(folder, dtype=torch.float32), []
    assert results["perplexity_before"] == pytest.approx(torch_loss(model, rows[-HELD_OUT:]).exp().item(), rel=1e-4)
    optimizer = torch.optim.Adam(model.parameters(), RATE)
    for batch in islice(ipujax.data.Batches(rows[:-HELD_OUT], BATCH, shuffle=True, repeat=True), 5):
        optimizer.zero_grad()
        (loss := torch_loss(model, batch)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    assert results["losses"] == pytest.approx(losses, abs=1e-4)
    assert results["perplexity"] == pytest.approx(torch_loss(model, rows[-HELD_OUT:]).exp().item(), rel=1e-4)
    assert results["perplexity"] < 0.9 * results["perplexity_before"]

    exported = in_torch(out)
    np.testing.assert_allclose(torch_logits(exported, IDS), trainers[0].predict(IDS), atol=1e-4)
    assert results["continuation_ids"] == torch_continuation(exported, [1, 6, 7, 8], finetune.NEW_TOKENS)
    assert results["continuation"].split() == [WORDS[each] for each in results["continuation_ids"]]


@slow
def test_lora_is_merged_into_the_export(tied, options, trainers, tmp_path, monkeypatch):
    import torch
    import transformers

    monkeypatch.setattr(_llama_export, "SHARD_BYTES", 50_000)
    results = main("--model", tied, *options, "--lora", 2, "--split", 2, "--updates", 5, "--out", tmp_path / "out")
    assert results["perplexity"] < results["perplexity_before"]
    assert len(list((tmp_path / "out").glob("model-*.safetensors"))) > 1
    base, exported = in_torch(tied, dtype=torch.float32), in_torch(tmp_path / "out")
    np.testing.assert_allclose(torch_logits(exported, IDS), trainers[0].predict(IDS), atol=1e-4)
    for name, weight in exported.state_dict().items():
        change = (weight - base.state_dict()[name]).numpy()
        assert np.linalg.matrix_rank(change, tol=1e-5) == 2 if "_proj" in name else not change.any()
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("w3 w44").input_ids == [1, 6, 47]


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


@slow
def test_a_continuation_compiles_twice_and_stops_at_an_end(untied, monkeypatch):
    trainer, config = loaded(untied)
    trainer, prompt = trainer.with_layout(ipujax.Layout(split=3)), IDS[0, 15:20]
    (model := in_torch(untied)).generation_config.eos_token_id = None
    expected = torch_continuation(model, prompt.tolist(), 20)
    assert len(set(expected)) > 5
    calls, extend = [], Llama.extend
    monkeypatch.setattr(Llama, "extend", lambda self, ids, *rest: calls.append(ids.shape) or extend(self, ids, *rest))
    assert finetune.continue_greedily(trainer, config, prompt, 20, []) == expected
    assert calls == [(1, 5), (1, 1)]
    end = expected[6]
    assert finetune.continue_greedily(trainer, config, prompt, 20, [end]) == expected[: expected.index(end) + 1]


@slow
@pytest.mark.parametrize("method", [[], ["--lora", 2]], ids=["full", "lora"])
def test_a_resumed_run_equals_an_uninterrupted_one(method, tied, options, tmp_path):
    common = ["--model", tied, *options, *method, "--split", 2, "--seed", 3]
    whole = main(*common, "--updates", 5, "--out", tmp_path / "whole")
    resuming = [*common, "--out", tmp_path / "run", "--checkpoint-dir", tmp_path / "run/checkpoints"]
    first, second = main(*resuming, "--updates", 2), main(*resuming, "--updates", 5)
    assert first["losses"] + second["losses"] == whole["losses"]
    assert (second["perplexity_before"], second["perplexity"]) == (whole["perplexity_before"], whole["perplexity"])
    assert (tmp_path / "run/model.safetensors").read_bytes() == (tmp_path / "whole/model.safetensors").read_bytes()


@slow
def test_a_run_does_not_resume_with_other_inputs(tied, options, tmp_path):
    common = [*options, "--checkpoint-dir", tmp_path / "run"]
    main("--model", tied, *common, "--updates", 1, "--out", tmp_path / "other")
    with pytest.raises(ValueError, match="holds a run with another --model"):
        main("--model", tmp_path / "other", *common, "--updates", 2)
    (tmp_path / "text").write_text((tmp_path / "text").read_text().replace("w7", "w8"))
    with pytest.raises(ValueError, match="holds a run with another --data"):
        main("--model", tied, *common, "--updates", 2)


@slow
def test_the_common_options(tied, options, capsys):
    common = ["--model", tied, *options, "--seed", 1, "--micro-batches", 2]
    alone = main(*common, "--updates", 3)
    spread = main(*common, "--updates", 3, "--device-mapping", "1,0", "--replicas", 2, "--recompute")
    assert spread["losses"] == pytest.approx(alone["losses"], abs=1e-4)
    narrow = main(*common, "--updates", 3, "--compute", "bfloat16")
    assert narrow["losses"] == pytest.approx(alone["losses"], rel=0.02)
    assert narrow["losses"] != alone["losses"]
    assert len(main(*common, "--split", 2, "--profile")["stage_seconds"]) == 2


@slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--seq-len", 65], "more than the model's 64 positions"),
        (["--held-out-rows", 500], "Give more text, or lower --seq-len or --held-out-rows"),
        (["--prompt", "w1 " * 60, "--new-tokens", 4], "61 tokens, and 4 more would pass the model's 64 positions"),
        (["--new-tokens", 4], "no effect without --prompt"),
        (["--plan", "--prompt", "w1"], "--prompt has no effect with --plan"),
    ],
)
def test_options_that_cannot_be_met(arguments, message, tied, options):
    with pytest.raises(ValueError, match=message):
        main("--model", tied, *options, *arguments)


@slow
def test_a_tokenizer_is_checked_and_neither_cuts_nor_pads(tied, options, tmp_path):
    folder = shutil.copytree(tied, tmp_path / "model")
    tokenizer = read_tokenizer(folder)
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=9)
    tokenizer.add_tokens(["novel"])
    tokenizer.save(str(folder / "tokenizer.json"))
    assert read_tokenizer(folder).encode("w0 w1 w2").ids == [1, 3, 4, 5]
    with pytest.raises(ValueError, match="gives the id 48, but the model's vocab_size is 48"):
        main("--model", folder, *options, "--prompt", "novel")
    (folder / "tokenizer.json").write_text("{}")
    with pytest.raises(ValueError, match="is no tokenizer"):
        read_tokenizer(folder)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(ValueError, match=r"has no tokenizer\.json"):
        read_tokenizer(folder)


@slow
def test_a_tokenizer_downloaded_by_name(tmp_path):
    import transformers

    name, prompt = "distilbert/distilgpt2", "The capital of France is"
    reference = transformers.AutoTokenizer.from_pretrained(name)
    folder = save_random_llama(tmp_path / "model", vocab_size=len(reference))
    shutil.copy(fetch(name, ("tokenizer.json",)) / "tokenizer.json", folder)
    (tmp_path / "text").write_text("\n".join(f"Film number {n} was long, but the acting was good." for n in range(30)))
    arguments = ["--data", tmp_path / "text", "--split", 2, "--updates", 2, "--seq-len", 16, "--rows", 1]
    results = main("--model", folder, *arguments, "--out", tmp_path / "out", "--prompt", prompt, "--new-tokens", 6)
    assert results["continuation_ids"] == torch_continuation(in_torch(tmp_path / "out"), reference(prompt).input_ids, 6)


@slow
def test_the_real_model(tmp_path):
    import transformers

    (tmp_path / "text").write_text("\n".join(f"Film number {n} was long, but the acting was good." for n in range(30)))
    prompt = "The capital of France is"
    arguments = ["--data", "text", "--split", 4, "--updates", 2, "--seq-len", 16, "--rows", 1, "--out", "out"]
    arguments += ["--prompt", prompt, "--new-tokens", 6, "--json", "out.json"]
    run_python("-m", "experiments.finetune", *arguments, cwd=tmp_path, env=STOCK_COMPILER)
    results = read_json(tmp_path / "out.json")
    assert results["perplexity"] < results["perplexity_before"]
    assert "Paris" in results["continuation"]
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(prompt).input_ids
    assert results["continuation_ids"] == torch_continuation(in_torch(tmp_path / "out"), ids, 6)
    shutil.rmtree(tmp_path / "out")  # pytest would keep its half a gigabyte


@slow
def test_a_plan_needs_only_the_config(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(OPTIONS))
    assert main("--model", tmp_path, "--split", "blocks/1", "--plan")["peak_bytes"] > 0
    assert "Memory on each device" in capsys.readouterr().out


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


def test_each_token_is_a_target_once_and_the_last_rows_are_held_out():
    rows, held_out = finetune.cut_into_rows(np.arange(11), 3, None)
    assert (rows.tolist(), held_out.tolist()) == ([[0, 1, 2, 3], [3, 4, 5, 6]], [[6, 7, 8, 9]])
    with pytest.raises(ValueError, match=r"has 6 tokens.* need 7"):
        finetune.cut_into_rows(np.arange(6), 3, None)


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


def test_out_is_checked_before_anything_is_read(plain_folder, tmp_path):
    for out, message in [
        (plain_folder, "is the folder of --model"),
        (shutil.copytree(plain_folder, tmp_path / "copy"), "which this program did not write"),
        (plain_folder / "config.json/out", "is a file"),
    ]:
        with pytest.raises(ValueError, match=message):
            main("--model", plain_folder, "--out", out)


def test_a_model_that_is_not_there(tmp_path):
    with pytest.raises(ValueError, match="is no folder"):
        main("--model", tmp_path / "nowhere")
    with pytest.raises(ValueError, match=r"has no config\.json"):
        main("--model", tmp_path)
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(ValueError, match="not valid JSON"):
        main("--model", tmp_path)


@slow
def test_a_failed_download_is_one_line():
    offline = {"HF_HUB_OFFLINE": "1"}
    error = run_python("-m", "experiments.finetune", "--model", "nobody/nothing", status=1, env=offline)
    assert "nobody/nothing is no folder, and could not be downloaded" in error
    assert "Traceback" not in error


def test_a_missing_client_names_the_extra(plain_folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(ValueError, match=r"needs the huggingface_hub package.*\[finetune\]"):
        fetch(finetune.MODEL)
    with pytest.raises(ValueError, match=r"needs the tokenizers package.*\[finetune\]"):
        main("--model", plain_folder)
