import csv
import gzip
import hashlib
import io
import shutil
import tarfile

import numpy as np
import pytest

from ipujax.data import DataError, _imdb, _review_files, imdb_reviews

ARCHIVE = "aclImdb_v1.tar.gz"
REVIEWS = {
    f"aclImdb/{split}/{kind}/{n}_7.txt": f"{split} {kind} café<br />{n}".encode()
    for split in ("test", "train")
    for kind in ("pos", "neg")
    for n in (10, 3, 2, 25, 1)
}
OTHERS = {
    "aclImdb/README": b"Reviews",
    "aclImdb/train/unsup/0_0.txt": b"unlabelled",
    "aclImdb/train/urls_pos.txt": b"addresses",
    "aclImdb/train/pos/._1_7.txt": b"\0\5\xff",
}


def tar(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


WHOLE = tar((REVIEWS | OTHERS).items())
ZIPPED = gzip.compress(WHOLE, mtime=0)


def write(folder, members):
    for name, content in members.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def pairs(splits):
    return [list(zip(split.texts, split.labels.tolist(), strict=True)) for split in splits]


def table(rows, word="review"):
    return ("text,label\n" + "".join(f"{word} {n},{int(n >= rows / 2)}\n" for n in range(rows))).encode()


def test_the_archive_gives_its_own_splits_and_is_not_unpacked(tmp_path):
    splits = imdb_reviews(write(tmp_path, {ARCHIVE: ZIPPED}) / ARCHIVE)
    for name, got in zip(("train", "test"), pairs(splits), strict=True):
        expected = [(text.decode(), int("/pos/" in key)) for key, text in REVIEWS.items() if name in key]
        assert sorted(got) == sorted(expected)
    assert splits[0].labels.dtype == np.int32
    assert splits[0].labels.tolist() != sorted(splits[0].labels)
    assert [path.name for path in tmp_path.iterdir()] == [ARCHIVE]


def test_archive_and_folder_give_the_same_order(tmp_path):
    backwards = tar((f"./{name}", content) for name, content in reversed(REVIEWS.items()))
    write(tmp_path, {"a.tgz": ZIPPED, "b.tar": backwards} | REVIEWS | OTHERS)
    expected = pairs(imdb_reviews(tmp_path / "a.tgz", seed=3))
    for path in (tmp_path / "b.tar", tmp_path / "aclImdb", tmp_path):
        assert pairs(imdb_reviews(path, seed=3)) == expected
    assert pairs(imdb_reviews(tmp_path, seed=4)) != expected


@pytest.mark.parametrize(("rows", "held_out"), [(2, 1), (14, 2), (100, 20)])
def test_a_fifth_is_held_out(tmp_path, rows, held_out):
    train, test = pairs(imdb_reviews(write(tmp_path, {"t.csv": table(rows)}) / "t.csv"))
    assert len(test) == held_out
    assert sorted(train + test) == sorted((f"review {n}", int(n >= rows / 2)) for n in range(rows))


def test_the_seed_chooses_the_fifth(tmp_path):
    path = write(tmp_path, {"t.csv": table(100)}) / "t.csv"
    first, again, other = (imdb_reviews(path, seed=seed)[1] for seed in (1, 1, 2))
    assert first.texts == again.texts
    assert set(first.texts) != set(other.texts)
    assert set(first.labels) == {0, 1}


def test_a_folder_without_a_test_split_holds_out_a_fifth(tmp_path):
    train, test = imdb_reviews(write(tmp_path, {k: v for k, v in REVIEWS.items() if "train" in k}))
    assert (len(train.texts), len(test.texts)) == (8, 2)


def test_sources_are_tried_in_order(tmp_path, cache, server, monkeypatch):
    server.files[ARCHIVE] = ZIPPED
    monkeypatch.setattr(_imdb, "SHA256", hashlib.sha256(ZIPPED).hexdigest())
    folder = write(tmp_path / "data", {"imdb-train.csv.gz": gzip.compress(table(5, "environment"))})
    write(cache, {"imdb-train.csv.gz": gzip.compress(table(5, "cache"))})
    monkeypatch.setenv("IPUJAX_DATA", str(folder))

    def first_word():
        return imdb_reviews()[0].texts[0].split()[0]

    assert first_word() == "environment"
    write(folder, REVIEWS)
    assert first_word() == "train"
    shutil.rmtree(folder)
    folder.mkdir()
    assert first_word() == "cache"
    shutil.rmtree(cache)
    assert first_word() == first_word() == "train"
    assert server.requested == [ARCHIVE]


def test_a_failed_download_says_what_to_do_and_keeps_nothing(server, cache):
    with pytest.raises(DataError, match=r"(?s)Could not download.*IPUJAX_DATA.*CSV"):
        imdb_reviews()
    server.files[ARCHIVE] = ZIPPED
    with pytest.raises(DataError, match="wrong checksum and was not kept"):
        imdb_reviews()
    assert not list(cache.iterdir())


@pytest.mark.parametrize("option", ["text_column", "label_column"])
def test_column_options_need_a_table(tmp_path, server, option):
    write(tmp_path, {ARCHIVE: ZIPPED} | REVIEWS)
    for path in (tmp_path / ARCHIVE, tmp_path / "aclImdb", None):
        with pytest.raises(DataError, match="apply to a CSV or TSV file"):
            imdb_reviews(path, **{option: "a"})
    for name in ("", 0):
        with pytest.raises(DataError, match=f"{option} must be the name"):
            imdb_reviews(**{option: name})
    assert not server.requested


def header_only(name, size=0, kind=tarfile.REGTYPE):
    info = tarfile.TarInfo(name)
    info.size, info.type = size, kind
    return info.tobuf()


BAD_ARCHIVES = {
    "cut gzip": (ZIPPED[:-60], "is cut off or damaged"),
    "bad checksum": (ZIPPED[:-8] + bytes(8), "is cut off or damaged .CRC"),
    "cut in a member": (WHOLE[:520], "is cut off or damaged"),
    "cut between members": (WHOLE[: 1024 * 18], "stop before the end mark"),
    "bad header": (WHOLE[:2048] + b"x" * 512 + WHOLE[2560:], "stop before the end mark"),
    # With no content behind the header, these pass only if nothing is read before refusing.
    "big review": (header_only("train/pos/1.txt", 1_000_001), "1.txt is over the limit of 1,000,000 bytes"),
    "big member": (header_only("other", 10**9), "other is over the limit of 100,000,000 bytes"),
    "link": (header_only("train/pos/1.txt", kind=tarfile.SYMTYPE), "1.txt is not a plain file"),
    "twice": (tar([*REVIEWS.items()] * 2), "holds test/pos/10_7.txt twice"),
    "no reviews": (tar(OTHERS.items()), "holds no training reviews"),
}


@pytest.mark.parametrize(("content", "message"), BAD_ARCHIVES.values(), ids=BAD_ARCHIVES)
def test_a_bad_archive_is_named(tmp_path, content, message):
    with pytest.raises(DataError, match=f"{ARCHIVE}.*{message}"):
        imdb_reviews(write(tmp_path, {ARCHIVE: content}) / ARCHIVE)


def test_an_archive_or_a_folder_has_a_total_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(_review_files, "MAX_TOTAL_BYTES", 100)
    write(tmp_path, REVIEWS | {ARCHIVE: ZIPPED})
    for name in (ARCHIVE, "aclImdb"):
        with pytest.raises(DataError, match=f"{name} holds more than the limit"):
            imdb_reviews(tmp_path / name)


BAD_FOLDERS = {
    "empty": ({}, "holds no training reviews"),
    "encoding": ({"train/pos/1.txt": b"caf\xe9"}, "train/pos/1.txt is not UTF-8"),
    "blank": ({"train/pos/1.txt": b"\n"}, "train/pos/1.txt is empty"),
    "big": ({"train/pos/1.txt": b"a" * 1_000_001}, "1.txt is over the limit of 1,000,000 bytes"),
    "folder": ({"train/pos/1.txt/a": b"a"}, "1.txt is not a plain file"),
    "one class": ({"train/pos/1.txt": b"good"}, "every train label is positive"),
}


@pytest.mark.parametrize(("members", "message"), BAD_FOLDERS.values(), ids=BAD_FOLDERS)
def test_a_bad_folder_is_named(tmp_path, members, message):
    with pytest.raises(DataError, match=message):
        imdb_reviews(write(tmp_path, members))


def test_an_unreadable_file_is_named(tmp_path, monkeypatch):
    def refuse(*args):
        raise PermissionError(13, "Permission denied")

    path = write(tmp_path, {"t.csv": table(5)}) / "t.csv"
    # File modes do not stop root, who runs the tests in containers.
    with monkeypatch.context() as patch:
        patch.setattr(type(path), "open", refuse)
        with pytest.raises(DataError, match=r"Could not read .*t.csv: Permission denied"):
            imdb_reviews(path)


def test_the_real_reviews(real_reviews):
    with gzip.open(real_reviews, "rt", encoding="utf-8", newline="") as file:
        expected = [(row["text"].strip(), int(row["label"])) for row in csv.DictReader(file)]
    train, test = pairs(imdb_reviews(real_reviews))
    assert (len(train), len(test)) == (20000, 5000)
    assert sorted(train + test) == sorted(expected)
    assert np.mean([label for _, label in test]) == pytest.approx(0.5, abs=0.03)
