"""Fine-tunes our own Llama, which needs no PyTorch."""

import json
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, cast

import jax
import numpy as np
from flax import nnx
from safetensors.numpy import save_file

import ipujax
from experiments._finetune.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, WEIGHTS, WEIGHTS_INDEX
from experiments._finetune.llama import Cache, Llama, empty_cache
from experiments._finetune.llama_config import LlamaConfig
from experiments._finetune.llama_weights import PretrainedWeights, adapter_tensors, merged_tensors
from experiments._finetune.model import LanguageModel, Tuning, cross_entropy
from experiments._finetune.output import SHARD_BYTES
from experiments._finetune.rows import Tokens

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


class OwnModel(LanguageModel):
    def __init__(self, folder: Path, given: "PreTrainedConfig", config: LlamaConfig, tuning: Tuning) -> None:
        self._given, self._config, self._tuning = given, config, tuning
        self._weights = PretrainedWeights(folder, config) if tuning.has_weights else None
        self.packs, self.trainable = True, nnx.LoRAParam if tuning.lora else nnx.Param

    def hand_over(self) -> Llama:
        stored = self._weights.matrix_type if self._weights else self._given.to_dict().get("dtype") or "float32"
        matrix_type = stored if self._tuning.keeps_16_bits else np.float32
        return nnx.eval_shape(lambda: Llama(self._config, self._tuning.lora, matrix_type, rngs=nnx.Rngs(0)))

    def load(self, trainer: ipujax.Trainer) -> None:
        def new_adapters() -> nnx.State:
            return nnx.state(Llama(self._config, self._tuning.lora, rngs=nnx.Rngs(self._tuning.seed)), nnx.LoRAParam)

        trainer.load(self._weights)
        if self._tuning.lora:
            trainer.load(jax.jit(new_adapters)())  # under `jit` the other weights are never computed

    def losses(self, model: Callable[..., object], tokens: Tokens, dropout_key: jax.Array | None) -> jax.Array:
        llama, (inputs, labels, positions) = cast(Llama, model), cast(tuple[jax.Array, ...], tokens)
        hidden = llama.hidden(inputs, positions, dropout_key if self._config.dropout else None)
        if self._tuning.blockwise:
            return ipujax.nn.linear_cross_entropy(hidden, llama.output_kernel().astype(hidden.dtype), labels)
        return cross_entropy(llama.logits(hidden), labels)

    def is_matrix(self, path: str, weight: jax.Array) -> bool:
        return weight.ndim == 2 + path.startswith("blocks/")

    def description(self) -> str:
        return repr(self._config)

    def continuation(self, trainer: ipujax.Trainer, prompt: np.ndarray, count: int) -> Iterator[int]:
        """With a key-value cache. The pipeline compiles twice: for the prompt, and for one token."""
        ids, positions = prompt[None], np.arange(len(prompt), dtype=np.int32)[None]
        cache = empty_cache(self._config, 1, len(prompt) + count)
        for _ in range(count):
            ids, cache = trainer.predict((ids, positions, cache), _next_token)
            positions = positions[:, -1:] + 1
            yield ids.item()

    def write_model(self, exported: Path, folder: Path) -> None:
        assert self._weights is not None
        _write_shards(folder, merged_tensors(self._weights, exported, self._config, self._tuning.lora))
        config = deepcopy(self._given)
        config.update({"dtype": "float32", "architectures": ["LlamaForCausalLM"]})
        vars(config).pop("auto_map", None)
        config.to_json_file(folder / "config.json")

    def write_adapter(self, exported: Path, folder: Path, base: str) -> None:
        lora = self._tuning.lora
        assert lora is not None
        tensors = dict(adapter_tensors(exported, self._config))
        save_file(tensors, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})
        settings = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base,
            "r": lora.rank,
            "lora_alpha": lora.alpha,
            "target_modules": sorted({name.split(".")[-3] for name in tensors}),
        }
        (folder / ADAPTER_CONFIG).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")


def _next_token(model: Llama, inputs: tuple[jax.Array, jax.Array, Cache]) -> tuple[jax.Array, Cache]:
    logits, cache = model.extend(*inputs)
    return logits.argmax(-1, keepdims=True), cache


def _write_shards(folder: Path, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
    shards: dict[Path, list[str]] = {}
    total = 0
    for shard in _in_shards(tensors):
        save_file(shard, path := folder / f"shard-{len(shards)}", metadata={"format": "pt"})
        shards[path], total = list(shard), total + sum(tensor.nbytes for tensor in shard.values())
        shard.clear()  # before the next one is read
    if len(shards) == 1:
        path.rename(folder / WEIGHTS)
        return
    places: dict[str, str] = {}
    for number, (path, names) in enumerate(shards.items(), 1):
        places |= dict.fromkeys(names, path.rename(folder / f"model-{number:05}-of-{len(shards):05}.safetensors").name)
    index = {"metadata": {"total_size": total}, "weight_map": places}
    (folder / WEIGHTS_INDEX).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")


def _in_shards(tensors: Iterable[tuple[str, np.ndarray]]) -> Iterator[dict[str, np.ndarray]]:
    shard: dict[str, np.ndarray] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name], size = tensor, size + tensor.nbytes
    yield shard
