"""What the rest of ipujax may ask of a model."""

from collections.abc import Callable, Collection, Mapping
from typing import Generic, NamedTuple, Protocol, TypeVar

import jax
import numpy as np
import optax
from flax import nnx
from flax.nnx.filterlib import Filter
from flax.typing import PathParts

from ipujax._compiler.precision import Precision
from ipujax._util.arrays import MeshAxes

Leaf = TypeVar("Leaf")
Result = TypeVar("Result")
Mark = Callable[[jax.Array, str], jax.Array]
NextKey = Callable[[], jax.Array]  # gives a fresh key from the trainer's own stream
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


class Recipe(NamedTuple):
    """The arguments of `Trainer` that a model may bring with it, and the two that its loss must allow for."""

    loss_fn: Callable[..., object] | None
    optimizer: optax.GradientTransformation | None
    precision: Precision
    micro_batches: int = 1
    reduction: str = "running_mean"


class ModelAdapter(Protocol):
    """Stands between one model and the engine, which knows only flat lists of named arrays.

    It has the model's structure but none of its values. It takes a model of that structure apart, puts one together
    from arrays, and makes a call of it a pure function. So a new kind of model needs an adapter, and nothing else.
    The members that have a default are for what only some libraries do.

    Attributes:
        names: The path of each array, such as "blocks/2/kernel".
        shapes: Each array's, in the model's own types.
        annotations: How each asks to be split over a mesh.
        entries: Each as filters see it, in the order of `names.flat`.
        aliases: For a path, all the paths that reach the same array. Those of untied arrays may be left out.
        other_leaves: The paths at which the model has something other than an array, and a source may have too.
        settings: As `settings_in` gives them.
        weight_tree: The structure in which the optimizer sees the weights.
        separator: What joins the parts of a path.
        skips_unused_weights: Whether an update leaves alone a weight that the loss has no gradient for.
        keeps_key_order: Whether a batch's dicts reach the loss in their own order, rather than sorted as in JAX.
    """

    names: ModelArrays[str]
    shapes: ModelArrays[jax.ShapeDtypeStruct]
    annotations: ModelArrays[MeshAxes]
    entries: list[Entry]
    aliases: Mapping[str, set[str]]
    other_leaves: Collection[str]
    settings: Mapping[str, str]
    weight_tree: jax.tree_util.PyTreeDef
    separator: str = "/"
    skips_unused_weights: bool = False
    keeps_key_order: bool = False

    def arrays(self, model: object) -> ModelArrays[ModelLeaf]:
        """The arrays of a model with this structure, where they lie."""

    def settings_in(self, model: object) -> dict[str, str]:
        """Its values that are no arrays, such as a dropout rate, as text by their path."""

    def build(self, arrays: ModelArrays[jax.Array]) -> object:
        """An independent model with these arrays."""

    def call(
        self, function: Callable[[object], Result], arrays: ModelArrays[jax.Array], training: bool, next_key: NextKey
    ) -> tuple[Result, list[jax.Array]]:
        """`function(model)`, in training or eval mode, and the state that it leaves. It is meant to be traced."""

    def untied(self, mark: Mark) -> "ModelAdapter":
        """One whose models have `mark(array, path)` at each path, so that a trace shows which of tied paths is read."""
        return self

    def selects(self, chosen: Filter) -> list[bool]:
        """Whether an NNX filter takes each array, in the order of `names.flat`."""
        predicate = nnx.filterlib.to_predicate(chosen)
        return [bool(predicate(*entry)) for entry in self.entries]

    def may_train(self, trainable: Filter) -> list[bool]:
        """As `selects`, but without the weights that the model itself has frozen."""
        return self.selects(trainable)

    def exported_as(self, name: str) -> list[str]:
        """The keys under which a file of weights has that array."""
        return [name]

    def renamed(self, paths: Collection[str]) -> dict[str, str]:
        """Its own path for each of these, if they are the whole model's under other automatic names."""
        return {}

    def completed(self, recipe: Recipe) -> Recipe:
        """What the user gave, checked against the model, and with the model's own in place of what is missing."""
        return recipe

    def optimizer_state_in(self, model: object, optimizer: object) -> optax.OptState | None:
        """The state to go on from, if the optimizer that was given, or else the model's own, has trained already."""
        return None

    def give_optimizer_state(self, model: object, state: Callable[[], optax.OptState]) -> None:
        """For a model from `build`, if the optimizer is a part of it."""
        return

    def rises(self, metric: str) -> bool:
        """Whether the model's own metric of that name is known to be better when it is higher."""
        return False

    def finished(self, figures: dict[str, Leaf]) -> dict[str, Leaf]:
        """The figures of an update, an epoch or an evaluation, with the model's own metrics made from their totals."""
        return figures
