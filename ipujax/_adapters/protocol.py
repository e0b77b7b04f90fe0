"""What the rest of ipujax may ask of a model."""

from collections.abc import Callable, Collection, Mapping
from typing import Generic, NamedTuple, Protocol, TypeVar

import jax
import numpy as np
from flax import nnx
from flax.nnx.filterlib import Filter
from flax.typing import PathParts

from ipujax._util.arrays import MeshAxes

Leaf = TypeVar("Leaf")
Result = TypeVar("Result")
Mark = Callable[[jax.Array, str], jax.Array]
ModelLeaf = jax.Array | np.ndarray | jax.ShapeDtypeStruct


class ModelArrays(NamedTuple, Generic[Leaf]):
    """A model's arrays, or one fact about each of them. Typed random keys appear as their raw data."""

    weights: list[Leaf]
    frozen: list[Leaf]
    state: list[Leaf]

    @property
    def flat(self) -> list[Leaf]:
        return [*self.weights, *self.frozen, *self.state]


class Entry(NamedTuple):
    """An array as an NNX filter sees it."""

    keys: PathParts
    variable: nnx.Variable


class ModelAdapter(Protocol):
    """Stands between one model and the engine, which knows only flat lists of named arrays.

    It has the model's structure but none of its values. It takes a model of that structure apart, puts one together
    from arrays, and makes a call of it a pure function. So a new kind of model needs an adapter, and nothing else.

    Attributes:
        names: The path of each array, such as "blocks/2/kernel".
        shapes: Each array's, in the model's own types.
        annotations: How each asks to be split over a mesh.
        entries: Each as filters see it, in the order of `names.flat`.
        aliases: For a path, all the paths that reach the same array. Those of untied arrays may be left out.
        other_leaves: The paths at which the model has something other than an array, and a source may have too.
        settings: As `settings_in` gives them.
        weight_tree: The structure in which the optimizer sees the weights.
    """

    names: ModelArrays[str]
    shapes: ModelArrays[jax.ShapeDtypeStruct]
    annotations: ModelArrays[MeshAxes]
    entries: list[Entry]
    aliases: Mapping[str, set[str]]
    other_leaves: Collection[str]
    settings: Mapping[str, str]
    weight_tree: jax.tree_util.PyTreeDef

    def arrays(self, model: object) -> ModelArrays[ModelLeaf]:
        """The arrays of a model with this structure, where they lie."""

    def settings_in(self, model: object) -> dict[str, str]:
        """Its values that are no arrays, such as a dropout rate, as text by their path."""

    def build(self, arrays: ModelArrays[jax.Array]) -> object:
        """An independent model with these arrays."""

    def call(
        self, function: Callable[[object], Result], arrays: ModelArrays[jax.Array], training: bool
    ) -> tuple[Result, list[jax.Array]]:
        """`function(model)`, in training or eval mode, and the state that it leaves. It is meant to be traced."""

    def untied(self, mark: Mark) -> "ModelAdapter":
        """One whose models have `mark(array, path)` at each path, so that a trace shows which of tied paths is read."""

    def selects(self, chosen: Filter) -> list[bool]:
        """Whether an NNX filter takes each array, in the order of `names.flat`."""
        predicate = nnx.filterlib.to_predicate(chosen)
        return [bool(predicate(*entry)) for entry in self.entries]
