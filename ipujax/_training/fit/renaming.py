"""Reads a checkpoint of the same model under other automatic names, as Keras gives one that is built again."""

import re
from collections.abc import Mapping

import numpy as np

from ipujax._adapters.protocol import ModelAdapter
from ipujax._runtime.state.arrays import StateArray
from ipujax._runtime.state.banded import AnyPlacement
from ipujax._training.checkpoints.manifest import MODEL
from ipujax._training.checkpoints.reader import CheckpointReader


def under_own_names(reader: CheckpointReader, adapter: ModelAdapter) -> CheckpointReader:
    names = [*reader.shapes, *(entry.name for entry in reader.manifest.left_out)]
    paths = adapter.renamed([name.removeprefix(MODEL) for name in names if name.startswith(MODEL)])
    if all(theirs == ours for theirs, ours in paths.items()):
        return reader
    # The names of the average and of an optimizer's state have a weight's path in them too.
    pattern = re.compile(f"(?<=/)({'|'.join(map(re.escape, sorted(paths, key=len, reverse=True)))})(?=/|$)")
    return _RenamedReader(reader, {name: pattern.sub(lambda found: paths[found[0]], name, count=1) for name in names})


class _RenamedReader(CheckpointReader):
    def __init__(self, reader: CheckpointReader, ours: Mapping[str, str]) -> None:
        self._reader, self._theirs = reader, {new: old for old, new in ours.items()}
        self.path, self.close = reader.path, reader.close
        self.shapes = {ours[name]: shape for name, shape in reader.shapes.items()}
        left_out = [entry._replace(name=ours[entry.name]) for entry in reader.manifest.left_out]
        self.manifest = reader.manifest._replace(left_out=left_out)

    def whole(self, name: str) -> np.ndarray:
        return self._reader.whole(self._theirs[name])

    def place(self, placements: Mapping[str, AnyPlacement]) -> dict[str, StateArray]:
        placed = self._reader.place({self._theirs[name]: placement for name, placement in placements.items()})
        return {name: placed[self._theirs[name]] for name in placements}
