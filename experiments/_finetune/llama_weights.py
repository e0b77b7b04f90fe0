"""Translates between our stacked arrays and Hugging Face's tensors, which are one to a layer and transposed."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from safetensors import SafetensorError, safe_open

from experiments._finetune.hub import weight_files
from experiments._finetune.llama import Llama
from experiments._finetune.llama_config import LlamaConfig
from experiments._finetune.model import Lora

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
FLOAT_TYPES = {"BF16": jnp.bfloat16, "F16": np.float16, "F32": np.float32}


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
    """A folder's weights by our paths. Names, shapes and types are checked at once, and values read when asked for.

    Attributes:
        matrix_type: The narrowest type that holds all the matrices exactly.
    """

    def __init__(self, folder: Path, config: LlamaConfig) -> None:
        self._folder, self._layers, self._shapes = folder, config.layers, _base_shapes(config)
        self._files: dict[str, Path] = {}
        tensors: dict[str, jax.ShapeDtypeStruct] = {}
        for file in weight_files(folder):
            tensors |= (own := _list_tensors(file))
            self._files |= dict.fromkeys(own, file)
        found = {name: tensor.shape for name, tensor in tensors.items()}
        types = {tensor.dtype for tensor in tensors.values() if tensor.ndim == 2}
        self.matrix_type = types.pop() if len(types) == 1 else np.dtype(np.float32)
        if config.tied and HEAD in found:
            self._require_equal_ends()
            del found[HEAD]
        self._require_match(found)

    def __len__(self) -> int:
        return len(self._shapes)

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __getitem__(self, path: str) -> np.ndarray:
        is_matrix = path.endswith(("/kernel", "/embedding"))
        array = np.empty(self._shapes[path], self.matrix_type if is_matrix else np.float32)
        for part, name in zip(array if _is_stacked(path) else [array], _tensor_names(path, self._layers), strict=True):
            part[...] = self._read(name).T if _is_transposed(path) else self._read(name)
        return array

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


def _list_tensors(path: Path) -> dict[str, jax.ShapeDtypeStruct]:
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
    return {name: jax.ShapeDtypeStruct(shape, FLOAT_TYPES[kind]) for name, (shape, kind) in found.items()}


def _read_tensor(path: Path, name: str) -> np.ndarray:
    """The file is opened for each, since what has been read of an open one stays in memory."""
    with safe_open(path, "numpy") as file:
        return file.get_tensor(name)


def merged_tensors(
    base: Mapping[str, np.ndarray], exported: Path, config: LlamaConfig, lora: Lora | None
) -> Iterator[tuple[str, np.ndarray]]:
    """The float32 tensors, one at a time, for a file of the trainable weights. Adapters are added to the `base`."""
    for path in _base_shapes(config):
        array = _read_tensor(exported, path) if lora is None else base[path].astype(np.float32)
        if lora is not None and _is_stacked(path) and _is_transposed(path):
            array += lora.scale * np.matmul(*_adapter_of(exported, path))
        for part, name in zip(array if _is_stacked(path) else [array], _tensor_names(path, config.layers), strict=True):
            yield name, np.ascontiguousarray(part.T if _is_transposed(path) else part)


def adapter_tensors(exported: Path, config: LlamaConfig) -> Iterator[tuple[str, np.ndarray]]:
    """The adapters of such a file, under peft's names."""
    for path in _base_shapes(config):
        if _is_stacked(path) and _is_transposed(path):
            for half, stack in zip("AB", _adapter_of(exported, path), strict=True):
                for name, part in zip(_tensor_names(path, config.layers), stack, strict=True):
                    own = f"base_model.model.{name.removesuffix('weight')}lora_{half}.weight"
                    yield own, np.ascontiguousarray(part.T)


def _adapter_of(exported: Path, kernel: str) -> list[np.ndarray]:
    return [_read_tensor(exported, f"{kernel.removesuffix('kernel')}lora/lora_{half}") for half in "ab"]
