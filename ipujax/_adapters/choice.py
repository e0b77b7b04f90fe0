"""Tells what kind of model it is given. Nothing outside this package asks.

PyTorch and Keras are optional, so each one's adapter is imported only for a model of that library.
"""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, TypeGuard

import jax
from flax import errors, nnx
from flax.nnx.filterlib import Filter

from ipujax._adapters.keras_models.building import KerasMarks
from ipujax._adapters.nnx_modules import NnxAdapter
from ipujax._adapters.protocol import ModelAdapter
from ipujax._adapters.pytrees import PytreeAdapter, entries_of, modules_in
from ipujax._compiler.marks import mark_listeners
from ipujax._util.arrays import is_array
from ipujax._util.names import leaf_names

if TYPE_CHECKING:
    import keras
    import torch

mark_listeners.append(KerasMarks())


def adapter_for(model: object, trainable: Filter) -> ModelAdapter:
    if _is_keras_layer(model):  # on Keras's PyTorch backend, it is a PyTorch module too
        from ipujax._adapters.keras_models.adapter import KerasAdapter

        return KerasAdapter(model, trainable)
    if _is_torch_module(model):
        from ipujax._adapters.pytorch.adapter import TorchAdapter

        return TorchAdapter(model, trainable)
    if modules_in(model):
        return NnxAdapter(model, trainable)
    if not (adapter := PytreeAdapter(model, trainable)).names.flat:
        raise ValueError(
            f"This {type(model).__name__} gives no arrays, so there is nothing to train or run. Pass an NNX module, a "
            "pytree of arrays (for Linen, the result of init), or a function that returns one; or a PyTorch module or "
            "a Keras model. Weights in a file go into such a model with trainer.load."
        )
    return adapter


def brings_optimizer(model: object) -> bool:
    return _is_keras_layer(model) and getattr(model, "optimizer", None) is not None


def makes_model(model: object) -> TypeGuard[Callable[[], object]]:
    """Whether it is a function of no arguments. Models can be called too, but are NNX modules or pytrees."""
    if not callable(model) or isinstance(model, nnx.Module) or not jax.tree_util.all_leaves([model]):
        return False
    if _is_torch_module(model) or _is_keras_layer(model):
        return False
    try:
        inspect.signature(model).bind()
    except TypeError as error:
        raise _no_model(error) from None
    return True


@contextmanager
def making_with(function: Callable[[], object]) -> Iterator[None]:
    """Surrounds the call of a model's function. It may turn out to be a model that wants its inputs."""
    try:
        with nnx.use_eager_sharding(False):  # the layout places the arrays
            yield
    except (jax.errors.JAXTypeError, errors.TraceContextError) as error:
        raise ValueError(
            "The function that makes the model is traced, as by jax.jit, and that failed with the error above. Make "
            "the nnx.Rngs inside it and keep to JAX operations, or call it yourself and pass the model."
        ) from error
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        kinds = [own.kind for own in inspect.signature(function).parameters.values()]
        is_object = not (inspect.isroutine(function) or isinstance(function, type | partial))
        if inspect.Parameter.VAR_POSITIONAL in kinds or (kinds and is_object):
            raise _no_model(error) from error
        raise


def require_traceable(made: object) -> None:
    """For what a model's function has returned."""
    if _is_keras_layer(made):
        raise TypeError(
            "The function makes a Keras model, which cannot be made while it is traced. Call the function yourself, "
            "and pass the model."
        )
    if _is_torch_module(made):
        raise TypeError(
            "The function makes a PyTorch module, whose arrays cannot be made on JAX's devices. Pass the module "
            "itself. If it is too large for that, make it in `with torch.device('meta'):`, and fill it with load."
        )


def _no_model(cause: Exception) -> TypeError:
    return TypeError(
        f"model is neither an NNX module nor a pytree of arrays, and cannot be called without arguments to make one "
        f"({cause}). Pass a function such as `lambda: Net(nnx.Rngs(0))`. Or pass the weights as a pytree (for Linen, "
        "the result of init), and apply them in loss_fn."
    )


def arrays_in(model: object) -> list[tuple[str, object, nnx.Variable]] | None:
    """The path, the value and the kind of each array of any model. None for a mapping that may be read lazily."""
    if _is_keras_layer(model):
        from ipujax._adapters.keras_models.adapter import named_arrays as keras_arrays

        return keras_arrays(model)
    if _is_torch_module(model):
        from ipujax._adapters.pytorch.modules import named_arrays

        return named_arrays(model)
    tree = nnx.state(model) if modules_in(model) else model
    if isinstance(tree, Mapping) and not isinstance(tree, nnx.State):
        return None
    leaves = zip(leaf_names(tree), jax.tree.leaves(tree), entries_of(tree), strict=True)
    return [(name, leaf, own.variable) for name, leaf, own in leaves if is_array(leaf) or isinstance(tree, nnx.State)]


def is_keras_dataset(data: object) -> TypeGuard["keras.utils.PyDataset"]:
    return isinstance(data, getattr(getattr(sys.modules.get("keras"), "utils", None), "PyDataset", ()))


def one_pass(data: Iterable[object]) -> Iterable[object]:
    """A Keras data set expects to be told when a pass begins and ends, which is when most of them shuffle."""

    def told(dataset: "keras.utils.PyDataset") -> Iterator[object]:
        dataset.on_epoch_begin()
        yield from dataset
        dataset.on_epoch_end()

    return told(data) if is_keras_dataset(data) else data


def sparing_random_state(data: object) -> AbstractContextManager[None]:
    """Even a DataLoader that does not shuffle draws from PyTorch's global generator. This puts that back."""
    if not isinstance(data, getattr(sys.modules.get("torch.utils.data"), "DataLoader", ())):
        return nullcontext()
    return sys.modules["torch"].random.fork_rng(devices=[])


def _is_keras_layer(model: object) -> TypeGuard["keras.Layer"]:
    return isinstance(model, getattr(sys.modules.get("keras"), "Layer", ()))


def _is_torch_module(model: object) -> TypeGuard["torch.nn.Module"]:
    return isinstance(model, getattr(sys.modules.get("torch.nn"), "Module", ()))
