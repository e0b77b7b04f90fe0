"""Writes a trained Llama as a folder that `transformers` loads, and never over files that it did not write."""

import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import jax
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

import ipujax
from experiments._hugging_face import (
    COMPANIONS,
    CONFIG,
    MODEL_FILES,
    TOKENIZER_CONFIG,
    WEIGHTS,
    WEIGHTS_INDEX,
    read_json,
)
from experiments._llama_config import ARCHITECTURE, parse_config
from experiments._llama_weights import merged_tensors

# It lists an export's files, so that the next export can tell them from the user's own.
RECEIPT = "ipujax-export.json"
# A shard is held in memory while it is written.
SHARD_BYTES = 2_000_000_000


def check_destination(out: Path, source: Path) -> None:
    """Raises unless `write_model` could write there. It leaves nothing behind."""
    if out.resolve() == source.resolve():
        raise ValueError(f"--out {out} is the folder of --model, whose weights would be lost. Choose another.")
    nearest = next(path for path in (out, *out.absolute().parents) if path.exists() or path.is_symlink())
    if not nearest.is_dir():
        raise ValueError(f"--out needs a folder, but {nearest} is a file or a broken link. Choose another.")
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise OSError(f"Cannot write to --out {out}: {error.strerror}. Choose another folder.") from error
    _earlier_export(out)


def write_model(trainer: ipujax.Trainer, source: Path, out: Path) -> None:
    """Every process calls it, and the first writes. An earlier export stays until all the new files are whole."""
    if jax.process_index() != 0:
        trainer.export(out / WEIGHTS)  # only to hand over its arrays
        return
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=out) as name:
        staging, stacked = Path(name), Path(name, "stacked.safetensors")
        trainer.export(stacked)
        options = read_json(source / CONFIG)
        _write_weights(staging, merged_tensors(stacked, parse_config(options)))
        stacked.unlink()
        _write_settings(staging, source, options)
        for file in staging.glob("*.safetensors"):
            shutil.copymode(staging / CONFIG, file)  # safetensors makes them private, whatever the umask
        files = list(staging.iterdir())
        _write_json(staging / RECEIPT, {file.name: _stamp(file) for file in files})
        for file in _earlier_export(out):
            file.unlink()
        for file in [staging / RECEIPT, *files]:
            file.replace(out / file.name)


def _earlier_export(out: Path) -> list[Path]:
    """The model's files that are in `out`. It raises if one is not as an export left it."""
    receipt = read_json(out / RECEIPT) if (out / RECEIPT).exists() else {}
    files = [file for pattern in MODEL_FILES for file in out.glob(pattern)]
    for file in files:
        if receipt.get(file.name) != _stamp(file):
            raise ValueError(
                f"--out would replace {file}, which this program did not write or which has changed since. "
                "Choose another folder, or move that file away."
            )
    return files


def _stamp(file: Path) -> dict[str, int]:
    status = file.lstat()
    return {"bytes": status.st_size, "modified_ns": status.st_mtime_ns}


def _write_weights(folder: Path, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
    shards: dict[Path, list[str]] = {}
    total = 0
    for shard in _in_shards(tensors):
        path = folder / f"shard-{len(shards)}"
        try:
            save_file(shard, path, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(
                f"Could not write to {folder.parent}: {error}. Make room, or choose another --out."
            ) from error
        shards[path], total = list(shard), total + sum(tensor.nbytes for tensor in shard.values())
        shard.clear()  # before the next one is read
    if len(shards) == 1:
        path.rename(folder / WEIGHTS)
        return
    places: dict[str, str] = {}
    for number, (path, names) in enumerate(shards.items(), 1):
        places |= dict.fromkeys(names, path.rename(folder / f"model-{number:05}-of-{len(shards):05}.safetensors").name)
    _write_json(folder / WEIGHTS_INDEX, {"metadata": {"total_size": total}, "weight_map": places})


def _in_shards(tensors: Iterable[tuple[str, np.ndarray]]) -> Iterator[dict[str, np.ndarray]]:
    shard: dict[str, np.ndarray] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name], size = tensor, size + tensor.nbytes
    yield shard


def _write_settings(folder: Path, source: Path, options: Mapping[str, object]) -> None:
    # Loaded in the base model's 16 bits, the weights would lose much of a short training.
    types = {name: "float32" for name in ("dtype", "torch_dtype") if name in options}
    _write_json(folder / CONFIG, {**options, **types, "architectures": [ARCHITECTURE]})
    for name in COMPANIONS:
        if (source / name).is_file():
            shutil.copyfile(source / name, folder / name)
    if not (folder / TOKENIZER_CONFIG).exists():  # transformers would take it for Llama's own kind of tokenizer
        _write_json(folder / TOKENIZER_CONFIG, {"tokenizer_class": "PreTrainedTokenizerFast"})


def _write_json(path: Path, content: Mapping[str, object]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
