"""The tokens that fine-tuning trains on, and their rows. None of this needs PyTorch or any weights."""

import json
import tracemalloc
from itertools import groupby, islice

import numpy as np
import pytest
from language_models import CHARACTERS, MARKED, chat, main, save_characters, save_config, template, write_records

from experiments._data.records import Chat, Completion
from experiments._finetune.encoder import Encoded, Encoder
from experiments._finetune.hub import read_config
from experiments._finetune.rows import Collected, Passes, Records, RunningText
from experiments._finetune.training import first_day

thorough = pytest.mark.thorough  # they need the finetune extra


@pytest.fixture
def model(tmp_path):
    def model(form="<s> $A", chat_template=None, **options):
        folder = save_config(tmp_path / "model", vocab_size=len(CHARACTERS), **options)
        return save_characters(folder, form, chat_template)

    return model


@pytest.fixture
def previewed(tmp_path):
    def previewed(folder, *records):
        return main("--model", folder, "--data", write_records(tmp_path / "a.jsonl", records), "--preview", 9)[
            "preview"
        ]

    return previewed


def marked(text):
    runs = groupby(zip(text["ids"], text["trained"], strict=True), lambda pair: pair[1])
    return "".join(
        ("«{}»" if trained else "{}").format("".join(CHARACTERS[i] for i, _ in run)) for trained, run in runs
    )


@thorough
@pytest.mark.parametrize("form", ["<s> $A", "<s> $A </s>"])
@pytest.mark.parametrize("end", [2, None, 1, [1, 2], 7, 50256, "left out"])
def test_a_text_has_one_start_and_the_tokenizers_own_end(form, end, model, previewed, tmp_path):
    folder = model(form, **({} if end == "left out" else {"eos_token_id": end}))
    records = [{"text": text} for text in ("ab", "<s>ab</s>", "<s>ab", "ab</s>\n")]
    assert list(map(marked, previewed(folder, *records))) == ["<s>«ab</s>»"] * 3 + ["<s>«ab</s>\n»"]
    (tmp_path / "text").write_text("ab\n<s>ab</s>\ncd")
    shown = main("--model", folder, "--data", tmp_path / "text", "--preview", 2)["preview"]
    assert list(map(marked, shown)) == ["«<s>ab</s>»"] * 2  # in running text, each start follows an end
    assert Encoder(folder, read_config(folder)).encode_prompt("ab", False).tolist() == [1, 5, 6]


@thorough
def test_only_a_completion_is_trained_and_the_preview_shows_it(model, previewed, capsys):
    shown = previewed(model(), {"prompt": "ab", "completion": " c"}, {"prompt": "ab", "completion": ""})
    assert list(map(marked, shown)) == ["<s>ab« c</s>»", "<s>ab</s>"]
    assert "<s>ab« c</s>»" in capsys.readouterr().out


CHATS = [
    chat("a", "b"),
    [{"role": "system", "content": "b"}, *chat("b", "b", "assistant", "<|end|>x\n", "last")],
    chat("a", "", "a", " é"),
]


@thorough
@pytest.mark.parametrize(
    "own", [template(), MARKED, template("{% generation %}{{ m.content }}{% endgeneration %}<|end|>")], ids=range(3)
)
def test_tokens_and_masks_are_those_of_a_template_that_marks_the_turns(own, model, previewed):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder := model(chat_template=own))
    expected = tokenizer.apply_chat_template(CHATS, chat_template=MARKED, return_assistant_tokens_mask=True)
    shown = previewed(folder, *({"messages": messages} for messages in CHATS))
    assert [each["ids"] for each in shown] == expected["input_ids"]
    assert [each["trained"] for each in shown] == expected["assistant_masks"]


THINKS_LAST = template("{% if loop.last %}<t>{{ m.thought }}</t>{% endif %}{{ m.content }}<|end|>")
IN_BRACKETS = (
    "<s>{% for m in messages %}{{ '[%s]' % m.content if m.role == 'user' else ' %s </s>' % m.content }}{% endfor %}"
)
ENDLESS = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}{{ 'assistant:' if add_generation_prompt }}"


@thorough
@pytest.mark.parametrize(
    ("own", "expected"),
    [
        (THINKS_LAST, "Ua<|end|>\nA«b<|end|>»\nUc<|end|>\nA«<t>e</t>d<|end|>»\n"),
        (IN_BRACKETS, "<s>[a]« b </s>»[c]« d </s>»"),
        (template() + "</s>", "Ua<|end|>\nA«b<|end|>»\nUc<|end|>\nA«d<|end|>»\n</s>"),
        (ENDLESS, "user:a;assistant:«b;»user:c;assistant:«d;</s>»"),
        (None, "<s>User: a\nAssistant:« b</s>»\nUser: c\nAssistant:« d</s>»\n"),
    ],
    ids=["reasoning in the last turn", "no header", "two ends", "no end token", "no template"],
)
def test_templates_of_other_shapes(own, expected, model, previewed):
    messages = chat(*"abcd")
    messages[-1]["thought"] = "e"
    (shown,) = map(marked, previewed(model(chat_template=own), {"messages": messages}))
    assert shown.replace("<|start|>user\n", "U").replace("<|start|>assistant\n", "A") == expected


@thorough
def test_a_tool_call_is_trained_and_its_result_is_not(model, previewed):
    own = "{{ tools[0].name if tools }}" + template("{{ m.content }}{{ m.tool_calls[0].name if m.tool_calls }}<|end|>")
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "g"}]}
    record = {"messages": [*chat("a"), call, {"role": "tool", "content": "r"}], "tools": [{"name": "f"}]}
    (shown,) = map(marked, previewed(model(chat_template=own), record))
    assert shown == "f<|start|>user\na<|end|>\n<|start|>assistant\n«g<|end|>»\n<|start|>tool\nr<|end|>\n"
    with pytest.raises(ValueError, match="line 1: the model's chat template does not write tool calls"):
        previewed(model(chat_template=template()), record)


@thorough
def test_a_message_that_the_template_changes_is_named(model, previewed, capsys):
    previewed(
        model(chat_template=template("{{ m.content[:1] }}<|end|>")), *({"messages": chat("a", "b" * n)} for n in (1, 2))
    )
    assert "line 2: the template changes or leaves out a message of the role assistant" in capsys.readouterr().out


@thorough
def test_a_run_with_checkpoints_keeps_the_date_that_its_template_first_wrote(model, tmp_path):
    folder = model(chat_template="{{ strftime_now('%Y') }}" + template())
    run = tmp_path / "run"
    assert first_day(run) == first_day(run)
    (run / "first-day.txt").write_text("1999-12-31")
    ids = Encoder(folder, read_config(folder), lambda: first_day(run)).encode_prompt("a", as_question=True)
    assert "".join(CHARACTERS[i] for i in ids).startswith("1999<|start|>user")


@thorough
@pytest.mark.parametrize(
    "settings",
    [
        {"tokenizer_class": "LLaMATokenizer", "bos_token": "", "eos_token": "", "unk_token": ""},
        {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}},
    ],
)
def test_a_tokenizer_with_settings_that_cannot_be_followed_is_taken_as_it_is(settings, model, previewed):
    ((folder := model()) / "tokenizer_config.json").write_text(json.dumps(settings))
    assert list(map(marked, previewed(folder, {"text": "ab"}))) == ["<s>«ab</s>»"]


@thorough
def test_a_chat_that_the_template_refuses_is_named(model, previewed):
    own = "{{ raise_exception('Roles must alternate') if messages[0].role != 'user' }}" + template()
    with pytest.raises(ValueError, match=r"line 2: .*Roles must alternate"):
        previewed(model(chat_template=own), {"messages": chat("a", "b")}, {"messages": chat("a", "b")[1:]})


@thorough
def test_a_tokenizer_is_checked_and_neither_cuts_nor_pads(model, previewed):
    import tokenizers

    file = (folder := model()) / "tokenizer.json"
    tokenizer = tokenizers.Tokenizer.from_file(str(file))
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=9)
    tokenizer.add_tokens(["novel"])
    tokenizer.save(str(file))
    assert list(map(marked, previewed(folder, {"text": "abc"}))) == ["<s>«abc</s>»"]
    with pytest.raises(ValueError, match=f"gives the id {len(CHARACTERS)}, but the model's vocab_size is"):
        previewed(folder, {"text": "novel"})
    file.write_text("{}")
    with pytest.raises(ValueError, match="Could not read the tokenizer"):
        previewed(folder, {"text": "a"})
    file.unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    with pytest.raises(ValueError, match=r"has no tokenizer\.json"):
        previewed(folder, {"text": "a"})


def collected(*records):
    """Each is a length and, for a chat, how many tokens come before the answer. Record i has ids from 100 i on."""
    return Collected(
        Encoded(
            Chat("", [], []) if untrained else Completion("", ""),
            np.arange(length, dtype=np.int32) + 100 * number,
            np.arange(length) >= max(untrained, 1),
        )
        for number, (length, untrained) in enumerate(records)
    )


def test_running_text_has_each_token_as_a_target_once():
    assert [batch.tolist() for batch in RunningText(np.arange(9), 3, 2, whole=False)] == [[[0, 1, 2, 3], [3, 4, 5, 6]]]
    assert list(RunningText(np.arange(9), 3, 2, whole=True))[1].tolist() == [[6, 7, 8, -1], [-1] * 4]


def test_a_long_text_is_split_and_a_long_chat_is_cut():
    rows = Records(collected((7, 0), (3, 2), (7, 3), (7, 5), (2, 2)), 4, 4, packs=True)
    assert rows.tally == {"split": 1, "cut_short": 2, "nothing_to_train": 2}
    (inputs, labels, positions), *others = rows
    assert inputs.tolist() == [[0, 1, 2, 3], [4, 5, 100, 101], [200, 201, 202, 203], [-1] * 4]
    assert np.maximum(labels, -1).tolist() == [[1, 2, 3, 4], [5, 6, -1, 102], [-1, -1, 203, 204], [-1] * 4]
    assert (positions[:2].tolist(), others) == ([[0, 1, 2, 3], [0, 1, 0, 1]], [])


def test_rows_take_little_more_memory_than_their_ids_even_if_they_are_padded():
    tracemalloc.start()
    try:
        rows = Records(collected(*[(200, 0)] * 2000), 4096, 8, packs=False)
        assert tracemalloc.get_traced_memory()[1] < 1.25 * 4 * 200 * len(rows)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("packs", [True, False])
def test_a_pass_has_each_record_whole_and_once(packs):
    lengths = np.random.default_rng(0).integers(2, 34, 500)
    rows = Records(collected(*((length, 0) for length in lengths)), 32, 8, packs)
    assert (lengths - 1).sum() > 0.9 * 32 * len(rows) if packs else len(rows) == 500
    passes, per_pass = Passes(rows, seed=1), -(-len(rows) // 8)
    first, second = (list(islice(passes, per_pass)) for _ in range(2))
    assert not np.array_equal(first[0].inputs, second[0].inputs)
    for batches in (first, second):
        found = [
            list(run)
            for batch in batches
            for row in batch.labels
            for _, run in groupby(row[row >= 0].tolist(), lambda label: label // 100)
        ]
        assert sorted(found) == [list(range(100 * n + 1, 100 * n + length)) for n, length in enumerate(lengths)]
    if packs:
        np.testing.assert_array_equal(*(each[first[0].inputs >= 0] % 100 for each in first[0][::2]))
    (resumed := Passes(rows, seed=1)).set_state(passes.get_state())
    np.testing.assert_equal(next(resumed), next(passes))
