"""What a module returns, as a pytree that JAX can take apart."""

import dataclasses
from collections import namedtuple
from collections.abc import Iterable, Mapping
from typing import NoReturn, Self

import jax
import torch

_PLAIN = (torch.Tensor, bool, int, float, str, type(None))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Unavailable:
    """Stands for a result that is no tensor, such as a decoder's cache. Only using it is an error."""

    kind: str

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"The module returned a {self.kind}, which cannot pass to JAX, so it has no {name}. Have the module return "
            "the tensors that you need."
        )

    def _refuse_use(self, *_: object) -> NoReturn:
        raise TypeError(
            f"The module returned a {self.kind}, which cannot pass to JAX. Use it in a method of the module, and have "
            "that return the tensors that you need."
        )

    __call__ = __iter__ = __enter__ = __exit__ = _refuse_use


Absent = tuple[tuple[str, Unavailable | None], ...]


@jax.tree_util.register_pytree_with_keys_class
class ModuleOutput(dict[str, object]):
    """A Hugging Face output or a dataclass. It has its fields by key, by attribute and by position.

    A field with no value is an attribute but no key.
    """

    def __init__(self, fields: Iterable[tuple[str, object]] = (), absent: Absent = ()) -> None:
        super().__init__(fields)
        self._absent = absent

    def __getattr__(self, name: str) -> object:
        fields = dict(vars(self).get("_absent", ())) | self
        if name not in fields:
            raise AttributeError(f"The module's output has no {name}. It has {', '.join(self)}.")
        return fields[name]

    def __getitem__(self, key: str | int | slice) -> object:
        return super().__getitem__(key) if isinstance(key, str) else self.to_tuple()[key]

    def to_tuple(self) -> tuple[object, ...]:
        return tuple(self.values())

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, object]], tuple[tuple[str, ...], Absent]]:
        return [(jax.tree_util.DictKey(key), value) for key, value in self.items()], (tuple(self), self._absent)

    @classmethod
    def tree_unflatten(cls, form: tuple[tuple[str, ...], Absent], values: Iterable[object]) -> Self:
        return cls(zip(form[0], values, strict=True), form[1])


def as_pytree(result: object) -> object:
    if isinstance(result, _PLAIN):
        return result
    if type(result) is dict or (isinstance(result, Mapping) and not all(isinstance(key, str) for key in result)):
        return {key: as_pytree(value) for key, value in result.items()}
    if isinstance(result, Mapping) or dataclasses.is_dataclass(result):
        names = [field.name for field in dataclasses.fields(result)] if dataclasses.is_dataclass(result) else []
        given = {name: getattr(result, name) for name in names} | dict(result if isinstance(result, Mapping) else {})
        fields = {name: as_pytree(value) for name, value in given.items()}
        absent = {name: value for name, value in fields.items() if isinstance(value, Unavailable | None)}
        return ModuleOutput(((name, fields[name]) for name in fields if name not in absent), tuple(absent.items()))
    if isinstance(result, tuple) and hasattr(result, "__match_args__"):  # a named tuple, or one of torch.return_types
        kind = type(result) if hasattr(result, "_make") else namedtuple("Results", result.__match_args__)
        return kind._make(map(as_pytree, result))
    if isinstance(result, tuple | list):
        return (list if isinstance(result, list) else tuple)(map(as_pytree, result))
    return Unavailable(type(result).__name__)
