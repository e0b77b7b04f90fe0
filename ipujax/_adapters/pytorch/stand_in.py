"""The `model` that `loss_fn` is given for a PyTorch module."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import torch

from ipujax._adapters.protocol import NextKey
from ipujax._adapters.pytorch.exporting import Exporter, Request
from ipujax._util.arrays import to_numpy
from ipujax._util.key_orders import in_key_orders, key_orders_in

_CHANGE_THE_MODULE = ("train", "eval", "to", "float", "half", "bfloat16", "requires_grad_", "zero_grad", "apply")
_FIND_PARTS = ("get_submodule", "get_parameter", "get_buffer")
_LIST_PARTS = [prefix + kind for prefix in ("", "named_") for kind in ("parameters", "buffers", "modules", "children")]
_DICTS, _OF_DICTS = (torch.nn.ModuleDict, torch.nn.ParameterDict), ("keys", "values", "items")


@dataclass
class LiveModule:
    """One run of `loss_fn`, which may call the module and its parts many times.

    Attributes:
        arrays: The present value of each parameter and buffer, under its first path.
        first_path: For every path of a tensor, its first.
        assigned: The path of the module and the name of each attribute that a call has set so far.
    """

    exporter: Exporter
    arrays: dict[str, jax.Array]
    first_path: Mapping[str, str]
    training: bool
    next_key: NextKey
    mark: Callable[[jax.Array, str], jax.Array]
    assigned: set[tuple[str, str]] = field(default_factory=set)

    def read(self, path: str) -> jax.Array:
        if self.training and not torch.is_grad_enabled():
            raise ValueError(
                "loss_fn uses the module under torch.no_grad, which JAX does not follow. Pass the result through "
                "jax.lax.stop_gradient instead, or use no_grad inside the module's forward."
            )
        return self.mark(self.arrays[self.first_path[path]], path)

    def call(self, path: str, method: str, /, *args: object, **kwargs: object) -> object:
        leaves, tree = jax.tree.flatten((args, kwargs))
        leaves = [to_numpy(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        leaves = [jnp.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
        forms = (jax.ShapeDtypeStruct(x.shape, x.dtype) if isinstance(x, jax.Array) else x for x in leaves)
        request = Request(path, method, self.training, tree, key_orders_in((args, kwargs)), tuple(forms))
        exported = self.exporter.exported(request)
        self._refuse_lost_attributes(path, exported.assigned)
        self.assigned |= exported.assigned
        arguments = [jax.lax.convert_element_type(x, x.dtype) for x in leaves if isinstance(x, jax.Array)]  # not weak
        outputs, buffers = exported.program.run(arguments, self.read, self.next_key)
        self.arrays |= buffers
        made = iter(outputs)
        result = exported.tree.unflatten([next(made) if leaf is None else leaf for leaf in exported.leaves])
        return in_key_orders(result, exported.key_orders)

    def _refuse_lost_attributes(self, path: str, set_again: set[tuple[str, str]]) -> None:
        """Each call is exported from a fresh copy, so the module at `path` would not see what an earlier one set."""
        for owner, name in sorted(self.assigned - set_again):
            if not path or f"{owner}.".startswith(f"{path}."):
                raise TypeError(
                    f"One call in loss_fn sets {f'{owner}.{name}'.lstrip('.')}, and a later one would not see that. "
                    "Give the module one method that makes both calls, and call that."
                )


class StandIn:
    """Acts as one module of the model, with JAX arrays for tensors. Its parts and methods are reached as usual."""

    _live: LiveModule
    _path: str
    _module: torch.nn.Module

    def __init__(self, live: LiveModule, path: str = "") -> None:
        vars(self).update(_live=live, _path=path, _module=live.exporter.skeleton.get_submodule(path))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`."""
        return type(self._module)

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._live.call(self._path, "__call__", *args, **kwargs)

    def __getattr__(self, name: str) -> object:
        if name in _CHANGE_THE_MODULE or (self._path, name) in self._live.assigned:
            self._refuse(name)
        if name == "training":
            return self._live.training and self._module.training
        if isinstance(inspect.getattr_static(self._module, name, None), property):
            is_computed = isinstance(getattr(self._module, name), torch.Tensor)  # as a parametrized weight is
            if is_computed:
                return self._live.call(self._path, name)
        member = getattr(self._module, name)
        if name in _FIND_PARTS:
            return lambda *args, **kwargs: self._in_jax(member(*args, **kwargs))
        if name in _LIST_PARTS or (name in _OF_DICTS and isinstance(self._module, _DICTS)):
            return lambda *args, **kwargs: map(self._in_jax, member(*args, **kwargs))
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
        return tuple(map(self._in_jax, member)) if type(member) is tuple else member

    def _refuse(self, name: str) -> NoReturn:
        raise TypeError(
            f"loss_fn uses the module's {name}, but there it can only call the module and read its tensors and "
            "settings. Change the module before you build the Trainer, and have forward return what it computes. The "
            "trainer itself switches to eval mode for evaluate and predict."
        )
