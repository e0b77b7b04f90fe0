"""The fine-tuning program, held to `transformers` in PyTorch. The quick tests need none of Hugging Face's clients."""

import json
import shutil
import sys
from itertools import islice

import numpy as np
import pytest
from llamas import (
    IDS,
    OPTIONS,
    WORDS,
    in_torch,
    loaded,
    save_plain_llama,
    save_random_llama,
    torch_continuation,
    torch_logits,
    torch_loss,
)
from zoo import STOCK_COMPILER, run_python

import ipujax
from experiments import _llama_export, finetune
from experiments._hugging_face import fetch, read_json, read_tokenizer
from experiments._llama import Llama

slow = pytest.mark.slow

LENGTH, BATCH, HELD_OUT, RATE = 12, 8, 10, 3e-3
PROMPT = "The capital of France is"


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
def english_options(tmp_path):
    """For a real tokenizer."""
    (tmp_path / "text").write_text("\n".join(f"Film number {n} was long, but the acting was good." for n in range(30)))
    training = ["--data", tmp_path / "text", "--updates", 2, "--seq-len", 16, "--rows", 1]
    return [*training, "--out", tmp_path / "out", "--prompt", PROMPT, "--new-tokens", 6]


@pytest.fixture
def trainers(monkeypatch):
    """Those that the experiment makes."""
    made, make = [], finetune.make_trainer
    monkeypatch.setattr(finetune, "make_trainer", lambda *arguments: made.append(make(*arguments)) or made[-1])
    return made


@pytest.fixture
def plain_folder(tmp_path):
    return save_plain_llama(tmp_path)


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
def test_a_tokenizer_downloaded_by_name(english_options, tmp_path):
    import transformers

    name = "distilbert/distilgpt2"
    reference = transformers.AutoTokenizer.from_pretrained(name)
    folder = save_random_llama(tmp_path / "model", vocab_size=len(reference))
    shutil.copy(fetch(name, ("tokenizer.json",)) / "tokenizer.json", folder)
    results = main("--model", folder, *english_options, "--split", 2)
    assert results["continuation_ids"] == torch_continuation(in_torch(tmp_path / "out"), reference(PROMPT).input_ids, 6)


@slow
def test_the_real_model(english_options, tmp_path):
    import transformers

    arguments = [*english_options, "--split", 4, "--json", "out.json"]
    run_python("-m", "experiments.finetune", *arguments, cwd=tmp_path, env=STOCK_COMPILER)
    results = read_json(tmp_path / "out.json")
    assert results["perplexity"] < results["perplexity_before"]
    assert "Paris" in results["continuation"]
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(PROMPT).input_ids
    assert results["continuation_ids"] == torch_continuation(in_torch(tmp_path / "out"), ids, 6)
    shutil.rmtree(tmp_path / "out")  # pytest would keep its half a gigabyte


@slow
def test_a_plan_needs_only_the_config(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(OPTIONS))
    assert main("--model", tmp_path, "--split", "blocks/1", "--plan")["peak_bytes"] > 0
    assert "Memory on each device" in capsys.readouterr().out


def test_each_token_is_a_target_once_and_the_last_rows_are_held_out():
    rows, held_out = finetune.cut_into_rows(np.arange(11), 3, None)
    assert (rows.tolist(), held_out.tolist()) == ([[0, 1, 2, 3], [3, 4, 5, 6]], [[6, 7, 8, 9]])
    with pytest.raises(ValueError, match=r"has 6 tokens.* need 7"):
        finetune.cut_into_rows(np.arange(6), 3, None)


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
