"""Batching, data sets and a vocabulary. Everything here runs on the host, in NumPy."""

from ._batches import Batches, BatchIterator
from ._errors import DataError
from ._fashion_mnist import fashion_mnist
from ._imdb import LabelledTexts, imdb_reviews
from ._text import read_text
from ._vocabulary import Vocabulary

__all__ = [
    "BatchIterator",
    "Batches",
    "DataError",
    "LabelledTexts",
    "Vocabulary",
    "fashion_mnist",
    "imdb_reviews",
    "read_text",
]
