"""Names a Keras model's variables by the layers around them, and matches names that Keras numbered differently."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

import keras
from flax import nnx

_NUMBERED = re.compile(r"(.*?)(?:_(\d+))?")


class NamedVariable(NamedTuple):
    """A variable with each path that reaches it. It is a parameter if it trains whenever its layer is not frozen."""

    variable: keras.Variable
    paths: list[str]
    is_parameter: bool

    def as_nnx(self, value: object) -> nnx.Variable:
        """For filters."""
        if self.is_parameter:
            return nnx.Param(value)
        return (nnx.BatchStat if self.variable.name.startswith("moving_") else nnx.Variable)(value)


def layers_in(layer: keras.Layer) -> list[keras.Layer]:
    """Those directly in it. Only models list theirs publicly."""
    return list({id(inner): inner for inner in layer._layers}.values())


def named_layers(layer: keras.Layer, path: str = "") -> Iterator[tuple[str, keras.Layer]]:
    """It and all the layers under it, inner ones first, each with the start of its variables' paths."""
    taken: set[str] = set()
    for inner in layers_in(layer):
        yield from named_layers(inner, f"{path}{_free(inner.name, taken)}/")
    yield path, layer


def named_variables(model: keras.Model) -> dict[str, NamedVariable]:
    """By their first paths, in the model's order. `variable.path` may repeat, and tells where a layer was built."""
    found: dict[int, NamedVariable] = {}
    for path, layer in named_layers(model):
        taken, parameters = {inner.name for inner in layers_in(layer)}, set(map(id, layer._trainable_variables))
        seeds = [generator.state for generator in layer._seed_generators]
        for variable in (*layer._trainable_variables, *layer._non_trainable_variables, *seeds):
            new = NamedVariable(variable, [], variable.trainable or id(variable) in parameters)
            found.setdefault(id(variable), new).paths.append(path + _free(variable.name, taken))
    return {found[id(variable)].paths[0]: found[id(variable)] for variable in model.variables}


def _free(name: str, taken: set[str]) -> str:
    free = next(each for i in range(len(taken) + 1) if (each := f"{name}_{i}" if i else name) not in taken)
    taken.add(free)
    return free


def matching(theirs: Collection[str], ours: Collection[str]) -> dict[str, str]:
    """Our path for each of theirs, if all pair up once numbers such as that of "dense_3" are counted afresh.

    Keras numbers the layers of a kind in the order that they are made, so a model that is built again has higher
    numbers in the same order. The result is empty for anything but the whole of such a model.
    """
    their_ranks, our_ranks = _by_rank(theirs), _by_rank(ours)
    return {path: our_ranks[key] for key, path in their_ranks.items()} if their_ranks.keys() == our_ranks.keys() else {}


def _by_rank(paths: Collection[str]) -> dict[tuple[tuple[str, int], ...], str]:
    def steps(path: str) -> Iterator[tuple[str, str, int]]:
        parts = path.split("/")
        for depth, match in enumerate(filter(None, map(_NUMBERED.fullmatch, parts))):
            yield "/".join(parts[:depth]), match[1], int(match[2] or -1)

    numbers: dict[tuple[str, str], set[int]] = defaultdict(set)
    for parent, stem, number in (step for path in paths for step in steps(path)):
        numbers[parent, stem].add(number)
    ranks = {(*key, number): rank for key, own in numbers.items() for rank, number in enumerate(sorted(own))}
    return {tuple((step[1], ranks[step]) for step in steps(path)): path for path in paths}
