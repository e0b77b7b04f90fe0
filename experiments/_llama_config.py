"""What a Hugging Face `config.json` says of a Llama. An option that changes the function is honoured or refused."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

ARCHITECTURE = "LlamaForCausalLM"
# Options that are not implemented, with the values at which they change nothing. Null stands for the default.
HARMLESS_VALUES: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_dropout": (0,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "sliding_window": (),
    "attention_chunk_size": (),
    "per_layer_config": (),
    "quantization_config": (),
    "auto_map": (),  # the model brings code of its own
}


@dataclass(frozen=True)
class LlamaConfig:
    vocabulary: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    key_value_heads: int
    head_dim: int
    positions: int  # the longest text that the model was made for
    rotary_frequencies: tuple[float, ...]
    norm_epsilon: float
    attention_bias: bool
    mlp_bias: bool
    tied: bool
    padding_id: int | None


def parse_config(options: Mapping[str, object]) -> LlamaConfig:
    """Defaults are those of `transformers`, except that the sizes must be given."""
    options = _without_nulls(options)
    _require_llama(options)
    _refuse_unimplemented(options)
    vocabulary, width = _size(options, "vocab_size"), _size(options, "hidden_size")
    heads = _size(options, "num_attention_heads")
    key_value_heads, head_dim = _size(options, "num_key_value_heads", heads), _size(options, "head_dim", width // heads)
    if heads % key_value_heads:
        raise _invalid(options, "num_key_value_heads", f"a divisor of num_attention_heads, {heads}")
    if head_dim % 2:
        raise ValueError(f"config.json gives heads of size {head_dim}, but rotary positions need an even head_dim.")
    frequencies, positions = _rotary(options, head_dim)
    return LlamaConfig(
        vocabulary=vocabulary,
        width=width,
        mlp_width=_size(options, "intermediate_size"),
        layers=_size(options, "num_hidden_layers"),
        heads=heads,
        key_value_heads=key_value_heads,
        head_dim=head_dim,
        positions=positions,
        rotary_frequencies=tuple(frequencies.tolist()),
        norm_epsilon=_number(options, "rms_norm_eps", 1e-6),
        attention_bias=_flag(options, "attention_bias"),
        mlp_bias=_flag(options, "mlp_bias"),
        tied=_flag(options, "tie_word_embeddings"),
        padding_id=_padding_id(options, vocabulary),
    )


def parse_end_ids(options: Mapping[str, object]) -> list[int]:
    """The tokens that end a text, from `config.json` or `generation_config.json`."""
    given = options.get("eos_token_id")
    ids = [] if given is None else given if isinstance(given, list) else [given]
    if len(valid := [each for each in ids if type(each) is int and each >= 0]) < len(ids):
        raise ValueError(f"The model's eos_token_id is {json.dumps(given)}. Make it a token's id, or a list of them.")
    return valid


def _require_llama(options: Mapping[str, object]) -> None:
    kind, classes = options.get("model_type"), options.get("architectures") or []
    if kind != "llama" or classes not in ([], [ARCHITECTURE]):
        named = ", ".join(map(str, classes)) if isinstance(classes, list) else classes
        raise ValueError(
            f"The architecture {named or kind} (model_type {json.dumps(kind)}) is not supported. "
            f'Give --model a {ARCHITECTURE} (model_type "llama").'
        )


def _refuse_unimplemented(options: Mapping[str, object]) -> None:
    for name, harmless in HARMLESS_VALUES.items():
        if name in options and options[name] not in harmless:
            supported = f"with {name} {json.dumps(harmless[0])}" if harmless else f"without {name}"
            raise ValueError(
                f"config.json has {name} {json.dumps(options[name])}, which is not supported. Use a model {supported}."
            )


def _rotary(options: Mapping[str, object], head_dim: int) -> tuple[np.ndarray, int]:
    """The frequencies, and how many positions they are meant for.

    Older files have `rope_theta` and `rope_scaling`, and newer ones have both in `rope_parameters`.
    """
    spelling = "rope_scaling" if options.get("rope_scaling") else "rope_parameters"
    if not isinstance(given := options.get(spelling, {}), dict):
        raise _invalid(options, spelling, "an object")
    _refuse_unimplemented(rope := _without_nulls(given))
    theta = _number(rope if "rope_theta" in rope else options, "rope_theta", 10_000)
    frequencies = theta ** (-np.arange(0, head_dim, 2) / head_dim)
    positions = _size(options, "max_position_embeddings", 2048)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return frequencies, positions
    if kind == "linear":
        factor = _number(rope, "factor")
        return frequencies / factor, int(positions * factor)
    if kind == "llama3":
        return _slow_the_long_waves(frequencies, rope, positions), positions
    raise ValueError(
        f"config.json has {spelling} of type {json.dumps(kind)}, which is not supported. Use a model whose type is "
        '"default", "linear" or "llama3".'
    )


def _slow_the_long_waves(frequencies: np.ndarray, rope: Mapping[str, object], positions: int) -> np.ndarray:
    """Llama 3 slows the pairs that turned few times in its first context, keeps the fast ones, and blends the rest."""
    few, many = _number(rope, "low_freq_factor"), _number(rope, "high_freq_factor")
    if many < few:
        raise _invalid(rope, "high_freq_factor", f"at least low_freq_factor, {few}")
    turns = frequencies * _size(rope, "original_max_position_embeddings", positions) / (2 * math.pi)
    return frequencies * np.interp(turns, [few, many], [1 / _number(rope, "factor"), 1])


def _padding_id(options: Mapping[str, object], vocabulary: int) -> int | None:
    if (value := options.get("pad_token_id")) is None:
        return None
    if type(value) is not int or not -vocabulary <= value < vocabulary:
        raise _invalid(options, "pad_token_id", f"null or an id below vocab_size, {vocabulary}")
    return value % vocabulary


def _without_nulls(options: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in options.items() if value is not None}


def _size(options: Mapping[str, object], name: str, default: int | None = None) -> int:
    if type(value := options.get(name, default)) is not int or value < 1:
        raise _invalid(options, name, "a positive whole number")
    return value


def _number(options: Mapping[str, object], name: str, default: float | None = None) -> float:
    value = options.get(name, default)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise _invalid(options, name, "a positive number")
    return float(value)


def _flag(options: Mapping[str, object], name: str) -> bool:
    if not isinstance(value := options.get(name, False), bool):
        raise _invalid(options, name, "true or false")
    return value


def _invalid(options: Mapping[str, object], name: str, expected: str) -> ValueError:
    found = f"{name} {json.dumps(options[name])}" if name in options else f"no {name}"
    return ValueError(f"config.json has {found}. It must be {expected}.")
