"""The `ModelAdapter` for Keras."""

import weakref
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import cast

import jax
import keras
import optax
from flax import nnx
from flax.nnx.filterlib import Filter

from ipujax._adapters.keras_models import optimizers
from ipujax._adapters.keras_models.copies import keeping_names, with_values, without_values
from ipujax._adapters.keras_models.losses import CompiledLoss, require_usual_steps
from ipujax._adapters.keras_models.metrics import CompiledMetrics, rises
from ipujax._adapters.keras_models.paths import matching, named_layers, named_variables
from ipujax._adapters.keras_models.staging import apply_marks, set_mode
from ipujax._adapters.protocol import Entry, Leaf, ModelAdapter, ModelArrays, ModelLeaf, NextKey, Recipe, Result
from ipujax._util.names import first_few, keys_in, leaf_names

_BUILD_IT = "Call it on one batch first, as in model(x[:1]), or begin a Sequential model with keras.Input."
_IN_TENSORFLOW = (
    keras.layers.TextVectorization,
    keras.layers.StringLookup,
    keras.layers.IntegerLookup,
    keras.layers.Hashing,
    keras.layers.HashedCrossing,
)


class KerasAdapter(ModelAdapter):
    """Keeps a *template*: a copy of the model whose variables are empty, and whose optimizer is not built.

    Every model that it gives out or traces is a new copy of that, so nothing that Keras does to one lasts.
    """

    def __init__(self, model: keras.Model, trainable: Filter) -> None:
        _require_supported(model)
        self._original, optimizer = weakref.ref(model), getattr(model, "optimizer", None)
        self._originals = weakref.WeakValueDictionary({p: own.variable for p, own in named_variables(model).items()})
        self._template = without_values(model, [*model.variables, *optimizers.slots_of(optimizer)])
        optimizers.start_afresh(getattr(self._template, "optimizer", None))
        self._named, self._metrics, self._has_own_optimizer = named_variables(self._template), CompiledMetrics(), False
        named, selected = self._named, nnx.filterlib.to_predicate(trainable)
        shapes = {path: jax.ShapeDtypeStruct(own.variable.shape, own.variable.dtype) for path, own in named.items()}
        entries = {path: Entry(keys_in(path), own.as_nnx(shapes[path])) for path, own in named.items()}
        free = set(map(id, self._template.trainable_variables))
        self._trainable = {path for path, own in named.items() if id(own.variable) in free}
        tree = _nested([path for path in self._trainable if selected(*entries[path])])
        weights, self.weight_tree = leaf_names(tree), jax.tree.structure(tree)
        frozen = [path for path, own in named.items() if own.is_parameter and path not in weights]
        self.names = ModelArrays(weights, frozen, [path for path, own in named.items() if not own.is_parameter])
        self.shapes = ModelArrays(*([shapes[path] for path in group] for group in self.names))
        self.annotations = ModelArrays(*([((),) * shape.ndim for shape in group] for group in self.shapes))
        self.entries = [entries[path] for path in self.names.flat]
        self.aliases = {path: set(own.paths) for path, own in named.items() if len(own.paths) > 1}
        self.other_leaves, self.settings = (), self.settings_in(model)

    def arrays(self, model: object) -> ModelArrays[ModelLeaf]:
        if not isinstance(model, keras.Model):
            raise ValueError(f"Expected a model like the trainer's own, but got a {type(model).__name__}.")
        theirs = named_variables(model)
        if not (paths := matching(self._named, theirs)):
            different = first_few(sorted(self._named.keys() ^ theirs.keys()))
            raise ValueError(f"This model's variables differ from the trainer's: only one of them has {different}.")
        return ModelArrays(*([theirs[paths[path]].variable.value for path in group] for group in self.names))

    def settings_in(self, model: object) -> dict[str, str]:
        layers = ((path, layer) for path, layer in named_layers(model) if not isinstance(layer, keras.Model))
        return {
            path + name: repr(value)
            for path, layer in layers
            for name, value in vars(layer).items()
            if isinstance(value, int | float | str) and not name.startswith("_") and name not in ("name", "built")
        }

    def build(self, arrays: ModelArrays[jax.Array]) -> keras.Model:
        values = [array.astype(own.dtype) for array, own in zip(arrays.flat, self.shapes.flat, strict=True)]
        model = with_values(self._template, [self._named[path].variable for path in self.names.flat], values)
        for _, layer in named_layers(model):
            if isinstance(layer, keras.layers.Normalization):  # it computes with copies of its variables
                layer.finalize_state()
        return model

    @keeping_names()
    def call(
        self, function: Callable[[object], Result], arrays: ModelArrays[jax.Array], training: bool, next_key: NextKey
    ) -> tuple[Result, list[jax.Array]]:
        model = self.build(arrays)
        own = {path: each.variable for path, each in named_variables(model).items()}
        given = {path: variable.value for path, variable in own.items()}
        apply_marks(model)
        set_mode(model, training)
        # A layer's code may also reach a variable of the model that was passed in, by a global name.
        mapping = [(variable, given[path]) for path, variable in (*own.items(), *self._originals.items())]
        with keras.StatelessScope(mapping, collect_losses=True):
            given = {path: variable.value for path, variable in own.items()}
            result = function(model)
            assigned = {path: new for path, variable in own.items() if (new := variable.value) is not given[path]}
        if made := sorted(named_variables(model).keys() - own.keys()):
            raise ValueError(f"The model is not wholly built, as calling it made {first_few(made)}. {_BUILD_IT}")
        if training and (frozen := [p for p in self.names.frozen if p in assigned and p not in self._trainable]):
            raise ValueError(
                f"Calling the model assigns to {first_few(frozen)}, but a frozen weight never changes. Unfreeze its "
                "layer, and leave it out with Trainer(trainable=...)."
            )
        return result, [assigned.get(path, old) for path, old in zip(self.names.state, arrays.state, strict=True)]

    def may_train(self, trainable: Filter) -> list[bool]:
        pairs = zip(self.names.flat, self.selects(trainable), strict=True)
        return [is_chosen and path in self._trainable for path, is_chosen in pairs]

    def renamed(self, paths: Collection[str]) -> dict[str, str]:
        return matching(paths, self._named)

    def completed(self, recipe: Recipe) -> Recipe:
        model = cast(keras.Model, self._original())
        given = getattr(model, "optimizer", None) if recipe.optimizer is None else recipe.optimizer
        is_from_keras = (getattr(recipe.loss_fn, "__module__", None) or "").startswith("keras.")
        if is_from_keras or isinstance(recipe.loss_fn, keras.Loss | str):
            raise TypeError(
                "loss_fn is a function of (model, batch), but this is a Keras loss of targets and predictions. Give it "
                "to model.compile(loss=...), and leave loss_fn out."
            )
        if recipe.loss_fn is None and model.compiled:
            require_usual_steps(model)
            parts = 1 if recipe.reduction == "sum" else recipe.micro_batches
            recipe = recipe._replace(loss_fn=CompiledLoss(parts, self._metrics))
        if given is None:
            return recipe
        if recipe.loss_fn is None:
            raise ValueError("This Keras model is not compiled, so it has no loss. Compile it, or pass a loss_fn.")
        if recipe.precision.loss_scale is None:
            owners = [own for own in (given, getattr(model, "optimizer", None)) if isinstance(own, keras.Optimizer)]
            scale = next(filter(None, map(optimizers.loss_scale_of, owners)), None)
            recipe = recipe._replace(precision=replace(recipe.precision, loss_scale=scale))
        self._has_own_optimizer = recipe.optimizer is None and len(self.names.weights) == len(self._trainable)
        return recipe._replace(optimizer=self._as_optax(given))

    def _as_optax(self, optimizer: keras.Optimizer | optax.GradientTransformation) -> optax.GradientTransformation:
        trained = set(self.names.weights)
        weights = {path: own.variable for path, own in self._named.items() if path in trained}
        if not isinstance(optimizer, keras.Optimizer):
            return optimizers.constrained(optimizer, weights)
        optimizers.require_supported(optimizer, {path: self._originals[path] for path in weights})
        known = {id(self._originals[path]): own.variable for path, own in self._named.items()}
        template = without_values(optimizers.unscaled(optimizer), optimizers.slots_of(optimizer), known)
        optimizers.start_afresh(template)
        return optimizers.as_transformation(template, weights)

    def optimizer_state_in(self, model: object, optimizer: object) -> optax.OptState | None:
        own = getattr(model, "optimizer", None) if optimizer is None else optimizer
        if isinstance(own, keras.Optimizer) and optimizers.has_trained(inner := optimizers.unscaled(own)):
            return optimizers.state_of(inner)
        return None

    @keeping_names()
    def give_optimizer_state(self, model: object, state: Callable[[], optax.OptState]) -> None:
        if self._has_own_optimizer and isinstance(model, keras.Model):
            model.optimizer.build(model.trainable_variables)
            optimizers.set_state(optimizers.unscaled(model.optimizer), cast(optimizers.KerasOptimizerState, state()))

    def finished(self, figures: dict[str, Leaf]) -> dict[str, Leaf]:
        return cast(dict[str, Leaf], self._metrics.finished(figures))

    def rises(self, metric: str) -> bool:
        return rises(self._template, metric)


def named_arrays(model: keras.Model) -> list[tuple[str, object, nnx.Variable]]:
    _require_jax()
    return [(path, own.variable.value, own.as_nnx(own.variable.value)) for path, own in named_variables(model).items()]


def _nested(paths: list[str]) -> dict[str, object]:
    tree: dict[str, object] = {}
    for *layers, name in (path.split("/") for path in paths):
        node = tree
        for layer in layers:
            node = cast(dict[str, object], node.setdefault(layer, {}))
        node[name] = 0
    return tree


def _require_jax() -> None:
    if (backend := keras.config.backend()) != "jax":
        raise ValueError(
            f"Keras is using its {backend} backend, but ipujax needs the JAX one. Set KERAS_BACKEND=jax in the "
            "environment, or os.environ['KERAS_BACKEND'] = 'jax' before Keras is first imported."
        )


def _require_supported(model: keras.Layer) -> None:
    _require_jax()
    if keras.config.is_nnx_enabled() or keras.distribution.distribution() is not None:
        raise ValueError(
            "Keras's NNX mode or a keras.distribution is on, but a trainer keeps and places the variables itself. "
            "Unset KERAS_NNX_ENABLED, and use a Layout in place of set_distribution."
        )
    if not isinstance(model, keras.Model):
        raise TypeError(f"This {type(model).__name__} is a Keras layer, and no model. Put it in a keras.Sequential.")
    for path, layer in named_layers(model):
        if isinstance(layer, _IN_TENSORFLOW):
            raise ValueError(
                f"The layer {path.rstrip('/')} ({type(layer).__name__}) runs in TensorFlow, which JAX cannot compile. "
                "Apply it to the data beforehand, and give the trainer a model of the other layers."
            )
        if getattr(layer, "stateful", False):
            raise ValueError(
                f"The layer {path.rstrip('/')} is stateful, so it keeps a state for each row of a batch, but a trainer "
                "cuts batches up. Make it with stateful=False, and give it an initial_state from the batch."
            )
    if not model.built or not model.variables:
        raise ValueError(f"The Keras model {model.name} is not built, or has no weights. {_BUILD_IT}")
    for path, own in named_variables(model).items():
        if own.variable.overwrite_with_gradient:
            raise ValueError(
                f"The variable {path} is overwritten with its gradient, as in float8 training, which a mean over "
                "micro-batches would spoil. Use another dtype policy, such as 'mixed_bfloat16'."
            )
