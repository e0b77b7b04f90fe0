"""One call of a module as a list of pure steps, which JAX can run."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import count, groupby
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.fx.node import map_aggregate

from ipujax._adapters.aten.rules import UnsupportedArguments, apply_rule
from ipujax._adapters.protocol import NextKey
from ipujax._adapters.pytorch.modules import jax_type
from ipujax._adapters.pytorch.origins import CallOrigin
from ipujax._compiler import marks


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor that never changes. It is known by its identity."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def like(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, jax_type(self.dtype))


class TensorStep(NamedTuple):
    """An ATen operation or a JAX function, with `Value`s for its tensors.

    Attributes:
        written: The arguments, by position or keyword, that the operation changes in place. The step gives their new
            values after its own results. None are left once the steps are decomposed.
    """

    operation: Callable[..., object]
    args: tuple[object, ...]
    kwargs: Mapping[str, object]
    results: Value | tuple[Value | None, ...]
    origin: CallOrigin
    stage: int | None = None
    written: tuple[int | str, ...] = ()

    @property
    def is_aten(self) -> bool:
        return hasattr(self.operation, "overloadpacket")

    @property
    def inputs(self) -> list[Value]:
        return values_in((self.args, self.kwargs))


def values_in(nest: object) -> list[Value]:
    found: list[Value] = []
    replace_values(nest, found.append)
    return found


def replace_values(nest: object, function: Callable[[Value], object]) -> tuple:
    return map_aggregate(nest, lambda leaf: function(leaf) if isinstance(leaf, Value) else leaf)


def needed_steps(steps: Sequence[TensorStep], outputs: Iterable[Value]) -> list[TensorStep]:
    wanted, kept = set(outputs), []
    for step in reversed(steps):
        if not wanted.isdisjoint(values_in(step.results)):
            kept.append(step)
            wanted.update(step.inputs)
    return kept[::-1]


@dataclass(frozen=True)
class ModuleProgram:
    """One call of a module, for one mode and one set of shapes. It has none of the module's values.

    Attributes:
        arguments: The arrays among the call's arguments.
        tensors: The path by which each parameter or buffer is read.
        buffers: The new value of each buffer that the call changes, by its path.
    """

    arguments: list[Value]
    tensors: dict[Value, str]
    constants: dict[Value, np.ndarray]
    steps: list[TensorStep]
    outputs: list[Value]
    buffers: dict[str, Value]

    def run(
        self, arguments: Sequence[jax.Array], read: Callable[[str], jax.Array], next_key: NextKey
    ) -> tuple[list[jax.Array], dict[str, jax.Array]]:
        """The outputs and the changed buffers."""
        arrays = dict(zip(self.arguments, arguments, strict=True))
        arrays |= {value: read(path) for value, path in self.tensors.items()}
        arrays |= {value: jnp.asarray(array, value.like.dtype) for value, array in self.constants.items()}
        keys = _keys_from(next_key)
        for stage, steps in groupby(self.steps, lambda step: step.stage):
            with nullcontext() if stage is None else marks.stage(stage):
                for step in steps:
                    run = partial(_run_step, step, arrays, keys)
                    step.origin.line.run(run) if step.origin.line else run()
        return [arrays[value] for value in self.outputs], {path: arrays[new] for path, new in self.buffers.items()}


def _keys_from(next_key: NextKey) -> NextKey:
    """All come from one key, so that a late stage need not count through the earlier ones' draws."""
    first: list[jax.Array] = []
    draws = count()

    def key() -> jax.Array:
        if not first:
            first.append(next_key())
        return jax.random.fold_in(first[0], next(draws))

    return key


def _run_step(step: TensorStep, arrays: dict[Value, jax.Array], next_key: NextKey) -> None:
    def for_jax(argument: object) -> object:
        if isinstance(argument, Value):
            return arrays[argument]
        if isinstance(argument, torch.dtype):
            return jax_type(argument)
        return None if isinstance(argument, torch.device | torch.layout | torch.memory_format) else argument

    args, kwargs = map_aggregate((step.args, step.kwargs), for_jax)
    if not step.is_aten:
        made = step.operation(*args, **kwargs)
    else:
        like = replace_values(step.results, lambda value: value.like)
        try:
            made = apply_rule(str(step.operation), args, kwargs, like, next_key)
        except UnsupportedArguments as error:
            raise step.origin.refusal(f"uses {step.operation} in a way that has no JAX rule", str(error)) from None
    results = step.results if isinstance(step.results, tuple) else [step.results]
    pairs = zip(results, cast(Sequence[jax.Array], made if results is step.results else [made]), strict=True)
    arrays.update((value, array) for value, array in pairs if value is not None)
