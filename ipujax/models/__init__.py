"""The models of Graphcore's reference programs, and a small transformer."""

from ipujax.models._recurrent import SentimentLSTM, SplitLSTM
from ipujax.models._small import FashionCNN, TwinLinear, TwoDense
from ipujax.models._transformer import Transformer

__all__ = ["FashionCNN", "SentimentLSTM", "SplitLSTM", "Transformer", "TwinLinear", "TwoDense"]
