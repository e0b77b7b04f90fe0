"""Writes a folder whole or not at all, and never over files that this program did not write."""

import json
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
from flax.nnx.filterlib import Filter
from safetensors import SafetensorError

import ipujax
from experiments._finetune.hub import ADAPTER_CONFIG, PICKLES, SAFETENSORS, SETTINGS, reading

# It lists an export's files, so that the next export can tell them from the user's own.
RECEIPT = "ipujax-export.json"
# A shard is held in memory while it is written.
SHARD_BYTES = 2_000_000_000
ADAPTER_FILES = (ADAPTER_CONFIG, "adapter_model.*")


class Destination(NamedTuple):
    """A folder for a model or an adapter. `transformers` applies an adapter to the model beside it, so they stay apart.

    Attributes:
        files: Patterns for what is written.
        clashes: Patterns for what must not be there.
    """

    option: str
    folder: Path
    files: tuple[str, ...]
    clashes: tuple[str, ...]

    def check(self, source: Path) -> None:
        """Raises unless `write` could write there. It leaves nothing behind."""
        option, out = self.option, self.folder
        if out.resolve() == source.resolve():
            raise ValueError(f"{option} {out} is the folder of --model, which would be spoiled. Choose another.")
        nearest = next(path for path in (out, *out.absolute().parents) if path.exists() or path.is_symlink())
        if not nearest.is_dir():
            raise ValueError(f"{option} needs a folder, but {nearest} is a file or a broken link. Choose another.")
        try:
            tempfile.TemporaryFile(dir=nearest).close()
        except OSError as error:
            raise OSError(f"Cannot write to {option} {out}: {error.strerror}. Choose another folder.") from error
        self._earlier_export()

    def write(self, trainer: ipujax.Trainer, trainable: Filter, convert: Callable[[Path, Path], None]) -> None:
        """`convert` is given a file of the trainable weights, and a folder to fill.

        Every process calls it, and the first writes. An earlier export stays until all the new files are whole.
        """
        out = self.folder
        if jax.process_index() != 0:
            trainer.export(out / "exported", only=trainable)  # only to hand over its arrays
            return
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=out) as name:
            (staging := Path(name, "new")).mkdir()
            trainer.export(exported := Path(name, "exported"), only=trainable)
            try:
                convert(exported, staging)
            except SafetensorError as error:
                raise OSError(f"Could not write to {out}: {error}. Make room, or choose another folder.") from error
            files = {file.relative_to(staging).as_posix(): file for file in staging.rglob("*") if file.is_file()}
            stamps = {name: _stamp(file) for name, file in files.items()}
            (staging / RECEIPT).write_text(json.dumps(stamps, indent=2) + "\n", encoding="utf-8")
            for file in files.values():
                shutil.copymode(staging / RECEIPT, file)  # safetensors makes its own private, whatever the umask
            for file in self._earlier_export(*files):
                file.unlink()
            for name in [RECEIPT, *files]:
                (out / name).parent.mkdir(exist_ok=True)
                (staging / name).replace(out / name)

    def _earlier_export(self, *more: str) -> set[Path]:
        """The files that would be replaced. It raises if one is not as an export left it."""
        out = self.folder
        if clash := next((file for pattern in self.clashes for file in out.glob(pattern)), None):
            raise ValueError(
                f"{self.option} {out} has {clash.name}, and transformers applies a peft adapter to any model in the "
                "same folder. Choose another folder, or move that file away."
            )
        with reading(out / RECEIPT):
            receipt = dict(json.loads((out / RECEIPT).read_bytes())) if (out / RECEIPT).exists() else {}
        files = {file for pattern in (*self.files, *more) for file in out.glob(pattern)}
        for file in sorted(files):
            if receipt.get(file.relative_to(out).as_posix()) != _stamp(file):
                raise ValueError(
                    f"{self.option} would replace {file}, which this program did not write or which has changed "
                    "since. Choose another folder, or move that file away."
                )
        return files


def for_model(folder: Path) -> Destination:
    return Destination("--out", folder, (*SETTINGS, *SAFETENSORS), ADAPTER_FILES)


def for_adapter(folder: Path) -> Destination:
    return Destination("--adapter-out", folder, (*SETTINGS, *ADAPTER_FILES), (*SAFETENSORS, *PICKLES))


def _stamp(file: Path) -> dict[str, int]:
    status = file.lstat()
    return {"bytes": status.st_size, "modified_ns": status.st_mtime_ns}
