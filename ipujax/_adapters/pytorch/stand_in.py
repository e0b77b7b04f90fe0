"""The `model` that `loss_fn` is given for a PyTorch module."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import torch

from ipujax._adapters.protocol import NextKey
from ipujax._adapters.pytorch.exporting import Exporter, Request
from ipujax._util.arrays import to_numpy

_CHANGE_THE_MODULE = ("train", "eval", "to", "float", "half", "bfloat16", "requires_grad_", "zero_grad", "apply")


@dataclass
class LiveModule:
    """One run of `loss_fn`, which may call the module and its parts many times.

    Attributes:
        arrays: The present value of each parameter and buffer, under its first path.
        first_path: For every path of a tensor, its first.
    """

    exporter: Exporter
    arrays: dict[str, jax.Array]
    first_path: Mapping[str, str]
    training: bool
    next_key: NextKey
    mark: Callable[[jax.Array, str], jax.Array]

    def read(self, path: str) -> jax.Array:
        return self.mark(self.arrays[self.first_path[path]], path)

    def call(self, path: str, method: str, /, *args: object, **kwargs: object) -> object:
        leaves, tree = jax.tree.flatten((args, kwargs))
        leaves = [to_numpy(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        leaves = [jnp.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
        forms = (jax.ShapeDtypeStruct(x.shape, x.dtype) if isinstance(x, jax.Array) else x for x in leaves)
        exported = self.exporter.exported(Request(path, method, self.training, tree, tuple(forms)))
        arguments = [jax.lax.convert_element_type(x, x.dtype) for x in leaves if isinstance(x, jax.Array)]  # not weak
        outputs, buffers = exported.program.run(arguments, self.read, self.next_key)
        self.arrays |= buffers
        made = iter(outputs)
        return exported.tree.unflatten([next(made) if leaf is None else leaf for leaf in exported.leaves])


class StandIn:
    """Acts as one module of the model, with JAX arrays for tensors. Its parts and methods are reached as usual."""

    _live: LiveModule
    _path: str
    _module: torch.nn.Module

    def __init__(self, live: LiveModule, path: str = "") -> None:
        vars(self).update(_live=live, _path=path, _module=live.exporter.skeleton.get_submodule(path))

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._live.call(self._path, "__call__", *args, **kwargs)

    def __getattr__(self, name: str) -> object:
        if name in _CHANGE_THE_MODULE or (self._path, name) in self._live.exporter.assigned:
            self._refuse(name)
        if name == "training":
            return self._live.training and self._module.training
        if isinstance(inspect.getattr_static(self._module, name, None), property):
            is_computed = isinstance(getattr(self._module, name), torch.Tensor)  # as a parametrized weight is
            if is_computed:
                return self._live.call(self._path, name)
        member = getattr(self._module, name)
        return partial(self._live.call, self._path, name) if inspect.ismethod(member) else self._in_jax(member)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        self._refuse(name)

    def __getitem__(self, key: object) -> object:
        return self._in_jax(self._module[key])  # type: ignore[index]

    def __iter__(self) -> Iterator[object]:
        return map(self._in_jax, self._module)  # type: ignore[call-overload]

    def __len__(self) -> int:
        return len(self._module)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def named_parameters(self) -> Iterator[tuple[str, object]]:
        return ((name, self._in_jax(tensor)) for name, tensor in self._module.named_parameters())

    def named_buffers(self) -> Iterator[tuple[str, object]]:
        return ((name, self._in_jax(tensor)) for name, tensor in self._module.named_buffers())

    def parameters(self) -> Iterator[object]:
        return (array for _, array in self.named_parameters())

    def buffers(self) -> Iterator[object]:
        return (array for _, array in self.named_buffers())

    def _in_jax(self, member: object) -> object:
        skeleton = self._live.exporter.skeleton
        if isinstance(member, torch.nn.Module):
            path = next((path for path, layer in skeleton.named_modules() if layer is member), None)
            if path is None:
                raise TypeError(
                    f"loss_fn uses a {type(member).__name__} that is no part of the model, such as a slice of a "
                    "Sequential. Call its layers one by one, or give the model a method that does."
                )
            return StandIn(self._live, path)
        if isinstance(member, torch.Tensor):
            path = self._live.exporter.paths_by_id.get(id(member))
            return jnp.asarray(to_numpy(member)) if path is None else self._live.read(path)
        return member

    def _refuse(self, name: str) -> NoReturn:
        raise TypeError(
            f"loss_fn uses the module's {name}, but there it can only call the module and read its tensors and "
            "settings. Change the module before you build the Trainer, and have forward return what it computes. The "
            "trainer itself switches to eval mode for evaluate and predict."
        )
