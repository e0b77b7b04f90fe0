"""The work that every rival does: the same starting weights, the same batch, the same optimizer. NumPy only."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import SupportsFloat

import numpy as np

Arrays = dict[str, np.ndarray]
Step = Callable[[], SupportsFloat]  # does one update, and returns its mean loss


@dataclass(frozen=True)
class Work:
    """Weights are named and laid out as in ipujax's models, which follow Keras.

    Attributes:
        model: The function that builds it, in each rival's module.
        flops: Of the matmuls and convolutions in one update, recomputation included.
        eps: That of Keras's Adam, or None for SGD.
        reduction: How the micro-batches' gradients combine.
        config: What a Llama's `config.json` would say.
    """

    model: str
    weights: Arrays
    inputs: np.ndarray
    targets: np.ndarray
    flops: float
    learning_rate: float
    eps: float | None = None
    micro_batches: int = 1
    reduction: str = "mean"
    dropout: float = 0.0
    checkpoints: int = 0
    half: bool = False
    config: Mapping[str, object] = field(default_factory=dict)


LOSS_SCALE = 256.0
PRETRAINED = "HuggingFaceTB/SmolLM2-135M"


def _weights(shapes: dict[str, tuple[int, ...]]) -> Arrays:
    random = np.random.default_rng(0)
    limits = {name: 0.05 if len(shape) == 1 else (2 / prod(shape[:-1])) ** 0.5 for name, shape in shapes.items()}
    return {name: random.uniform(-limits[name], limits[name], shape).astype("f4") for name, shape in shapes.items()}


def _lstm_shapes(features: int, hidden: int) -> dict[str, tuple[int, ...]]:
    return {
        "lstm/kernel": (features, 4 * hidden),
        "lstm/recurrent_kernel": (hidden, 4 * hidden),
        "lstm/bias": (4 * hidden,),
        "dense/kernel": (hidden, 1),
        "dense/bias": (1,),
    }


def lstm_split(steps: int = 2048) -> Work:
    """Random inputs, since the program's constant ones make subnormal gradients, which slow some rivals."""
    inputs = np.random.default_rng(1).standard_normal((64, steps, 512), "f4")
    # Two forward passes and a backward one, which needs no gradient for the inputs.
    flops = 2 * 64 * steps * 1024 * (3 * 512 + 4 * 256)
    targets = np.full((64, steps), 0.2, "f4")
    weights = _weights(_lstm_shapes(512, 256))
    return Work("lstm_split", weights, inputs, targets, flops, 1e-3, micro_batches=4, reduction="sum", checkpoints=7)


def imdb() -> Work:
    random = np.random.default_rng(1)
    ids, labels = random.integers(0, 20_000, (512, 80), "i4"), random.integers(0, 2, 512, "i4")
    weights = _weights({"embed/embedding": (20_000, 128), **_lstm_shapes(128, 128)})
    flops = 3 * 2 * 512 * 80 * 512 * 256
    return Work("imdb", weights, ids, labels, flops, 5e-3, 1e-7, micro_batches=16, reduction="sum", dropout=0.2)


def fashion_cnn(half: bool = False) -> Work:
    random = np.random.default_rng(1)
    images, labels = random.integers(0, 256, (32, 28, 28), "u1"), random.integers(0, 10, 32, "i4")
    shapes = {
        "conv1/kernel": (3, 3, 1, 32),
        "conv2/kernel": (3, 3, 32, 32),
        "dense/kernel": (28 * 28 * 32, 10),
        "dense/bias": (10,),
    }
    flops = 2 * 32 * 28 * 28 * 32 * (2 * 9 + 3 * 9 * 32 + 3 * 10)
    # At the program's rate of 0.01 one batch is soon learnt by heart, and the gradients vanish.
    return Work("fashion_cnn", _weights(shapes), images, labels, flops, 1e-6, 1e-4, half=half)


def blocks(micro_batches: int = 16, rows: int = 256, count: int = 8, width: int = 256) -> Work:
    """Residual blocks, `x + relu(x @ up + bias) @ down + bias`, under a squared error."""
    inner = 4 * width
    layers = {"up/kernel": (width, inner), "up/bias": (inner,), "down/kernel": (inner, width), "down/bias": (width,)}
    weights = _weights({f"layers/{i}/{name}": shape for i in range(count) for name, shape in layers.items()})
    inputs, targets = np.random.default_rng(1).standard_normal((2, micro_batches * rows, width), "f4")
    flops = 2 * len(inputs) * width * inner * (3 * 2 * count - 1)
    return Work("blocks", weights, inputs, targets, flops, 1e-3, micro_batches=micro_batches)


def transformer(reduction: str) -> Work:
    """Only ipujax runs it, so it needs no weights: they come from a seed."""
    ids = np.random.default_rng(1).integers(1, 2000, (32, 65), "i4")
    flops = 3 * 2 * 32 * 64 * 256 * (16 * (12 * 256 + 2 * 64) + 2000)
    return Work("transformer", {}, ids[:, :-1], ids[:, 1:], flops, 1e-4, 1e-7, micro_batches=8, reduction=reduction)


def finetune(layers: int = 4, vocabulary: int = 4096, tokens: int = 128) -> Work:
    """A Llama with SmolLM2-135M's widths and tied embedding, with every weight trained."""
    width, mlp_width, heads, key_value_heads = 576, 1536, 9, 3
    config = {
        "model_type": "llama",
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_value_heads,
        "rms_norm_eps": 1e-5,
        "rope_theta": 100_000,
        "tie_word_embeddings": True,
    }
    keys = key_value_heads * width // heads
    matrices = {
        "embed_tokens/embedding": (vocabulary, width),
        **{f"blocks/self_attn/{name}_proj/kernel": (layers, width, width) for name in "qo"},
        **{f"blocks/self_attn/{name}_proj/kernel": (layers, width, keys) for name in "kv"},
        **{f"blocks/mlp/{name}_proj/kernel": (layers, width, mlp_width) for name in ("gate", "up")},
        "blocks/mlp/down_proj/kernel": (layers, mlp_width, width),
    }
    norms = {f"blocks/{name}_layernorm/scale": np.ones((layers, width), "f4") for name in ("input", "post_attention")}
    weights = _weights(matrices) | norms | {"norm/scale": np.ones(width, "f4")}
    ids = np.random.default_rng(1).integers(0, vocabulary, (8, tokens + 1), "i4")
    flops = 3 * 2 * len(ids) * tokens * (sum(map(prod, matrices.values())) + 2 * layers * tokens * width)
    return Work("finetune", weights, ids[:, :-1], ids[:, 1:], flops, 5e-5, 1e-7, micro_batches=4, config=config)


def pretrained(tokens: int = 128) -> Work:
    """The weights are `PRETRAINED`'s. The module shifts the labels itself."""
    ids = np.random.default_rng(1).integers(0, 49_152, (8, tokens))
    flops = 3 * 2 * ids.size * (134_515_008 + 2 * 30 * tokens * 576)
    return Work("pretrained", {}, ids, ids, flops, 5e-5, 1e-7, micro_batches=4)


WORKS: dict[str, Callable[[], Work]] = {
    "lstm_split": lstm_split,
    "imdb": imdb,
    "fashion_float32": fashion_cnn,
    "fashion_mixed": lambda: fashion_cnn(half=True),
    "blocks": blocks,
    "finetune": finetune,
    "pretrained": pretrained,
    "small_step": lambda: blocks(micro_batches=1, rows=160, count=2),
    "tiny_blocks": lambda: blocks(rows=16, width=32),
    "medium_blocks": lambda: blocks(rows=32, width=128),
    "transformer_sum": lambda: transformer("sum"),
    "transformer_running_mean": lambda: transformer("running_mean"),
}
