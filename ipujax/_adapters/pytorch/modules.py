"""Reads a PyTorch module's tensors, and copies the module with others in their place."""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from types import CellType, FunctionType

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx

from ipujax._adapters.protocol import ModelLeaf
from ipujax._util.arrays import to_numpy

FROZEN_TAG = "frozen"


@cache
def numpy_type(dtype: torch.dtype) -> np.dtype:
    return jnp.dtype(str(dtype).removeprefix("torch."))


def jax_type(dtype: torch.dtype) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(numpy_type(dtype))


def as_tensor(array: jax.Array | np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    """A copy."""
    if dtype is torch.bfloat16:  # which PyTorch cannot take from NumPy
        return as_tensor(array, torch.float32).to(dtype)
    return torch.from_numpy(np.array(array, numpy_type(dtype)))


def paths_of(module: torch.nn.Module) -> dict[str, list[str]]:
    """For each parameter and buffer, under its first path, all the paths that reach it."""
    paths: dict[int, list[str]] = {}
    for named in (module.named_parameters, module.named_buffers):
        for path, tensor in named(remove_duplicate=False):
            paths.setdefault(id(tensor), []).append(path)
    return {own[0]: own for own in paths.values()}


def tensors_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Its parameters and buffers. A tied one appears once, under its first path."""
    return dict([*module.named_parameters(), *module.named_buffers()])


def as_variable(tensor: torch.Tensor) -> nnx.Variable:
    """The tensor as NNX filters see it."""
    shape = jax.ShapeDtypeStruct(tuple(tensor.shape), jax_type(tensor.dtype))
    if not isinstance(tensor, torch.nn.Parameter):
        return nnx.Variable(shape)
    return nnx.Param(shape) if tensor.requires_grad else nnx.Param(shape, tag=FROZEN_TAG)


def values_of(module: torch.nn.Module) -> dict[str, ModelLeaf]:
    """Views of its tensors. One on the meta device gives only its shape."""
    tensors = tensors_of(module) | _derived_buffers(module)
    return {name: as_variable(x).get_value() if x.is_meta else _as_array(name, x) for name, x in tensors.items()}


def named_arrays(module: torch.nn.Module) -> list[tuple[str, object, nnx.Variable]]:
    values = values_of(module)
    return [(name, values[name], as_variable(tensor)) for name, tensor in tensors_of(module).items()]


def _as_array(name: str, tensor: torch.Tensor) -> np.ndarray:
    array = to_numpy(tensor)
    if array.dtype.kind in "iu" and (array.astype(jax_type(tensor.dtype)) != array).any():
        raise ValueError(
            f"{name} has values that do not fit {jax_type(tensor.dtype)}, which JAX uses for {tensor.dtype}. Map them "
            "to a smaller range, or enable jax_enable_x64."
        )
    return array


def _derived_buffers(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The meta buffers that no file of weights has, such as rotary frequencies, if the module can compute them.

    A Hugging Face model can, as it does in `from_pretrained`. A buffer counts as computed if it comes out the same from
    zeros as from ones.
    """
    saved = module.state_dict(keep_vars=True)
    wanted = [name for name, buffer in module.named_buffers() if buffer.is_meta and name not in saved]

    def computed_from(start: int) -> dict[str, torch.Tensor]:
        def replacement(name: str, old: torch.Tensor) -> torch.Tensor:
            return torch.full(old.shape, start, dtype=old.dtype, device="cpu" if name in wanted else "meta")

        other = copy_with(module, replacement)
        for layer in other.modules():
            vars(layer).pop("_is_hf_initialized", None)  # or it would be passed over
        with torch.random.fork_rng(devices=[]):
            for layer in other.modules():
                getattr(layer, "initialize_weights", lambda: None)()
        return dict(other.named_buffers())

    if not wanted:
        return {}
    first, second = computed_from(0), computed_from(1)
    return {name: first[name] for name in wanted if not first[name].is_meta and torch.equal(first[name], second[name])}


def computed_attributes(module: torch.nn.Module) -> set[str]:
    """The paths of the plain tensors that are views of its parameters and buffers, or have a gradient to them."""
    storages = {tensor.untyped_storage() for tensor in tensors_of(module).values()}
    return {
        f"{path}.{name}".lstrip(".")
        for path, layer in module.named_modules()
        for name, value in vars(layer).items()
        if isinstance(value, torch.Tensor) and value.layout == torch.strided
        if not value.is_leaf or value.untyped_storage() in storages
    }


def copy_with(module: torch.nn.Module, replacement: Callable[[str, torch.Tensor], torch.Tensor]) -> torch.nn.Module:
    """An independent module with `replacement(name, old)` for each parameter and buffer. Ties stay."""
    copies: dict[int, object] = {}
    for layer in module.modules():  # deepcopy refuses a computed tensor, such as the one that weight_norm leaves
        computed = (value for value in vars(layer).values() if isinstance(value, torch.Tensor) and not value.is_leaf)
        copies |= {id(tensor): tensor.detach().clone() for tensor in computed}
    for name, old in tensors_of(module).items():
        new = replacement(name, old)
        copies[id(old)] = torch.nn.Parameter(new, old.requires_grad) if isinstance(old, torch.nn.Parameter) else new
    other = copy.deepcopy(module, copies)
    for layer in other.modules():
        for holder in (vars(layer), *(value for value in vars(layer).values() if isinstance(value, dict))):
            for key, value in holder.items():
                if isinstance(value, FunctionType) and value.__closure__:
                    holder[key] = _closed_over(value, copies)
    return other


def _closed_over(function: FunctionType, copies: Mapping[int, object]) -> FunctionType:
    """deepcopy shares functions, so a hook or a lambda that names `self` would go on using the original module."""
    cells = list(function.__closure__ or ())
    for index, cell in enumerate(cells):
        with suppress(KeyError, ValueError):  # it was not copied, or the cell is empty
            cells[index] = CellType(copies[id(cell.cell_contents)])
    other = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, tuple(cells))
    other.__kwdefaults__ = function.__kwdefaults__
    vars(other).update(vars(function))
    return other
