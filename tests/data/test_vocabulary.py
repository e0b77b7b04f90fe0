import errno
import json
import os
import string

import numpy as np
import pytest

from ipujax.data import DataError, Vocabulary, imdb_reviews

TEXTS = ["the film, THE end", "The film's a film"]


def test_ids_and_padding_follow_keras():
    vocabulary = Vocabulary.build(TEXTS)
    assert vocabulary.words == ("the", "film", "a", "end", "film's")
    assert len(vocabulary) == 9
    encoded = vocabulary.encode(["", "the zebra", "the film end", "a a the film end"], length=4)
    expected = np.array([[0, 0, 0, 1], [0, 1, 4, 2], [1, 4, 5, 7], [6, 4, 5, 7]], np.int32)
    np.testing.assert_array_equal(encoded, expected, strict=True)
    assert vocabulary.encode([]).shape == (0, 80)


def test_ids_from_size_up_become_unknown():
    full = Vocabulary.build(TEXTS).encode(TEXTS)
    for size in range(5, 10):
        vocabulary = Vocabulary.build(iter(TEXTS), size)
        assert len(vocabulary) == size
        np.testing.assert_array_equal(vocabulary.encode(iter(TEXTS)), np.where(full < size, full, 2))


def test_ties_do_not_depend_on_the_order_of_texts():
    assert Vocabulary.build(["b c", "a"], 6) == Vocabulary.build(["a", "c b"], 6) == Vocabulary(["a", "b"])
    assert Vocabulary(["a", "b"]) not in (Vocabulary(["b", "a"]), ("a", "b"))
    assert hash(Vocabulary(["a"])) == hash(Vocabulary(["a"]))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("One<br /><BR>two<br/>three", {"one", "two", "three"}),
        ("Cafe\u0301 café", {"café"}),
        ("x".join(string.punctuation.replace("'", "")), {"x"}),
        ("Don't\tCAFÉ\r\n10/10\xa0br", {"don't", "café", "10", "br"}),
        ("\u201cDon\u2019t\u201d\u2014go\u2026", {"don't", "go"}),
    ],
)
def test_tokenising(text, words):
    assert set(Vocabulary.build([text]).words) == words


def test_bad_arguments():
    vocabulary = Vocabulary.build(TEXTS)
    for function in (Vocabulary.build, vocabulary.encode):
        with pytest.raises(TypeError, match="texts is one string"):
            function("a review")
        with pytest.raises(TypeError, match=r"texts\[1\] is of type float"):
            function(["a", float("nan")])
    with pytest.raises(ValueError, match="size must be at least 5"):
        Vocabulary.build(TEXTS, 4)
    with pytest.raises(ValueError, match="length must be at least 1"):
        vocabulary.encode(TEXTS, 0)
    with pytest.raises(DataError, match="hold no words"):
        Vocabulary.build(["?!"])
    with pytest.raises(DataError, match="'a' occurs more than once"):
        Vocabulary(["b", "a", "a"])


def test_save_and_load(tmp_path):
    vocabulary = Vocabulary.build([*TEXTS, "映画 café"])
    vocabulary.save(str(tmp_path / "new" / "words.json"))
    assert Vocabulary.load(tmp_path / "new" / "words.json") == vocabulary
    assert os.listdir(tmp_path / "new") == ["words.json"]


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "words.json"
    Vocabulary(["old"]).save(path)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*words.json'"):
        Vocabulary(["new"]).save(path)
    assert Vocabulary.load(path).words == ("old",)
    assert list(tmp_path.iterdir()) == [path]


def saved(**changes):
    return json.dumps({"format": "ipujax.data.Vocabulary", "version": 1, "words": ["b", "a"]} | changes).encode()


def test_version_1_loads(tmp_path):
    (tmp_path / "words.json").write_bytes(saved())
    assert Vocabulary.load(tmp_path / "words.json").encode(["a b"], 3).tolist() == [[1, 5, 4]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (saved()[:-5], "cut off or damaged"),
        (b"\x80\x04binary", "cut off or damaged"),
        (b"[]", "is not a vocabulary"),
        (saved(format="other"), "is not a vocabulary"),
        (saved(version=2), "format version 2.*Upgrade"),
        *[(saved(words=words), "no list of distinct words") for words in (None, [], [["a"]], ["a", "a"])],
    ],
)
def test_a_damaged_file_is_named(tmp_path, content, message):
    if content is not None:
        (tmp_path / "words.json").write_bytes(content)
    with pytest.raises(DataError, match=f"words.json.*{message}"):
        Vocabulary.load(tmp_path / "words.json")


def test_the_real_reviews(real_reviews):
    texts = imdb_reviews(real_reviews)[1].texts
    vocabulary = Vocabulary.build(texts)
    assert len(vocabulary) == 20000
    assert vocabulary.words[0] == "the"
    assert set(vocabulary.words[1:6]) == {"and", "a", "of", "to", "is"}
    assert "br" not in vocabulary.words
