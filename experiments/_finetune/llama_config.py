"""The sizes and options of our own Llama, and which of `transformers`' configurations it can stand for."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# Options that are not implemented, with the values at which they change nothing.
HARMLESS_VALUES: dict[str, tuple[object, ...]] = {
    "model_type": ("llama",),
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (None, 1),
    "is_causal": (None, True),
    "sliding_window": (None,),
    "attention_chunk_size": (None,),
    "per_layer_config": (None,),
}


@dataclass(frozen=True)
class LlamaConfig:
    """Checkpoints keep a checksum of its `repr`, so that must not change."""

    vocabulary: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    key_value_heads: int
    head_dim: int
    positions: int  # the longest text that the model was made for
    rotary_frequencies: tuple[float, ...]
    norm_epsilon: float = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tied: bool = False
    padding_id: int | None = None
    dropout: float = field(default=0.0, repr=False)  # of attention's weights


def rotary_frequencies(head_dim: int, theta: float = 10_000) -> tuple[float, ...]:
    return tuple((float(theta) ** (-np.arange(0, head_dim, 2) / head_dim)).tolist())


def as_own_llama(config: "PreTrainedConfig") -> LlamaConfig | None:
    """None for another architecture, and for a Llama with an option that ours lacks."""
    options = config.to_dict()
    rope = options.get("rope_parameters") or {}
    if any((options | rope).get(name) not in harmless for name, harmless in HARMLESS_VALUES.items()):
        return None
    if config.num_attention_heads % config.num_key_value_heads or config.head_dim % 2:
        raise ValueError(
            "config.json needs an even head_dim, and a num_key_value_heads that divides num_attention_heads. Mend it."
        )
    frequencies = np.array(rotary_frequencies(config.head_dim, rope["rope_theta"]))
    positions = config.max_position_embeddings
    if rope["rope_type"] == "linear":
        frequencies, positions = frequencies / rope["factor"], int(positions * rope["factor"])
    elif rope["rope_type"] == "llama3":
        # It slows the pairs that turned few times in its first context, keeps the fast ones, and blends the rest.
        turns = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
        frequencies *= np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / rope["factor"], 1])
    elif rope["rope_type"] not in ("default", "dynamic"):  # the second differs only beyond the model's positions
        return None
    return LlamaConfig(
        vocabulary=config.vocab_size,
        width=config.hidden_size,
        mlp_width=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        key_value_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        positions=positions,
        rotary_frequencies=tuple(frequencies.tolist()),
        norm_epsilon=float(config.rms_norm_eps),
        attention_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
        tied=config.tie_word_embeddings,
        padding_id=None if config.pad_token_id is None else config.pad_token_id % config.vocab_size,
        dropout=config.attention_dropout or 0.0,
    )
