"""Translates between our stacked arrays and Hugging Face's tensors, which are one to a layer and transposed."""

import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from flax import nnx
from safetensors import SafetensorError, safe_open

from experiments._hugging_face import WEIGHTS, WEIGHTS_INDEX, read_json
from experiments._llama import Llama
from experiments._llama_config import LlamaConfig

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
FLOAT_TYPES = ("BF16", "F16", "F32")


def _base_shapes(config: LlamaConfig) -> dict[str, tuple[int, ...]]:
    state = nnx.state(nnx.eval_shape(lambda: Llama(config, rngs=nnx.Rngs(0))))
    return {"/".join(map(str, path)): variable.shape for path, variable in nnx.to_flat_state(state)}


def _is_stacked(path: str) -> bool:
    return path.startswith("blocks/")


def _is_transposed(path: str) -> bool:
    return path.endswith("/kernel")


def _tensor_names(path: str, layers: int) -> list[str]:
    """Their names for our array: "blocks/mlp/up_proj/kernel" is "model.layers.0.mlp.up_proj.weight" and so on."""
    first, *inner, kind = path.split("/")
    suffix = ".".join([*inner, "bias" if kind == "bias" else "weight"])
    if _is_stacked(path):
        return [f"model.layers.{layer}.{suffix}" for layer in range(layers)]
    return [HEAD if first == "lm_head" else f"model.{first}.{suffix}"]


class PretrainedWeights(Mapping[str, np.ndarray]):
    """A folder's weights by our paths. Names, shapes and types are checked at once, and values read when asked for."""

    def __init__(self, folder: Path, config: LlamaConfig) -> None:
        self._folder, self._layers, self._shapes = folder, config.layers, _base_shapes(config)
        self._files: dict[str, Path] = {}
        found: dict[str, tuple[int, ...]] = {}
        for file in _weight_files(folder):
            found |= (shapes := _list_tensors(file))
            self._files |= dict.fromkeys(shapes, file)
        if config.tied and HEAD in found:
            self._require_equal_ends()
            del found[HEAD]
        self._require_match(found)

    def __len__(self) -> int:
        return len(self._shapes)

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __getitem__(self, path: str) -> np.ndarray:
        array = np.empty(self._shapes[path], np.float32)
        for part, name in zip(array if _is_stacked(path) else [array], _tensor_names(path, self._layers), strict=True):
            part[...] = self._read(name).T if _is_transposed(path) else self._read(name)
        return array

    def checksum(self) -> str:
        digest = hashlib.sha256()
        for path in sorted(set(self._files.values())):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def _read(self, name: str) -> np.ndarray:
        return _read_tensor(self._files[name], name)

    def _require_equal_ends(self) -> None:
        if EMBEDDING in self._files and not np.array_equal(self._read(EMBEDDING), self._read(HEAD)):
            raise ValueError(
                f"config.json ties {HEAD} to {EMBEDDING}, but {self._folder} has different values for them. "
                "Set tie_word_embeddings to false."
            )

    def _require_match(self, found: Mapping[str, tuple[int, ...]]) -> None:
        expected: dict[str, tuple[int, ...]] = {}
        for path, shape in self._shapes.items():
            own = shape[1:] if _is_stacked(path) else shape
            expected |= dict.fromkeys(_tensor_names(path, self._layers), own[::-1] if _is_transposed(path) else own)
        for name in [*expected, *found]:
            if name not in found:
                fault = f"{name} is missing"
            elif name not in expected:
                fault = f"the model has no place for {name}"
            elif found[name] != expected[name]:
                fault = f"{name} has the shape {list(found[name])}, not {list(expected[name])}"
            else:
                continue
            raise ValueError(
                f"The weights in {self._folder} do not fit its config.json: {fault}. Use the files of one model."
            )


def _weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    if not (index := folder / WEIGHTS_INDEX).exists():
        raise ValueError(
            f"{folder} has no {WEIGHTS} or {WEIGHTS_INDEX}. If its weights are in another format, load them with "
            "transformers and call save_pretrained."
        )
    if not isinstance(places := read_json(index).get("weight_map"), dict):
        raise ValueError(f"{index} has no weight_map. Save the model again, or fetch it again.")
    return [folder / name for name in sorted(set(map(str, places.values())))]


def _list_tensors(path: Path) -> dict[str, tuple[int, ...]]:
    try:
        with safe_open(path, "numpy") as file:
            names = file.keys()
            # Older files keep the rotary frequencies, which follow from the config.
            slices = {name: file.get_slice(name) for name in names if not name.endswith("rotary_emb.inv_freq")}
            found = {name: (tuple(each.get_shape()), each.get_dtype()) for name, each in slices.items()}
    except (SafetensorError, FileNotFoundError) as error:
        raise ValueError(f"{path} is missing or damaged: {error}. Save the model again, or fetch it again.") from error
    for name, (_, kind) in found.items():
        if kind not in FLOAT_TYPES:
            raise ValueError(f"{path} has {name} as {kind}. Use a model with weights in {', '.join(FLOAT_TYPES)}.")
    return {name: shape for name, (shape, _) in found.items()}


def _read_tensor(path: Path, name: str) -> np.ndarray:
    """The file is opened for each, since what has been read of an open one stays in memory."""
    with safe_open(path, "numpy") as file:
        return file.get_tensor(name)


def merged_tensors(exported: Path, config: LlamaConfig) -> Iterator[tuple[str, np.ndarray]]:
    """The tensors for a file that `Trainer.export` wrote, one at a time, with any adapter added to its kernel."""
    present = _list_tensors(exported)
    for path in _base_shapes(config):
        array = _read_tensor(exported, path)
        adapter = path.removesuffix("kernel") + "lora/lora_"
        if adapter + "a" in present:
            array = array + _read_tensor(exported, adapter + "a") @ _read_tensor(exported, adapter + "b")
        for part, name in zip(array if _is_stacked(path) else [array], _tensor_names(path, config.layers), strict=True):
            yield name, np.ascontiguousarray(part.T if _is_transposed(path) else part)
