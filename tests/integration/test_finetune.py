"""The fine-tuning program, held to `transformers` and peft in PyTorch. Tests that are not slow need no PyTorch."""

import json
import shutil
import sys
from itertools import islice

import jax.numpy as jnp
import numpy as np
import pytest
from language_models import (
    CHARACTERS,
    IDS,
    SIZES,
    WORDS,
    chat,
    edit_json,
    in_torch,
    main,
    save_characters,
    save_chat_model,
    save_config,
    save_plain_llama,
    save_random,
    save_words,
    template,
    torch_continuation,
    torch_logits,
    torch_loss,
    unpacked_loss,
    write_records,
)
from safetensors.numpy import load_file
from zoo import STOCK_COMPILER, run_python

import ipujax
from experiments import finetune
from experiments._finetune import own_model
from experiments._finetune.hub import fetch

slow, pytestmark = pytest.mark.slow, pytest.mark.thorough

LENGTH, BATCH, HELD_OUT, RATE = 12, 8, 10, 3e-3
CHATS = [chat("a", "bcdefghijklmno"), chat("p", "q"), chat("r", "s", "t", "uv"), chat("wx", "y"), chat("z", "AB")]


@pytest.fixture(scope="module")
def untied(tmp_path_factory):
    return save_words(save_random(tmp_path_factory.mktemp("untied"), attention_bias=True, mlp_bias=True))


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    """Like the default model, it is in bfloat16 and pads with the token that ends a text."""
    folder = tmp_path_factory.mktemp("tied")
    return save_words(save_random(folder, dtype="bfloat16", tie_word_embeddings=True, pad_token_id=2))


@pytest.fixture
def plain(tmp_path):
    return save_words(save_plain_llama(tmp_path / "model", jnp.bfloat16, eos_token_id=2, dtype="bfloat16"))


@pytest.fixture(scope="module")
def lines():
    random = np.random.RandomState(0)
    return [list(range(start, start + random.randint(2, 9))) for start in random.randint(3, 40, size=120)]


@pytest.fixture
def options(tmp_path, lines):
    (tmp_path / "text").write_text("\n\n".join(" ".join(WORDS[each] for each in line) for line in lines))
    return ["--data", tmp_path / "text", "--seq-len", LENGTH, "--held-out-rows", HELD_OUT, "--learning-rate", RATE]


@pytest.fixture
def chats(tmp_path):
    """One update takes them all."""
    path = write_records(tmp_path / "chats.jsonl", [{"messages": messages} for messages in CHATS])
    return ["--data", path, "--held-out-rows", 0, "--learning-rate", RATE]


@pytest.fixture
def trainers(monkeypatch):
    """Those that the experiment makes."""
    made, make = [], finetune.make_trainer
    monkeypatch.setattr(finetune, "make_trainer", lambda *arguments: made.append(make(*arguments)) or made[-1])
    return made


def train_in_torch(model, optimizer, losses_of, scheduler=None):
    import torch

    losses = []
    for loss in losses_of:
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if scheduler is not None:
            scheduler.step()
        losses.append(loss.item())
    return losses


@slow
@pytest.mark.parametrize(
    ("base", "layout", "stages"),
    [("tied", ["--split", 4], 4), ("untied", ["--split", 2, "--stage-mesh", "model=2"], 2)],
    ids=["four stages", "two stages of two shards"],
)
def test_training_on_text_agrees_with_transformers(base, layout, stages, request, options, lines, trainers, tmp_path):
    import torch

    folder, out = request.getfixturevalue(base), tmp_path / "out"
    results = main("--model", folder, *options, *layout, "--updates", 5, "--out", out, "--prompt", "w3 w4 w5")
    assert trainers[0].layout.split == stages

    ids = [each for line in lines for each in (1, *line, 2)]
    rows = np.array([ids[start : start + LENGTH + 1] for start in range(0, len(ids) - LENGTH, LENGTH)])
    model = in_torch(folder, dtype=torch.float32)
    assert results["perplexity_before"] == pytest.approx(torch_loss(model, rows[-HELD_OUT:]).exp().item(), rel=1e-4)
    batches = islice(ipujax.data.Batches(rows[:-HELD_OUT], BATCH, shuffle=True, repeat=True), 5)
    losses = train_in_torch(model, torch.optim.Adam(model.parameters(), RATE), (torch_loss(model, b) for b in batches))
    assert results["losses"] == pytest.approx(losses, abs=1e-4)
    assert results["perplexity"] == pytest.approx(torch_loss(model, rows[-HELD_OUT:]).exp().item(), rel=1e-4)
    assert results["perplexity"] < 0.9 * results["perplexity_before"]

    exported = in_torch(out)
    np.testing.assert_allclose(torch_logits(exported, IDS), trainers[0].predict(IDS), atol=1e-4)
    assert results["continuation_ids"] == torch_continuation(exported, [1, 6, 7, 8], 32)
    assert results["continuation"].split() == [WORDS[each] for each in results["continuation_ids"]]


@slow
@pytest.mark.promotes
@pytest.mark.parametrize("kind", ["llama", "qwen3"])
def test_lora_on_packed_chats_agrees_with_peft_on_each_alone(kind, chats, trainers, tmp_path, monkeypatch, capsys):
    import peft
    import torch
    import transformers

    monkeypatch.setattr(own_model, "SHARD_BYTES", 50_000)
    folder = save_chat_model(tmp_path / "model", kind, head_dim=8, num_hidden_layers=2)
    common = ["--model", folder, *chats, "--lora", 2, "--lora-alpha", 6, "--split", 2, "--rows", 1, "--warmup", 2]
    main(*common, "--epochs", 1, "--adapter-out", tmp_path / "first")  # at a rate of 0, so as they begin
    ends = ["--adapter-out", tmp_path / "adapter", "--out", tmp_path / "out", "--prompt", "p", "--new-tokens", 5]
    results = main(*common, "--epochs", 5, *ends)
    assert "5 records packed into 3 rows. 0 cut short" in capsys.readouterr().out

    model = peft.PeftModel.from_pretrained(in_torch(folder), tmp_path / "first", is_trainable=True)
    assert (model.peft_config["default"].lora_alpha, len(model.base_model.targeted_module_names)) == (6, 14)
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], RATE)
    scheduler = transformers.get_constant_schedule_with_warmup(optimizer, 2)
    losses = train_in_torch(model, optimizer, (unpacked_loss(model, folder, CHATS) for _ in range(5)), scheduler)
    assert results["losses"] == pytest.approx(losses, abs=1e-4)
    assert losses[-1] < losses[0] - 0.1

    ours = trainers[1].predict(IDS, lambda model, ids: model(ids) if kind == "llama" else model(ids).logits)
    adapted, merged = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"), in_torch(tmp_path / "out")
    for each in (model, adapted, merged):
        np.testing.assert_allclose(torch_logits(each, IDS), ours, atol=1e-3 if each is model else 1e-4)
    question = transformers.AutoTokenizer.from_pretrained(tmp_path / "out").apply_chat_template(
        chat("p"), add_generation_prompt=True
    )
    assert results["continuation_ids"] == torch_continuation(merged, question["input_ids"], 5)
    assert merged.generation_config.eos_token_id == [2, CHARACTERS.index("<|end|>")]
    assert kind != "llama" or len(list((tmp_path / "out").glob("model-*.safetensors"))) > 1


LONG = {"max_position_embeddings": 300, "num_hidden_layers": 2, "head_dim": 8}


@slow
@pytest.mark.promotes
@pytest.mark.parametrize(
    ("kind", "sizes", "decay", "said"),
    [
        ("llama", SIZES | LONG, "cosine", "packed into 1 rows"),
        ("qwen2", SIZES | LONG | {"tie_word_embeddings": True}, "linear", "packed into 1 rows"),
        ("gemma2", SIZES | LONG | {"final_logit_softcapping": 2.0, "sliding_window": 9}, "linear", "packed into 1"),
        ("bloom", {"hidden_size": 32, "n_layer": 2, "n_head": 4}, "linear", "padded into 5 rows"),
    ],
    ids=["llama", "a plain head", "capped logits", "cannot pack"],
)
def test_long_rows_with_adamw_and_a_schedule(kind, sizes, decay, said, chats, tmp_path, capsys):
    import torch
    import transformers

    folder = save_chat_model(tmp_path / "model", kind, sizes=sizes)
    validation = write_records(tmp_path / "other.jsonl", [{"messages": messages} for messages in CHATS[1:3]])
    schedule = ["--epochs", 5, "--warmup", 0.2, "--decay", decay, "--weight-decay", 5, "--validation", validation]
    results = main("--model", folder, *chats, *schedule, "--seq-len", 300, "--split", 2, "--out", tmp_path / "out")
    assert said in (out := capsys.readouterr().out)
    assert all(figure in out for figure in ("val_loss", "learning_rate", "grad_norm", "tokens/s"))

    model = in_torch(folder)
    groups = [{"params": [w for w in model.parameters() if w.ndim == n], "weight_decay": 5 * (n - 1)} for n in (1, 2)]
    scheduler = transformers.get_scheduler(decay, optimizer := torch.optim.AdamW(groups, RATE), 1, 5)
    assert results["learning_rates"] == pytest.approx([RATE * scheduler.lr_lambdas[0](n) for n in range(5)])
    losses = train_in_torch(model, optimizer, (unpacked_loss(model, folder, CHATS) for _ in range(5)), scheduler)
    assert results["losses"] == pytest.approx(losses, abs=1e-3)
    for each in (model, in_torch(tmp_path / "out")):
        assert results["perplexity"] == pytest.approx(unpacked_loss(each, folder, CHATS[1:3]).exp().item(), rel=1e-3)


def test_long_rows_hold_neither_all_logits_nor_all_scores(tmp_path):
    folder = save_config(tmp_path, vocab_size=16_384, max_position_embeddings=4096, num_hidden_layers=2)
    plan = main("--model", folder, "--plan", "--seq-len", 4096, "--rows", 1, "--micro-batches", 1)
    assert plan["peak_bytes"] < 4 * 4096 * 16_384  # the logits alone, or one layer's scores for its four heads


@pytest.mark.parametrize("kind", ["llama", pytest.param("qwen2", marks=[slow, pytest.mark.promotes])])
def test_under_lora_the_base_stays_in_16_bits(kind, tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 4, "model_type": kind}
    common = ["--plan", "--lora", 1, "--compute", "bfloat16", "--seq-len", 4, "--rows", 1, "--micro-batches", 1]
    narrow, wide = (
        main("--model", save_config(tmp_path, **sizes, dtype=dtype), *common) for dtype in ("bfloat16", "float32")
    )
    resident = [plan["peak_bytes"] - plan["temporary_bytes"] for plan in (narrow, wide)]
    assert resident[0] < 0.52 * resident[1]
    assert narrow["temporary_bytes"] < 1.05 * wide["temporary_bytes"]  # no widened copy takes the saving


RELEASED_MARKS = [
    "0fbdf171167e22b8c45a280ae7974a7f32e52264ee897b812563f1d1ed8a01b9",
    "3331d189ff7ea72bcfa80d85878db475d4d574cf6739437f44a2c49197d1cf33",
]
RELEASED_LOSSES = [4.3777, 4.4293, 4.3529]


def test_a_released_command_has_the_same_losses_and_checkpoints(plain, options, trainers, tmp_path):
    """The figures are from commit 992ba94. Its checkpoints resume as long as the marks and the names stay."""
    run = ["--lora", 2, "--compute", "bfloat16", "--updates", 3, "--checkpoint-dir", tmp_path / "run"]
    assert main("--model", plain, *options, *run)["losses"] == pytest.approx(RELEASED_LOSSES, abs=2e-3)
    assert trainers[0].model.blocks.mlp.up_proj.kernel.dtype == jnp.bfloat16
    manifest = (tmp_path / "run/update-00000003/ipujax.json").read_text()
    assert all(mark in manifest for mark in RELEASED_MARKS)
    names = {entry[0] for entry in json.loads(manifest)["arrays"]}
    assert {"optimizer/1/0/count", "optimizer/1/0/mu/blocks/mlp/up_proj/lora/lora_a"} <= names
    assert len(names) == 14 * 3 + 4


def test_a_llama_needs_no_pytorch_and_another_model_names_the_extra(chats, tmp_path):
    script = (
        "import sys, runpy; sys.modules['torch'] = None; runpy.run_module('experiments.finetune', run_name='__main__')"
    )
    sizes = {"vocab_size": len(CHARACTERS), "architectures": ["LLaMAForCausalLM"], "attention_dropout": 0.1}
    folder = save_characters(save_plain_llama(tmp_path / "model", **sizes), chat_template=template())
    (folder / "own.py").write_text("raise SystemExit('ran')")
    edit_json(folder / "config.json", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    command = ["-c", script, "--model", folder, *chats, "--updates", 2, "--lora", 1, "--split", 2]
    run_python(*command, "--adapter-out", tmp_path / "adapter", "--json", tmp_path / "figures")
    results = json.loads((tmp_path / "figures").read_text())
    assert 1e-4 < abs(results["losses"][0] - np.log(results["perplexity_before"])) < 0.5  # dropout, in training alone
    assert len(load_file(tmp_path / "adapter/adapter_model.safetensors")) == 4 * 7 * 2
    save_config(folder, vocab_size=len(CHARACTERS), model_type="mistral")
    assert "needs the torch package. Install the finetune-torch extra" in run_python(*command, status=1)


@slow
@pytest.mark.promotes
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_run_on_chats_resumes_exactly(kind, chats, tmp_path):
    sizes = SIZES if kind == "llama" else {"n_embd": 32, "n_layer": 2, "n_head": 4}  # GPT-2 has dropout
    folder = save_chat_model(tmp_path / "model", kind, sizes=sizes)
    common = ["--model", folder, *chats, "--lora", 2, "--rows", 1, "--micro-batches", 2, "--seq-len", 64, "--seed", 3]
    whole = main(*common, "--epochs", 3)
    parts = [main(*common, "--epochs", epochs, "--checkpoint-dir", tmp_path / "run") for epochs in (2, 3)]
    assert parts[0]["losses"] + parts[1]["losses"] == whole["losses"]
    with pytest.raises(ValueError, match="holds a run with another --lora-alpha"):
        main(*common, "--epochs", 4, "--checkpoint-dir", tmp_path / "run", "--lora-alpha", 4)
    with pytest.raises(ValueError, match="holds a run with other options"):
        main(*common, "--epochs", 4, "--checkpoint-dir", tmp_path / "run", "--warmup", 2)


@slow
def test_a_run_on_text_resumes_exactly_but_not_with_other_inputs(tied, options, tmp_path):
    common = [*options, "--split", 2, "--seed", 3]
    whole = main("--model", tied, *common, "--updates", 5, "--out", tmp_path / "whole")
    resuming = [*common, "--out", tmp_path / "run", "--checkpoint-dir", tmp_path / "run/checkpoints"]
    first, second = (main("--model", tied, *resuming, "--updates", updates) for updates in (2, 5))
    assert first["losses"] + second["losses"] == whole["losses"]
    assert (second["perplexity_before"], second["perplexity"]) == (whole["perplexity_before"], whole["perplexity"])
    assert (tmp_path / "run/model.safetensors").read_bytes() == (tmp_path / "whole/model.safetensors").read_bytes()
    with pytest.raises(ValueError, match="holds a run with another --model"):
        main("--model", tmp_path / "whole", *resuming, "--updates", 6)
    (tmp_path / "text").write_text((tmp_path / "text").read_text().replace("w7", "w8"))
    with pytest.raises(ValueError, match="holds a run with another --data"):
        main("--model", tied, *resuming, "--updates", 6)


@slow
def test_the_common_options(tied, options):
    common = ["--model", tied, *options, "--seed", 1, "--micro-batches", 2]
    alone = main(*common, "--updates", 3)
    spread = main(*common, "--updates", 3, "--device-mapping", "1,0", "--replicas", 2, "--recompute")
    assert spread["losses"] == pytest.approx(alone["losses"], abs=1e-4)
    narrow = main(*common, "--updates", 3, "--compute", "bfloat16")
    assert narrow["losses"] == pytest.approx(alone["losses"], rel=0.02)
    assert narrow["losses"] != alone["losses"]
    assert len(main(*common, "--split", 2, "--profile")["stage_seconds"]) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--seq-len", 65], "more than the model's 64 positions"),
        (["--held-out-rows", 500], "Give more text, or lower --seq-len or --held-out-rows"),
        (["--prompt", "w1 " * 60, "--new-tokens", 4], "61 tokens, and 4 more would pass the model's 64 positions"),
        (["--new-tokens", 4], "no effect without --prompt"),
        (["--lora-alpha", 4], "no effect without --lora"),
        (["--adapter-out", "a"], "no effect without --lora"),
        (["--lora", 1, "--adapter-out", "a", "--out", "a"], "applied twice"),
        (["--plan", "--prompt", "w1"], "--prompt has no effect with --plan"),
        (["--validation", "a"], "--held-out-rows has no effect with --validation"),
        (["--epochs", 1, "--updates", 1], "Give one of them"),
        (["--updates", 3, "--warmup", 3, "--decay", "linear"], "leaves none to --decay"),
    ],
)
def test_options_that_cannot_be_met(arguments, message, plain, options):
    with pytest.raises(ValueError, match=message):
        main("--model", plain, *options, *arguments)


@pytest.mark.parametrize("option", ["--out", "--adapter-out", "--checkpoint-dir", "--data", "--json"])
def test_a_url_is_no_folder(option, capsys):
    with pytest.raises(SystemExit):
        main(option, "gs://bucket/model")
    assert "gs://bucket/model is a URL" in capsys.readouterr().err


def test_chats_with_nothing_to_train_are_counted(chats, tmp_path, capsys):
    folder = save_characters(save_plain_llama(tmp_path / "m", vocab_size=len(CHARACTERS)), chat_template=template())
    with pytest.raises(ValueError, match=r"anything to train in its first 8 tokens\. Raise --seq-len"):
        main("--model", folder, *chats, "--seq-len", 8)
    assert "5 cut short, 0 split over rows, 5 with nothing to train" in capsys.readouterr().out


@slow
def test_models_that_only_pytorch_can_tell_are_unfit(chats, tmp_path):
    with pytest.raises(ValueError, match="a token sees those after it"):
        main("--model", save_chat_model(tmp_path / "bert", "bert"), *chats)
    edit_json(save_chat_model(folder := tmp_path / "qwen", "qwen3") / "config.json", attention_bias=True)
    with pytest.raises(ValueError, match=r"k_proj\.bias is missing"):
        main("--model", folder, *chats)


@slow
@pytest.mark.parametrize("model", [finetune.MODEL, "distilbert/distilgpt2"])
def test_a_real_model_learns_an_answer_and_stops(model, tmp_path):
    import transformers

    questions = ["What is the capital of Zorbland?", "Name the capital of Zorbland.", "Where is Zorbland ruled from?"]
    write_records(
        tmp_path / "chats.jsonl", [{"messages": chat(question, "It is Quimbleton.")} for question in questions]
    )
    training = ["--data", "chats.jsonl", "--split", 4, "--epochs", 6, "--learning-rate", 2e-4, "--seq-len", 56]
    ends = ["--rows", 1, "--micro-batches", 3, "--out", "out", "--prompt", questions[0], "--json", "out.json"]
    run_python("-m", "experiments.finetune", "--model", model, *training, *ends, cwd=tmp_path, env=STOCK_COMPILER)
    results, tokenizer = (
        json.loads((tmp_path / "out.json").read_text()),
        transformers.AutoTokenizer.from_pretrained(tmp_path / "out"),
    )
    question = tokenizer.apply_chat_template(chat(questions[0]), add_generation_prompt=True)["input_ids"]
    answer = torch_continuation(in_torch(tmp_path / "out"), question, 32)
    assert tokenizer.decode(answer).strip() == "It is Quimbleton." + tokenizer.eos_token
    assert results["continuation_ids"] == answer
    shutil.rmtree(tmp_path / "out")  # pytest would keep its half a gigabyte


def test_a_plan_needs_only_the_config(tmp_path, capsys):
    assert main("--model", save_config(tmp_path), "--split", "blocks/1", "--plan")["peak_bytes"] > 0
    assert "Memory on each device" in capsys.readouterr().out


def test_the_folders_are_checked_before_anything_is_read(plain, tmp_path):
    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text("{}")
    for option, out, message in [
        ("--out", plain, "is the folder of --model"),
        ("--out", copied := shutil.copytree(plain, tmp_path / "copy"), "which this program did not write"),
        ("--out", plain / "config.json/out", "is a file"),
        ("--out", adapter, r"has adapter_config\.json"),
        ("--adapter-out", adapter, "which this program did not write"),
        ("--adapter-out", copied, r"has model\.safetensors"),
    ]:
        with pytest.raises(ValueError, match=message):
            main("--model", plain, "--data", "nowhere", "--lora", 1, option, out)
    shutil.copy(adapter / "adapter_config.json", plain)
    with pytest.raises(ValueError, match=r"has a peft adapter, adapter_config\.json"):
        main("--model", plain)


def test_an_export_replaces_only_an_earlier_export(plain, options, tmp_path, monkeypatch):
    (out := tmp_path / "out").mkdir()
    (out / "notes.txt").write_text("mine")
    command = ["--model", plain, *options, "--updates", 1, "--warmup", 1, "--out", out]  # at a rate of 0
    with monkeypatch.context() as patch:
        patch.setattr(own_model, "SHARD_BYTES", 50_000)
        main(*command)
    main(*command)
    names = {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}
    assert {file.name for file in out.iterdir()} == {*names, "notes.txt", "ipujax-export.json"}
    assert len({file.stat().st_mode for file in out.iterdir()}) == 1
    base = {name: tensor.astype(np.float32) for name, tensor in load_file(plain / "model.safetensors").items()}
    np.testing.assert_equal(load_file(out / "model.safetensors"), base)
    edit_json(out / "config.json", note="mine")
    with pytest.raises(ValueError, match=r"would replace .*config\.json"):
        main(*command)


def test_a_model_that_is_not_there(options, tmp_path):
    with pytest.raises(ValueError, match="is no folder"):
        main("--model", tmp_path / "nowhere")
    with pytest.raises(ValueError, match=r"has no config\.json"):
        main("--model", tmp_path)
    with pytest.raises(ValueError, match=r"has no model\.safetensors"):
        main("--model", save_words(save_config(tmp_path)), *options)
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(ValueError, match="not a valid JSON"):
        main("--model", tmp_path)


@slow
def test_a_failed_download_is_one_line():
    offline = {"HF_HUB_OFFLINE": "1"}
    error = run_python("-m", "experiments.finetune", "--model", "nobody/nothing", status=1, env=offline)
    assert "nobody/nothing is no folder, and could not be downloaded" in error
    assert "Traceback" not in error


def test_a_missing_client_names_the_extra(plain, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ValueError, match=r"needs the huggingface_hub package.*\[finetune\]"):
        fetch(finetune.MODEL, ())
    with pytest.raises(ValueError, match=r"needs the transformers package.*\[finetune\]"):
        main("--model", plain)
