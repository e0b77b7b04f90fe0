"""Batching, data sets and a vocabulary. Everything here runs on the host, in NumPy."""

from ._batches import Batches
from ._errors import DataError
from ._fashion_mnist import fashion_mnist
from ._imdb import LabelledTexts, imdb_reviews
from ._vocabulary import Vocabulary

__all__ = ["Batches", "DataError", "LabelledTexts", "Vocabulary", "fashion_mnist", "imdb_reviews"]
