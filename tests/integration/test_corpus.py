"""What --data means: files as people keep them."""

import csv
import gzip
import json
import os
import tarfile
import threading
import tracemalloc
import zipfile
from argparse import Namespace

import pytest
from language_models import chat, write_records
from xopen import xopen

import ipujax
from experiments._data.corpus import Corpus, open_corpora
from experiments._data.records import Chat, Completion, Passage, as_words

thorough = pytest.mark.thorough  # they need the finetune extra
TEXTS = ["Café, “au” lait", ' two\nlines; "quoted"', "007"]


@pytest.fixture
def read(tmp_path):
    def read(content, name="data.txt", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return [as_words(each) for each in Corpus(tmp_path / name, **options)]

    return read


def write_as(path, records):
    kind = path.suffixes[0]
    if kind == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
        return path
    with xopen(path, "wt", newline="", threads=0) as file:
        if kind == ".json":
            json.dump(records, file, indent=1, ensure_ascii=False)
        elif kind == ".jsonl":
            file.writelines(json.dumps(record) + "\n" for record in records)
        else:
            writer = csv.writer(file, delimiter="\t" if kind == ".tsv" else ",")
            writer.writerow(records[0])
            writer.writerows([v if isinstance(v, str) else json.dumps(v) for v in row.values()] for row in records)
    return path


FILES = ["a.jsonl", "a.jsonl.gz", "a.jsonl.zst", "a.csv", "a.csv.bz2", "a.tsv.xz"]
FILES += [pytest.param(name, marks=thorough) for name in ("a.json", "a.json.gz", "a.parquet")]


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_records(name, tmp_path):
    def examples(*records, **options):
        found = Corpus(write_as(tmp_path / name, list(records)), **options).whole()
        return [(each.messages, each.trained) if isinstance(each, Chat) else each for each in found]

    texts = [Completion("", text) for text in TEXTS]
    assert examples(*({"text": text} for text in TEXTS)) == texts
    assert examples(*({"id": 1, "Text": text, "url": "x"} for text in TEXTS)) == texts
    assert examples(*({"text": "no", "body": text} for text in TEXTS), text_column="body") == texts
    assert examples({"prompt": "a", "completion": " b"}) == [Completion("a", " b")]
    assert examples({"prompt": "a", "messages": chat(*TEXTS)}) == [(chat(*TEXTS), [1])]
    assert examples({"instruction": "a", "input": "b", "output": "c"}) == [(chat("a\n\nb", "c"), [1])]
    assert examples({"dialog": chat("a", "b")}, text_column="dialog") == [(chat("a", "b"), [1])]
    calls = [
        {"role": "assistant", "content": "", "tool_calls": [{"function": {"arguments": {key: 1}}}]} for key in "ab"
    ]
    assert examples({"messages": calls}) == [(calls, [0, 1])]
    shared = [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]
    assert examples({"conversations": shared}) == [(chat("a", "b"), [1])]


SYSTEM = {"role": "system", "content": "s"}


@pytest.mark.parametrize(
    ("record", "messages", "trained"),
    [
        ({"prompt": chat("a", "b", "c"), "completion": chat("c", "d")[1:]}, chat("a", "b", "c", "d"), [3]),
        ({"instruction": "a", "input": None, "output": "b", "text": "### a ### b"}, chat("a", "b"), [1]),
        ({"instruction": "c", "output": "d", "system": "s", "history": [["a", "b"]]}, [SYSTEM, *chat(*"abcd")], [2, 4]),
        ({"instruction": "a", "context": "b", "response": "c"}, chat("a\n\nb", "c"), [1]),
        (
            {"messages": [{"role": "assistant", "tool_calls": [{"function": {"arguments": '{"a": 1}'}}]}]},
            [{"role": "assistant", "content": "", "tool_calls": [{"function": {"arguments": {"a": 1}}}]}],
            [0],
        ),
        ({"text": None, "messages": chat([{"type": "text", "text": "a"}], "b")}, chat("a", "b"), [1]),
        ({"messages": (muted := [{"role": "assistant", "content": "a", "weight": 0}])}, muted, []),
    ],
)
def test_the_forms_of_a_chat(record, messages, trained, tmp_path):
    (found,) = Corpus(write_records(tmp_path / "a.jsonl", [record]))
    assert (found.messages, found.trained) == (messages, trained)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ('{"text": "a"', "not valid JSON"),
        ("a line of prose", "not valid JSON"),
        ('{"question": "a", "answer": "b"}', "'question', 'answer'.*--text-column"),
        ('{"text": null}', r"'text' \(null\)"),
        ('{"text": 5}', "text is 5, and no text"),
        ('{"text": "\\ud83d"}', "half a character"),
        ("[1]", "has no fields"),
        ('{"prompt": "a"}', "It needs text"),
        ('{"text": "a", "messages": [1]}', "--text-column text or --text-column messages"),
        ('{"text": "a", "instruction": "b", "output": "c"}', "--text-column text"),
        ('{"messages": [{"role": "user"}]}', "needs a role and content"),
        ('{"messages": [{"role": "narrator", "content": "a"}]}', 'the role "narrator"'),
        ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "and no text"),
        ('{"messages": "[{\'role\': 1}]"}', "not JSON"),
        ('{"messages": {"role": "user"}}', "no list"),
        ('{"messages": [], "tools": [1]}', "list of JSON objects"),
        ('{"instruction": "a", "output": "b", "history": ["c"]}', "list of pairs"),
    ],
)
def test_a_bad_record_is_named_by_its_line(record, message, read):
    with pytest.raises(ValueError, match=f"a.jsonl, line 3: .*{message}"):
        read(f'{{"text": "a"}}\n\n{record}\n', "a.jsonl")


def test_records_are_known_whatever_the_files_name(read):
    assert read('\ufeff{"text": "ab"}\r\n{"text": "c\u2028d"}') == ["ab", "c\u2028d"]
    assert read('{"text": "ab"}\n{"text": "cd"}', "a.json") == ["ab", "cd"]
    assert read('{"text": "ab"}', texts="lines") == ['{"text": "ab"}']
    assert read("{an aside}\n[1] A note") == ["{an aside}", "[1] A note"]
    assert read("id,body\n1,ab", text_column="body") == ["ab"]
    with pytest.raises(ValueError, match=r"line 1: .*not valid JSON.*--texts lines"):
        read("{'text': 'ab'}")


@thorough
def test_json_that_has_no_record_on_each_line(read):
    assert read('[{"text": "ab"}, "cd"]') == ["ab", "cd"]
    assert read('{\n "text": "ab"\n}\n{\n "text": "cd"\n}', "a.jsonl") == ["ab", "cd"]
    for content, message in [
        ('[\n{"text": "a"},\n{"txt": "b"}\n]', "line 3, where record 2 ends: .*'txt'"),
        ('[\n{"text": "a"}\n{"text": "b"}\n]', "line 3: this is not valid JSON"),
        ('[\n{"text": "a"},\n{"te', "line 3: this is not valid JSON"),
        ('[{"text": "a"}]\n{"text": "b"}', "line 2: this is not valid JSON"),
        ('[{"role": "user", "content": "a"}]', "It is a single message"),
        ('{"data": [{"text": "a"}]}', "save them as a list"),
    ]:
        with pytest.raises(ValueError, match=message):
            read(content, "a.json")
    with pytest.raises(ValueError, match="no Parquet file"):
        read(b"PAR1\x15cut", "a.parquet")


@pytest.mark.parametrize(
    "content",
    [
        "text\na, b\n\ncd\n",
        '\ufeff"TEXT"\r\n"a, b"\r\ncd\r\n',
        "My texts\n\nid;text;\n1;a, b;\n;;\nid;text;\n2;cd;\n",
        'id, text\n1, "a, b"\n2, cd\n',
        "text|label\na, b|sport\ncd|news\n",
    ],
)
def test_tables_as_people_save_them(content, read):
    assert read(content, "a.csv") == ["a, b", "cd"]


def test_a_table_may_have_long_texts_and_tsv_no_quoting(read):
    limit = csv.field_size_limit()
    assert read(f"text\n{'a' * 200_000}\n", "a.csv") == ["a" * 200_000]
    assert csv.field_size_limit() == limit
    assert read('id\ttext\n1\t"Go," he said\n2\t"b"\n', "a.tsv") == ['"Go," he said', '"b"']


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("question,answer\na,b\ntext,c\n", "line 1: no header.*question,answer.*--text-column"),
        ("question,answer\na,b\n,text\nc,d\n", "line 1: no header"),
        ('id\ttext\n1\t"Hello\n2\tsix ft 2"\n', "line 2: the next lines could be rows"),
        ("id,text\n1,a\n2,b,c\n", r"line 3: the row has 3 field\(s\)"),
        ("text,id\na\nb,1\n", r"line 2: the row has 1 field\(s\)"),
        ('text\na\n"b\nc\n', "line 3: a quote"),
        ("```csv\ntext\na\n```", "line 1: the table is in a Markdown fence"),
        ("text,Text\na,b\n", "line 1: two columns"),
    ],
)
def test_a_doubtful_table_is_refused(content, message, read):
    with pytest.raises(ValueError, match=message):
        read(content, "a.csv")


def test_only_line_ends_part_texts_and_an_option_keeps_them(read):
    poem = "a\u2028b\fc\x85d\r\n  e\n \n\nf\n"
    assert read(poem) == ["a\u2028b\fc\x85d", "  e", "f"]
    assert read(poem, texts="paragraphs") == ["a\u2028b\fc\x85d\n  e", "f"]
    assert read(poem, texts="files") == ["a\u2028b\fc\x85d\n  e\n \n\nf"]
    assert read(gzip.compress(b"a\nb"), "a.txt.gz") == read(gzip.compress(b"a\nb"), "a.gz") == ["a", "b"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", ["\n", "½\n", "plain\r\n“Un café…”\r\nDéjà vu ou déçu"])
def test_each_encoding(text, encoding, read):
    assert read(text.encode(encoding)) == list(filter(None, text.splitlines()))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a\0b\0", "line 1: .*Save it as UTF-8"),
        ("ab".encode("utf-16")[:-1], "line 1: .*Save it as UTF-8"),
        ("déjà\nvu\n".encode() + "voilà".encode("cp1252"), "line 3: the text is not UTF-8, though line 1 is"),
        ("voilà\n".encode("cp1252") + "déjà".encode(), "line 1: the text is not UTF-8, though line 2 is"),
        (gzip.compress(b"abc" * 99)[:-9], "cut off or damaged"),
        (b"%PDF-1.7", "a PDF file"),
    ],
    ids=range(6),
)
def test_what_would_be_misread_is_refused(content, message, read):
    with pytest.raises(ValueError, match=message):
        read(content)


def test_archives_are_to_be_unpacked(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as zipped, tarfile.open(tmp_path / "a.tgz", "w:gz") as tarred:
        zipped.writestr("a.txt", "a")
        tarred.add(__file__, "a.txt")
    for name in ("a.zip", "a.tgz"):
        with pytest.raises(ValueError, match=r"[Uu]npack it"):
            list(Corpus(tmp_path / name))


def test_a_folder_is_read_by_name_at_any_depth(tmp_path, capsys):
    (tmp_path / "b").mkdir()
    for name in ("c.txt", "a.md", "b/z.txt", "README_en.md", "._c.txt", "cover.jpg"):
        (tmp_path / name).write_text(name)
    write_records(tmp_path / "d.jsonl", [{"text": "d"}])
    assert list(Corpus(tmp_path)) == [*map(Passage, ["a.md", "b/z.txt", "c.txt"]), Completion("", "d")]
    assert "Passed over 2 file(s)" in capsys.readouterr().out
    with pytest.raises(ValueError, match=r"c\.txt is in the folder of --data"):
        open_corpora(Namespace(texts=None, text_column=None), tmp_path, tmp_path / "c.txt")
    for name in ("night-train.txt", "acid-test.txt"):
        (tmp_path / name).write_text(name)
    assert len(Corpus(tmp_path).files) == 6
    for name in ("train-00.txt", "test-00.txt"):
        (tmp_path / name).write_text(name)
    with pytest.raises(ValueError, match=r"test-00\.txt as well as .*train-00\.txt"):
        Corpus(tmp_path)
    (tmp_path / "b/z.txt").unlink()
    with pytest.raises(ValueError, match="has no file of data"):
        Corpus(tmp_path / "b")


def test_a_pipe_loses_nothing(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=["a\nb"]).start()
    assert list(Corpus(pipe)) == [Passage("a"), Passage("b")]


def test_labelled_reviews_are_those_that_imdb_trains_on(tmp_path):
    (path := tmp_path / "a.csv").write_text("text,label\n" + "".join(f"film {n},{n % 2}\n" for n in range(10)))
    assert list(Corpus(path)) == list(map(Passage, ipujax.data.imdb_reviews(path)[0].texts))
    whole = [Completion("", f"film {n}") for n in range(10)]
    assert list(Corpus(path, text_column="text")) == list(Corpus(path).whole()) == whole


def test_an_option_that_would_do_nothing_is_refused(tmp_path):
    path = write_records(tmp_path / "a.jsonl", [{"text": "a"}])
    with pytest.raises(ValueError, match="--texts has no effect"):
        open_corpora(Namespace(texts="files", text_column=None), path)
    with pytest.raises(ValueError, match="--text-column has no effect"):
        open_corpora(Namespace(texts=None, text_column="text"), None)
    with pytest.raises(ValueError, match="line 1: --text-column is 'body', but the record has the fields 'text'"):
        list(Corpus(path, text_column="body"))


@thorough
@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.csv", "a.json", "a.parquet"])
def test_reading_holds_a_small_part_of_the_file(name, tmp_path):
    path = write_as(tmp_path / name, [{"text": f"{n:01000}"} for n in range(20_000)])
    next(iter(Corpus(path)))  # for the imports
    tracemalloc.start()
    try:
        assert sum(len(each.text) for each in Corpus(path)) == 20_000_000
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()
