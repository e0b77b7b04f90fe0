"""Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research, 2017), from its IDX files."""

import math
import os
import struct
from pathlib import Path

import numpy as np

from ._errors import DataError
from ._files import PathLike, cache_folder, damaged, download, environment_folder, existing_path, open_data

URL = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/"
SHA256 = {
    "train-images-idx3-ubyte.gz": "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
    "train-labels-idx1-ubyte.gz": "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
    "t10k-images-idx3-ubyte.gz": "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
    "t10k-labels-idx1-ubyte.gz": "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
}
DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")

Split = tuple[np.ndarray, np.ndarray]


def fashion_mnist(path: PathLike | None = None) -> tuple[Split, Split]:
    """Loads Fashion-MNIST.

    Args:
        path: The folder of the four IDX files. By default they are looked for in `$IPUJAX_DATA`, the
            user's cache and Debian's `dataset-fashion-mnist`, and else downloaded into the cache.

    Returns:
        `(train_images, train_labels), (test_images, test_labels)`: uint8 [n, 28, 28] and int32 [n].

    Raises:
        DataError: A file is missing, cut off or of another kind, or the download failed.

    Example:
        >>> (images, labels), _ = ipujax.data.fashion_mnist()
        >>> images.shape, labels.shape
        ((60000, 28, 28), (60000,))
    """
    folder = _default_folder() if path is None else existing_path(path)
    if not folder.is_dir():
        raise DataError(f"{folder} is a file. Give the folder that holds the four Fashion-MNIST files.")
    if missing := _missing(folder):
        raise DataError(f"{folder} lacks {', '.join(missing)}. {_advice()}")
    return _read_split(folder, "train"), _read_split(folder, "t10k")


def _advice() -> str:
    return (
        f"To get Fashion-MNIST, put {', '.join(SHA256)} from {URL} into a folder and give it as the data "
        "path or in IPUJAX_DATA. On Debian or Ubuntu, `apt-get install dataset-fashion-mnist` puts them in "
        f"{DEBIAN_FOLDER}, where they are found without a path."
    )


def _missing(folder: Path) -> list[str]:
    return [name for name in SHA256 if not os.path.isfile(folder / name)]


def _default_folder() -> Path:
    # $IPUJAX_DATA may be there for another data set, but part of this one is a mistake to report.
    if (folder := environment_folder()) and len(_missing(folder)) < len(SHA256):
        return folder
    cache = cache_folder()
    for folder in (cache, DEBIAN_FOLDER):
        if not _missing(folder):
            return folder
    for name in _missing(cache):
        download(URL + name, SHA256[name], cache / name, advice=_advice())
    return cache


def _read_split(folder: Path, prefix: str) -> Split:
    images_path = folder / f"{prefix}-images-idx3-ubyte.gz"
    labels_path = folder / f"{prefix}-labels-idx1-ubyte.gz"
    images = _read_idx(images_path, (28, 28), "28x28 images")
    labels = _read_idx(labels_path, (), "labels")
    if len(images) != len(labels):
        raise DataError(
            f"{images_path} has {len(images)} images but {labels_path} has {len(labels)} labels. "
            "Delete both and fetch them again."
        )
    if labels.max() > 9:
        raise DataError(
            f"{labels_path} holds the label {labels.max()}, but Fashion-MNIST's run from 0 to 9. "
            "Delete it and fetch it again."
        )
    return images, labels.astype(np.int32)


def _read_idx(path: Path, row_shape: tuple[int, ...], kind: str) -> np.ndarray:
    # Big-endian: two zero bytes, 8 for uint8, the rank, and then each dimension.
    rank = 1 + len(row_shape)
    header = struct.Struct(f">{1 + rank}I")
    with open_data(path) as file:
        start = file.read(header.size)
        if len(start) < header.size:
            raise damaged(path, "it ends inside its header")
        magic, rows, *found = header.unpack(start)
        if magic != 0x800 + rank or tuple(found) != row_shape or rows == 0:
            raise DataError(f"{path} is not an IDX file of {kind}. Delete it and fetch it again.")
        size = rows * math.prod(row_shape)
        content = bytearray()
        # In pieces, because a damaged header can promise terabytes.
        while len(content) <= size and (piece := file.read(1 << 20)):
            content += piece
    if len(content) != size:
        held = "more" if len(content) > size else f"{len(content):,}"
        raise damaged(path, f"its header promises {size:,} bytes, but it holds {held}")
    return np.frombuffer(content, np.uint8).reshape(rows, *row_shape)
