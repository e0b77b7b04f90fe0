"""The adapter for `torch.nn.Module`."""

import copy
import warnings
from collections.abc import Callable

import jax
import torch
from flax import nnx
from flax.nnx.filterlib import Filter

from ipujax._adapters.protocol import Entry, Mark, ModelAdapter, ModelArrays, ModelLeaf, NextKey, Recipe, Result
from ipujax._adapters.pytorch import equivalents
from ipujax._adapters.pytorch.exporting import Exporter
from ipujax._adapters.pytorch.modules import (
    FROZEN_TAG,
    as_tensor,
    as_variable,
    copy_with,
    jax_type,
    numpy_type,
    paths_of,
    tensors_of,
    values_of,
)
from ipujax._adapters.pytorch.origins import CallOrigin, Line
from ipujax._adapters.pytorch.stand_in import LiveModule, StandIn
from ipujax._adapters.pytorch.watching import NO_HOOKS
from ipujax._util.names import first_few, keys_in


class TorchAdapter(ModelAdapter):
    """A module's parameters are its weights, and its buffers are its state. Its code runs only to be exported.

    The optimizer sees a dict like that of `named_parameters`. Dropout draws from the trainer's stream.
    """

    separator, skips_unused_weights, keeps_key_order = ".", True, True

    def __init__(self, module: torch.nn.Module, trainable: Filter) -> None:
        _refuse_unusable(module)
        self._exporter, self._trainable = Exporter(module), trainable
        self._hook_refusal = _first_gradient_hook(module)
        self._is_in_eval_mode = not any(layer.training for layer in module.modules())
        self._mark: Mark = lambda array, _: array
        self._saved = set(module.state_dict(keep_vars=True))
        variables = {name: as_variable(tensor) for name, tensor in tensors_of(module).items()}
        trains = nnx.filterlib.to_predicate(_unless_frozen(trainable))
        parameters = [name for name, variable in variables.items() if isinstance(variable, nnx.Param)]
        weights = {name: 0 for name in parameters if trains(keys_in(name, "."), variables[name])}
        frozen, state = [n for n in parameters if n not in weights], [n for n in variables if n not in set(parameters)]
        self.names, self.weight_tree = ModelArrays(sorted(weights), frozen, state), jax.tree.structure(weights)
        self.shapes = ModelArrays(*([variables[name].get_value() for name in own] for own in self.names))
        self.annotations = ModelArrays(*([((),) * shape.ndim for shape in own] for own in self.shapes))
        self.entries = [Entry(keys_in(name, "."), variables[name]) for name in self.names.flat]
        self.aliases = {name: set(paths) for name, paths in paths_of(module).items()}
        self.other_leaves, self.settings = self._saved.difference(*self.aliases.values()), self.settings_in(module)

    def arrays(self, model: object) -> ModelArrays[ModelLeaf]:
        if not isinstance(model, torch.nn.Module):
            raise ValueError(f"Expected a model like the trainer's own, but got a {type(model).__name__}.")
        values = values_of(model)
        if different := sorted(values.keys() ^ set(self.names.flat)):
            raise ValueError(f"This module differs from the trainer's: only one of them has {first_few(different)}.")
        return ModelArrays(*([values[name] for name in own] for own in self.names))

    def settings_in(self, model: object) -> dict[str, str]:
        assert isinstance(model, torch.nn.Module)
        return {
            f"{path}.{name}".lstrip("."): repr(value)
            for path, layer in model.named_modules()
            for name, value in vars(layer).items()
            if isinstance(value, int | float | str) and name != "training" and not name.startswith("_")
        }

    def build(self, arrays: ModelArrays[jax.Array]) -> torch.nn.Module:
        """On the CPU, and in the module's own types, since PyTorch cannot run a mixture."""
        values = dict(zip(self.names.flat, arrays.flat, strict=True))
        return copy_with(self._exporter.skeleton, lambda name, old: as_tensor(values[name], old.dtype))

    def call(
        self, function: Callable[[object], Result], arrays: ModelArrays[jax.Array], training: bool, next_key: NextKey
    ) -> tuple[Result, list[jax.Array]]:
        if training:
            self._check_before_training()
        values = dict(zip(self.names.flat, arrays.flat, strict=True))
        first_path = {path: name for name, paths in self.aliases.items() for path in paths}
        live = LiveModule(self._exporter, values, first_path, training, next_key, self._mark)
        try:
            with torch.inference_mode(False), torch.enable_grad():  # so that a no_grad inside it shows
                result = function(StandIn(live))
        except (TypeError, AttributeError) as error:
            equivalents.explain_use_of_torch(error)
            raise
        return result, [live.arrays[name] for name in self.names.state]

    def _check_before_training(self) -> None:
        if self._hook_refusal:
            raise ValueError(self._hook_refusal)
        if self._is_in_eval_mode:
            self._is_in_eval_mode = False
            warnings.warn(
                "The module is in eval mode, as from_pretrained leaves it, so it trains with no dropout and its "
                "running statistics stay as they are. Call module.train() before you build the Trainer.",
                stacklevel=2,
            )

    def untied(self, mark: Mark) -> ModelAdapter:
        other = copy.copy(self)
        other._mark = mark
        return other

    def may_train(self, trainable: Filter) -> list[bool]:
        return self.selects(_unless_frozen(trainable))

    def exported_as(self, name: str) -> list[str]:
        return sorted(self.aliases[name] & self._saved)

    def completed(self, recipe: Recipe) -> Recipe:
        equivalents.refuse_torch_loss(recipe.loss_fn)
        equivalents.refuse_torch_optimizer(recipe.optimizer)
        if (
            recipe.optimizer is not None
            and not self.names.weights
            and any(self.selects(nnx.All(nnx.Param, self._trainable)))
        ):
            raise ValueError(
                "There is nothing to train: all the parameters that trainable= selects have requires_grad=False. Call "
                "requires_grad_() on some before you build the Trainer."
            )
        return recipe


def _unless_frozen(trainable: Filter) -> Filter:
    return nnx.All(nnx.Param, nnx.Not(FROZEN_TAG), trainable)


def _refuse_unusable(module: torch.nn.Module) -> None:
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in module.modules()):
        raise TypeError("The module has parts in TorchScript, which cannot be exported. Pass the Python module.")
    owners: dict[int, str] = {}
    for name, tensor in tensors_of(module).items():
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name} belongs to a lazy layer and has no shape yet. Call the module once on a batch.")
        if tensor.layout != torch.strided or tensor.is_quantized:
            raise ValueError(f"{name} is sparse or quantized. Make it an ordinary tensor, with to_dense or dequantize.")
        if (
            isinstance(tensor, torch.nn.Parameter)
            and jax_type(tensor.dtype) != numpy_type(tensor.dtype)
            and tensor.is_floating_point()
        ):
            raise ValueError(
                f"{name} is {tensor.dtype}, for which JAX would use {jax_type(tensor.dtype)}. Call module.float(), or "
                "enable jax_enable_x64."
            )
        if tensor.numel() and not tensor.is_meta and (other := owners.setdefault(tensor.data_ptr(), name)) != name:
            raise ValueError(
                f"{other} and {name} are different tensors that share their memory, and would drift apart. To tie "
                "them, assign the Parameter itself, as in a.weight = b.weight. Otherwise clone one."
            )


def _first_gradient_hook(module: torch.nn.Module) -> str | None:
    """The refusal of it. PyTorch has no public way to list hooks."""
    for path, layer in module.named_modules():
        holders = [layer._backward_hooks, layer._backward_pre_hooks]
        for parameter in layer.parameters(recurse=False):
            holders += [parameter._backward_hooks, parameter._post_accumulate_grad_hooks]
        for hook in (hook for holder in holders if holder for hook in holder.values()):
            code = getattr(getattr(hook, "hook", hook), "__code__", None)
            line = code and Line(code.co_filename, code.co_firstlineno, code.co_name)
            origin = CallOrigin(path, type(layer).__name__, line)
            return str(origin.refusal("has a gradient hook, which would never run", NO_HOOKS))
    return None
