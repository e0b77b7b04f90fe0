"""Lists of unlike arrays, flattened into one vector per element type so that devices can share buffers."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ipujax._util.arrays import is_key

Vectors = dict[str, jax.Array]


class Record:
    """The layout of a list of arrays. `sizes` gives the elements of each type."""

    def __init__(self, shapes: Iterable[jax.ShapeDtypeStruct]) -> None:
        self.shapes = list(shapes)
        self._plain = list(map(plain_shape, self.shapes))
        self._starts = []
        self.sizes: Counter[str] = Counter()
        for shape in self._plain:
            self._starts.append(self.sizes[shape.dtype.name])
            if shape.size:
                self.sizes[shape.dtype.name] += shape.size

    def _flat(self, values: Sequence[jax.Array]) -> list[tuple[str, int, jax.Array]]:
        return [
            (plain.dtype.name, start, jnp.ravel(as_plain(x, plain.dtype)))
            for x, plain, start in zip(values, self._plain, self._starts, strict=True)
            if plain.size
        ]

    def pack(self, values: Sequence[jax.Array], sizes: Counter[str] | None = None) -> Vectors:
        """New vectors, padded to `sizes`."""
        parts = defaultdict(list)
        for dtype, _, flat in self._flat(values):
            parts[dtype].append(flat)
        for dtype in parts:
            if sizes and sizes[dtype] > self.sizes[dtype]:
                parts[dtype].append(jnp.zeros(sizes[dtype] - self.sizes[dtype], dtype))
        return {dtype: jnp.concatenate(flat) for dtype, flat in parts.items()}

    def write(self, vectors: Vectors, values: Sequence[jax.Array], offsets: Mapping[str, jax.Array | int]) -> Vectors:
        vectors = dict(vectors)
        for dtype, start, flat in self._flat(values):
            vectors[dtype] = jax.lax.dynamic_update_slice(
                vectors[dtype], flat, [offsets[dtype] + start], allow_negative_indices=False
            )
        return vectors

    def read(self, vectors: Vectors, offsets: Mapping[str, jax.Array | int] | None = None) -> list[jax.Array]:
        values = []
        for shape, plain, start in zip(self.shapes, self._plain, self._starts, strict=True):
            if not plain.size:
                value = jnp.zeros_like(plain)
            else:
                dtype = plain.dtype.name
                first = [offsets[dtype] + start if offsets else start]
                flat = jax.lax.dynamic_slice(vectors[dtype], first, [plain.size], allow_negative_indices=False)
                value = flat.reshape(plain.shape)
            values.append(as_typed(value, shape))
        return values


def plain_shape(shape: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """Typed random keys travel as their raw data."""
    return jax.eval_shape(jax.random.key_data, shape) if is_key(shape) else shape


def as_plain(value: jax.Array, dtype: DTypeLike) -> jax.Array:
    return jax.random.key_data(value) if is_key(value) else jnp.asarray(value, dtype)


def as_typed(value: jax.Array, shape: jax.ShapeDtypeStruct) -> jax.Array:
    """The reverse of `as_plain`."""
    return jax.random.wrap_key_data(value, dtype=shape.dtype) if is_key(shape) else value


def largest(sizes: Iterable[Counter[str]]) -> Counter[str]:
    """Room for any one of them."""
    room: Counter[str] = Counter()
    for size in sizes:
        room |= size
    return room


def times(sizes: Counter[str], count: int) -> Counter[str]:
    return Counter({dtype: size * count for dtype, size in sizes.items()})


def zeros(sizes: Counter[str]) -> Vectors:
    return {dtype: jnp.zeros(size, dtype) for dtype, size in sizes.items()}


def size_in_bytes(sizes: Counter[str]) -> int:
    return sum(size * jnp.dtype(dtype).itemsize for dtype, size in sizes.items())
