"""Finds a model's folder, on disk or on the Hugging Face Hub, and reads its settings and tokenizer."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

from experiments._llama_config import parse_end_ids

if TYPE_CHECKING:
    from tokenizers import Tokenizer

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
WEIGHTS, WEIGHTS_INDEX, SHARDS = "model.safetensors", "model.safetensors.index.json", "model-*.safetensors"
# Training does not change these.
COMPANIONS = (
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
)
MODEL_FILES = (CONFIG, WEIGHTS, WEIGHTS_INDEX, SHARDS, *COMPANIONS)


def fetch(model: str, patterns: tuple[str, ...] = MODEL_FILES) -> Path:
    """The folder that `model` is or, for a name on the Hub, the cached one with these files downloaded."""
    if model and (path := Path(os.path.expanduser(model))).is_dir():
        return path
    if not model or path.exists() or path.is_absolute() or model.startswith(".") or model.count("/") > 1:
        raise ValueError(f"--model {model} is no folder. Give one with a {CONFIG}, or a Hugging Face name.")
    try:
        from huggingface_hub import snapshot_download
    except ImportError as error:
        raise _missing("huggingface_hub", "Downloading a model") from error
    try:
        return Path(snapshot_download(model, allow_patterns=list(patterns)))
    except Exception as error:  # those of the client's HTTP library share no base with its own
        cause = " ".join(str(error).split())
        raise ValueError(
            f"--model {model} is no folder, and could not be downloaded from Hugging Face. Check the name and the "
            f"network, and for a gated model run `hf auth login`. The client said: {cause}"
        ) from error


def read_json(path: Path) -> dict[str, object]:
    if not path.is_file():
        raise ValueError(f"{path.parent} has no {path.name}. Give --model a folder that save_pretrained wrote.")
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}. Mend it, or fetch the model again.") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds no JSON object. Mend it, or fetch the model again.")
    return content


def read_end_ids(folder: Path) -> list[int]:
    """The tokens that end a text. The first is the model's own, and chat models add others for generating."""
    paths = [folder / name for name in (CONFIG, GENERATION_CONFIG) if (folder / name).exists()]
    return list(dict.fromkeys(each for path in paths for each in parse_end_ids(read_json(path))))


def read_tokenizer(folder: Path) -> "Tokenizer":
    try:
        from tokenizers import Tokenizer
    except ImportError as error:
        raise _missing("tokenizers", "Fine-tuning") from error
    if not (path := folder / TOKENIZER).is_file():
        raise ValueError(f"{folder} has no {TOKENIZER}. Write one there with the tokenizer's save_pretrained.")
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise ValueError(f"{path} is no tokenizer: {error}. Save it again, or fetch the model again.") from error
    # The file may keep these from its last use, and they would cut or pad the texts without a sign.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _missing(package: str, purpose: str) -> ValueError:
    return ValueError(f'{purpose} needs the {package} package. Install the finetune extra: pip install ".[finetune]"')
