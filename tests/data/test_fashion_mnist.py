import gzip
import hashlib
import shutil

import numpy as np
import pytest

from ipujax.data import DataError, _fashion_mnist, fashion_mnist

IMAGES, LABELS = "train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.astype("u1").tobytes()


def arrays(seed=0):
    rng = np.random.default_rng(seed)
    return [(rng.integers(0, 256, (n, 28, 28), np.uint8), rng.integers(0, 10, n, np.int32)) for n in (5, 3)]


def files(seed=0):
    found = {}
    for prefix, (images, labels) in zip(("train", "t10k"), arrays(seed), strict=True):
        found[f"{prefix}-images-idx3-ubyte.gz"] = gzip.compress(idx(images), mtime=0)
        found[f"{prefix}-labels-idx1-ubyte.gz"] = gzip.compress(idx(labels), mtime=0)
    return found


def write(folder, seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files(seed).items():
        (folder / name).write_bytes(content)
    return folder


def check(loaded, seed=0):
    for split, expected in zip(loaded, arrays(seed), strict=True):
        for got, wanted in zip(split, expected, strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)
            assert got.flags.writeable


@pytest.fixture
def online(server, monkeypatch):
    server.files = files()
    sums = {name: hashlib.sha256(content).hexdigest() for name, content in files().items()}
    monkeypatch.setattr(_fashion_mnist, "SHA256", sums)
    return server


def test_sources_are_tried_in_order(tmp_path, cache, online, monkeypatch):
    folders = [tmp_path / "environment", cache, tmp_path / "debian"]
    for seed, folder in enumerate(folders, 1):
        write(folder, seed)
    monkeypatch.setenv("IPUJAX_DATA", str(folders[0]))
    check(fashion_mnist(str(write(tmp_path / "given", 9))), 9)
    for seed, folder in enumerate(folders, 1):
        check(fashion_mnist(), seed)
        shutil.rmtree(folder)
        folder.mkdir()
    assert not online.requested
    check(fashion_mnist())
    check(fashion_mnist())
    assert sorted(online.requested) == sorted(files())


@pytest.mark.parametrize("fault", ["cut off", "wrong"])
def test_a_broken_download_is_not_kept_and_can_be_retried(online, cache, fault):
    if fault == "cut off":
        online.cut_off.add(LABELS)
    else:
        online.files[LABELS] = b"<html>Sign in</html>"
    message = f"Could not download .*{LABELS}" if fault == "cut off" else f"{LABELS} has the wrong checksum"
    with pytest.raises(DataError, match=message):
        fashion_mnist()
    assert [path.name for path in cache.iterdir()] == [IMAGES]
    online.files, online.cut_off = files(), set()
    check(fashion_mnist())
    assert online.requested.count(IMAGES) == 1


def test_with_no_source_the_message_says_how_to_get_it():
    with pytest.raises(DataError, match=r"(?s)404.*IPUJAX_DATA.*apt-get install dataset-fashion-mnist"):
        fashion_mnist()


def test_a_cache_that_cannot_be_written_is_named(online, cache):
    cache.parent.write_text("a file")
    with pytest.raises(DataError, match=r"Could not download .* to .*ipujax"):
        fashion_mnist()


def test_a_chosen_source_never_falls_back(tmp_path, cache, monkeypatch):
    write(cache)
    partial = write(tmp_path / "partial")
    (partial / LABELS).unlink()
    for path, message in [
        (partial, f"partial lacks {LABELS}"),
        (tmp_path / "typo", "typo does not exist"),
        (partial / IMAGES, "is a file. Give the folder"),
        ("", "path is empty"),
    ]:
        with pytest.raises(DataError, match=message):
            fashion_mnist(path)
    for path, message in [(partial, f"partial lacks {LABELS}"), (tmp_path / "typo", "is not a folder")]:
        monkeypatch.setenv("IPUJAX_DATA", str(path))
        with pytest.raises(DataError, match=message):
            fashion_mnist()


BAD_FILES = {
    "cut off": (IMAGES, files()[IMAGES][:-100], "is cut off or damaged"),
    "bad checksum": (IMAGES, files()[IMAGES][:-8] + bytes(8), "is cut off or damaged .CRC"),
    "empty": (IMAGES, b"", "ends inside its header"),
    "web page": (IMAGES, b"<html>Please sign in</html>", "not an IDX file of 28x28 images"),
    "other size": (IMAGES, idx(np.ones((5, 32, 32))), "not an IDX file of 28x28 images"),
    "swapped": (LABELS, files()[IMAGES], "not an IDX file of labels"),
    "short": (LABELS, idx(np.ones(5))[:-1], "promises 5 bytes, but it holds 4"),
    "long": (LABELS, idx(np.ones(5)) + b"\1", "promises 5 bytes, but it holds more"),
    "huge": (IMAGES, np.array([0x803, 2**32 - 1, 28, 28], ">u4").tobytes(), "but it holds 0"),
    "other split": (LABELS, idx(np.ones(3)), "has 3 labels"),
    "other classes": (LABELS, idx(np.full(5, 10)), "holds the label 10"),
}


@pytest.mark.parametrize(("name", "content", "message"), BAD_FILES.values(), ids=BAD_FILES)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    (write(tmp_path) / name).write_bytes(content)
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        fashion_mnist(tmp_path)


def test_the_real_data(real_fashion):
    (train_images, train_labels), (test_images, test_labels) = fashion_mnist(real_fashion)
    assert (train_images.shape, test_images.shape) == ((60000, 28, 28), (10000, 28, 28))
    assert np.bincount(train_labels).tolist() == [6000] * 10
    assert np.bincount(test_labels).tolist() == [1000] * 10
    assert train_images.mean() / 255 == pytest.approx(0.2860, abs=1e-4)
