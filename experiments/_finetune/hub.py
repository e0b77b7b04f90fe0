"""Finds a model's folder, on disk or on the Hugging Face Hub, and has `transformers` read its settings and tokenizer.

No code of the model's own is fetched or run.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from experiments._common import needing

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

VOCABULARIES = (TOKENIZER, "*.model", "vocab.json", "vocab.txt", "tekken.json")
TOKENIZER_FILES = (
    *VOCABULARIES,
    TOKENIZER_CONFIG,
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*",
)
SETTINGS = (CONFIG, GENERATION_CONFIG, *TOKENIZER_FILES)
SAFETENSORS = (WEIGHTS, WEIGHTS_INDEX, "model-*.safetensors", "model.safetensors-*.safetensors")
PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model-*.bin")


def fetch(model: str, patterns: tuple[str, ...]) -> Path:
    """The folder that `model` is or, for a name on the Hub, the cached one with these files downloaded."""
    if model and (path := Path(os.path.expanduser(model))).is_dir():
        return path
    if not model or path.exists() or path.is_absolute() or model.startswith(".") or model.count("/") > 1:
        raise ValueError(f"--model {model} is no folder. Give one with a {CONFIG}, or a Hugging Face name.")
    with needing("finetune", "Downloading a model"):
        from huggingface_hub import snapshot_download
    try:
        return Path(snapshot_download(model, allow_patterns=[*patterns, ADAPTER_CONFIG]))
    except Exception as error:  # those of the client's HTTP library share no base with its own
        raise ValueError(
            f"--model {model} is no folder, and could not be downloaded from Hugging Face. Check the name and the "
            f"network, and for a gated model run `hf auth login`. The client said: {_one_line(error)}"
        ) from error


def fetch_weights(model: str) -> None:
    """PyTorch's own files are fetched only if there are no others."""
    if not has_any(fetch(model, SAFETENSORS), SAFETENSORS) and not has_any(folder := fetch(model, PICKLES), PICKLES):
        raise ValueError(
            f"{folder} has no {WEIGHTS} or {PICKLES[0]}. If its weights are in another format, load them with "
            "transformers and call save_pretrained."
        )


def has_any(folder: Path, patterns: tuple[str, ...]) -> bool:
    return any(file for pattern in patterns for file in folder.glob(pattern))


def weight_files(folder: Path) -> list[Path]:
    whole, index, *_ = SAFETENSORS if has_any(folder, SAFETENSORS) else PICKLES
    if (folder / whole).exists():
        return [folder / whole]
    with reading(folder / index):
        return [folder / name for name in sorted(set(json.loads((folder / index).read_bytes())["weight_map"].values()))]


def checksum_of_weights(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in weight_files(folder):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def read_config(folder: Path) -> "PreTrainedConfig":
    """It refuses what cannot be trained as a causal language model."""
    if (folder / ADAPTER_CONFIG).exists():
        raise ValueError(
            f"{folder} has a peft adapter, {ADAPTER_CONFIG}. To start from it, merge it with peft's merge_and_unload "
            "and save that in a new folder. To start without it, give --model the base model alone."
        )
    if not (folder / CONFIG).is_file():
        raise ValueError(f"{folder} has no {CONFIG}. Give --model a folder that save_pretrained wrote.")
    with needing("finetune", "Fine-tuning"):
        from transformers import AutoConfig, PreTrainedConfig
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    with reading(folder / CONFIG):
        given = PreTrainedConfig.get_config_dict(folder)[0]
        kind, classes = given.get("model_type"), [name.lower() for name in given.get("architectures") or ()]
        own_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind)
    named = f"{', '.join(given.get('architectures') or ['model'])} (model_type {json.dumps(kind)})"
    if given.get("auto_map") and (own_class is None or classes not in ([], [own_class.lower()])):
        raise ValueError(
            f"The {named} needs code from its own repository, which is never run. Give --model one that "
            "transformers builds without trust_remote_code."
        )
    if own_class is None or given.get("is_encoder_decoder") or any(map(_has_another_head, classes)):
        raise ValueError(
            f"The {named} is no causal language model that this version of transformers builds. Give --model one "
            "that AutoModelForCausalLM loads, or upgrade transformers."
        )
    if given.get("quantization_config"):
        raise ValueError(f"{folder} has a quantization_config. Give --model the model that it was quantized from.")
    if given.get("auto_map"):
        print(f"The model's own code is not run: this is transformers' {own_class}.")
    with reading(folder / CONFIG):
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if "eos_token_id" not in given and config.get_text_config() is config:
        config.eos_token_id = None  # the class's default says nothing about this model's tokenizer
    return config


def _has_another_head(name: str) -> bool:
    return name.endswith(("classification", "questionanswering", "maskedlm"))


def read_generation_config(folder: Path, config: "PreTrainedConfig") -> "GenerationConfig":
    from transformers import GenerationConfig

    if not (folder / GENERATION_CONFIG).exists():
        return GenerationConfig.from_model_config(config)
    with reading(folder / GENERATION_CONFIG):
        return GenerationConfig.from_pretrained(folder)


def read_tokenizer(folder: Path, as_saved: bool = False) -> "PreTrainedTokenizerBase":
    """A tokenizer's class may rebuild it from its vocabulary. With `as_saved`, a `tokenizer.json` is taken as it is."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    if not has_any(folder, VOCABULARIES) and not (folder / TOKENIZER_CONFIG).exists():
        raise ValueError(f"{folder} has no {TOKENIZER}. Write one there with the tokenizer's save_pretrained.")
    # With no settings, transformers would guess the class from the model's.
    is_plain = (folder / TOKENIZER).exists() and (as_saved or not (folder / TOKENIZER_CONFIG).exists())
    classes = [PreTrainedTokenizerFast] if is_plain else [AutoTokenizer, PreTrainedTokenizerFast]
    ways = [partial(kind.from_pretrained, folder, trust_remote_code=False) for kind in classes]
    ways.append(partial(PreTrainedTokenizerFast, tokenizer_file=str(folder / TOKENIZER)))
    faults = []
    for read in ways if (folder / TOKENIZER).exists() else ways[:1]:
        try:
            with reading(f"the tokenizer in {folder}"):
                (tokenizer := read())("a")  # the first LLaMAs' settings fail only when they are used
                tokenizer.eos_token_id  # noqa: B018
            break
        except ValueError as error:
            faults.append(error)
    else:
        raise faults[0]
    if faults and not as_saved:
        print(f"{TOKENIZER} is taken as it is, since transformers cannot follow all of {TOKENIZER_CONFIG}.")
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) and not has_any(folder, VOCABULARIES):
        raise ValueError(f"{folder} has no {TOKENIZER}. Write one there with the tokenizer's save_pretrained.")
    return tokenizer


@contextmanager
def reading(what: Path | str) -> Iterator[None]:
    """Hugging Face's readers raise errors of many classes for a bad file."""
    try:
        yield
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise ValueError(f"Reading {what} needs the model's own code, which is never run. Use another.") from error
        raise ValueError(f"Could not read {what}. Mend it, or fetch the model again. {_one_line(error)}") from error


def _one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
