"""Prepares a copy of a Keras model to be traced: it gets a mode, and the marks that were noted at its building."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial, wraps

import keras
from keras.src.ops.node import Node

from ipujax._adapters.keras_models.building import CHECKPOINT_NOTE, STAGE_NOTE, StageNote
from ipujax._adapters.keras_models.paths import layers_in, named_layers
from ipujax._compiler.marks import checkpoint, stage


def set_mode(model: keras.Model, training: bool | None) -> None:
    """What `training` is in a call of the model, or of any of its layers, that does not say."""

    def context_of(layer: keras.Layer) -> object:
        context = type(layer)._get_call_context(layer)
        if context.entry_layer is layer and context.get_value("training") is None:
            context.set_value("training", training)
        return context

    for _, layer in named_layers(model):
        vars(layer)["_get_call_context"] = partial(context_of, layer)


def apply_marks(model: keras.Model) -> None:
    """A call in a graph goes in the stage where it was made. A layer without such a call goes where it was made."""
    layers = {id(layer): layer for _, layer in named_layers(model)}
    nodes = {id(layer): _nodes_of(layer) for layer in layers.values()}
    placed = {id(node.operation) for own in nodes.values() for node in own if _note(node)}
    for layer in layers.values():
        # The parts of a layer that was made whole in one block go with it, as it may be called in several stages.
        whole = None if layer is model else _stage_of(layer)
        is_whole = all(_stage_of(node) in (None, whole) for node in nodes[id(layer)])
        for node in nodes[id(layer)]:
            kept = [hasattr(tensor, CHECKPOINT_NOTE) for tensor in node.outputs]
            node.operation = partial(_marked, node.operation, None if is_whole else _note(node), kept)
        for inner in layers_in(layer):
            if _stage_of(inner) not in (None, whole) and id(inner) not in placed:
                placed.add(id(inner))
                marked = partial(_marked, inner.call, _note(inner), [])
                vars(inner)["call"] = wraps(inner.call)(marked)  # Keras reads its signature


def _note(part: object) -> StageNote | None:
    return vars(part).get(STAGE_NOTE)


def _stage_of(part: object) -> int | None:
    return note.number if (note := _note(part)) else None


def _nodes_of(layer: keras.Layer) -> list[Node]:
    """The calls in a Functional model's graph."""
    by_depth = layer._nodes_by_depth if isinstance(layer, keras.Function) else {}
    return [node for nodes in by_depth.values() for node in nodes if not node.is_input]


def _marked(
    call: Callable[..., object], note: StageNote | None, kept: list[bool], /, *arguments: object, **keywords: object
) -> object:
    run = partial(call, *arguments, **keywords)
    with stage(note.number) if note else nullcontext():
        outputs = note.line.run(run) if note and note.line else run()
        if not any(kept):
            return outputs
        pairs = zip(keras.tree.flatten(outputs), kept, strict=True)
        return keras.tree.pack_sequence_as(outputs, [checkpoint(x) if is_kept else x for x, is_kept in pairs])
