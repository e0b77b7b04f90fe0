"""Fine-tunes any causal language model of `transformers`, through the PyTorch adapter, with peft's LoRA."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, cast

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

import ipujax
from experiments._common import needing
from experiments._finetune.hub import reading
from experiments._finetune.model import LanguageModel, Tuning, cross_entropy
from experiments._finetune.output import SHARD_BYTES
from experiments._finetune.rows import Tokens
from experiments._finetune.torch_probes import can_pack, ends_in_a_plain_head, require_causal

if TYPE_CHECKING:
    from peft import PeftModel


class SkippedHead(torch.nn.Module):
    """In the place of the last layer, so that the module gives the hidden states for its logits."""

    def __init__(self, weight: torch.nn.Parameter) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden


class TorchModel(LanguageModel):
    def __init__(self, folder: Path, config: PreTrainedConfig, tuning: Tuning) -> None:
        self._folder, self._config, self._tuning = folder, config, tuning
        # Activations have the weights' type here, and float16 ones would need a loss scale.
        is_narrow = tuning.keeps_16_bits and config.dtype in (torch.bfloat16, torch.float16)
        module = self._pretrained(torch.bfloat16 if is_narrow else torch.float32)
        if tuning.has_weights:
            require_causal(module)
        self.packs = tuning.has_weights and can_pack(module)
        self._skips_head = tuning.blockwise and ends_in_a_plain_head(module)
        if tuning.lora:
            self._with_adapters(module)
        if self._skips_head:
            module.set_output_embeddings(SkippedHead(module.get_output_embeddings().weight))
        names = {name for name, weight in module.named_parameters(remove_duplicate=False) if weight.requires_grad}
        self.trainable = nnx.All(nnx.Param, lambda path, _: ".".join(map(str, path)) in names)
        _make_exportable(module)
        self._module = module.train()

    def _pretrained(self, dtype: torch.dtype) -> PreTrainedModel:
        options = {"dtype": dtype, "trust_remote_code": False}
        if not self._tuning.has_weights:
            with torch.device("meta"):
                return AutoModelForCausalLM.from_config(deepcopy(self._config), **options)
        with reading(f"the weights in {self._folder}"):
            module, report = AutoModelForCausalLM.from_pretrained(self._folder, output_loading_info=True, **options)
        if missing := sorted(report["missing_keys"]):
            raise ValueError(
                f"The weights in {self._folder} do not fit its config.json: {missing[0]} is missing. Use the files of "
                "one model."
            )
        return module

    def _with_adapters(self, module: PreTrainedModel) -> "PeftModel":
        """Adds them in place."""
        with needing("finetune-torch", f"--lora for a {type(module).__name__}"):
            import peft

        assert self._tuning.lora is not None
        rank, alpha = self._tuning.lora
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self._tuning.seed)
            settings = peft.LoraConfig(
                r=rank, lora_alpha=alpha, target_modules=_adaptable(module), task_type="CAUSAL_LM"
            )
            return peft.get_peft_model(module, settings)

    def hand_over(self) -> torch.nn.Module:
        return vars(self).pop("_module")

    def load(self, trainer: ipujax.Trainer) -> None:
        """The module came with its weights."""

    def losses(self, model: Callable[..., object], tokens: Tokens, dropout_key: jax.Array | None) -> jax.Array:
        """PyTorch's dropout draws from the trainer's own stream."""
        outputs = _outputs(model, tokens.inputs, tokens.positions)
        if self._skips_head:
            return ipujax.nn.linear_cross_entropy(outputs, _kernel_of(model).astype(outputs.dtype), tokens.labels)
        return cross_entropy(outputs, tokens.labels)

    def is_matrix(self, path: str, weight: jax.Array) -> bool:
        return weight.ndim > 1 and not path.endswith("bias")

    def description(self) -> str:
        return self._config.to_json_string().replace(f'"{self._config.to_dict()["transformers_version"]}"', "")

    def continuation(self, trainer: ipujax.Trainer, prompt: np.ndarray, count: int) -> Iterator[int]:
        """With no cache: each token takes a pass over one padded row, so the pipeline compiles once."""

        def next_token(model: Callable[..., object], inputs: tuple[jax.Array, jax.Array]) -> jax.Array:
            last = jnp.take_along_axis(_outputs(model, inputs[0]), inputs[1][:, None, None], axis=1)[:, 0]
            return (last @ _kernel_of(model).astype(last.dtype) if self._skips_head else last).argmax(-1)

        ids = np.pad(prompt, (0, count))[None]
        for place in range(len(prompt), len(prompt) + count):
            ids[0, place] = trainer.predict((ids, np.array([place - 1], np.int32)), next_token).item()
            yield int(ids[0, place])

    def write_model(self, exported: Path, folder: Path) -> None:
        module = self._trained(exported)
        module = module.merge_and_unload() if self._tuning.lora else module
        vars(module.config).pop("auto_map", None)
        module.generation_config = type(module.generation_config)()  # the caller writes it, with no checks of style
        module.save_pretrained(folder, max_shard_size=SHARD_BYTES)

    def write_adapter(self, exported: Path, folder: Path, base: str) -> None:
        module = self._trained(exported)
        module.peft_config["default"].base_model_name_or_path = base
        module.save_pretrained(folder, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # a form, with nothing filled in

    def _trained(self, exported: Path) -> "PreTrainedModel | PeftModel":
        module = self._pretrained(torch.float32)
        whole = self._with_adapters(module) if self._tuning.lora else module
        unplaced = module.load_state_dict(load_file(exported), strict=False, assign=False).unexpected_keys
        assert not unplaced, unplaced
        return whole


def _adaptable(module: PreTrainedModel) -> list[str]:
    """The paths of the linear layers, but for the last one and routers."""
    layers, left_out = dict(module.named_modules()), {"router", "gate"}
    if any(path.endswith(".experts") for path in layers):  # peft would take these names for the experts' stacks too
        left_out |= {"gate_proj", "up_proj", "down_proj"}
    if any(path.endswith(".conv1d") for path in layers):  # peft refuses it, as Mamba's kernels would pass it by
        left_out.add("out_proj")
    return [
        path
        for path, layer in layers.items()
        if isinstance(layer, torch.nn.Linear | Conv1D) and layer is not module.get_output_embeddings()
        if path.rpartition(".")[2] not in left_out
    ]


def _make_exportable(module: PreTrainedModel) -> None:
    """Two things that the adapter refuses have plain equivalents."""
    for path, layer in list(module.named_modules()):
        if type(layer).__name__ == "BloomGelu":  # it has a backward pass of its own
            module.set_submodule(path, torch.nn.GELU("tanh"))
        if getattr(layer, "rope_type", None) == "dynamic":  # it changes only beyond the model's positions
            layer.rope_type = "default"


def _outputs(
    model: Callable[..., object], ids: jax.Array | np.ndarray, positions: jax.Array | np.ndarray | None = None
) -> jax.Array:
    """`transformers` keeps records apart by their positions, provided that it is given no mask and no cache."""
    more = {} if positions is None else {"position_ids": positions}
    return cast(PreTrainedModel, model)(input_ids=ids, use_cache=False, return_dict=True, **more).logits


def _kernel_of(model: Callable[..., object]) -> jax.Array:
    layers = cast(PreTrainedModel, model).modules()
    return cast(jax.Array, next(layer for layer in layers if isinstance(layer, SkippedHead)).weight.T)
