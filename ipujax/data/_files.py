"""Finding, downloading and opening data files."""

import contextlib
import gzip
import io
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

from ._errors import DataError

PathLike = str | os.PathLike[str]

# After unzipping. All texts are held in memory.
MAX_TOTAL_BYTES = 500_000_000


def existing_path(path: PathLike) -> Path:
    """Returns a path that the user gave, which must exist."""
    if not os.fspath(path):  # Path("") would mean the working folder.
        raise DataError("The data path is empty. Give a path, or none to use the default sources.")
    found = Path(os.path.expanduser(path))
    if not os.path.exists(found):
        raise DataError(f"{found} does not exist. Check the path, or give none to use the default sources.")
    return found


def environment_folder() -> Path | None:
    """Returns the folder that $IPUJAX_DATA names, if it is set."""
    value = os.environ.get("IPUJAX_DATA")
    if not value:
        return None
    folder = Path(os.path.expanduser(value))
    if not os.path.isdir(folder):
        raise DataError(f"IPUJAX_DATA is {value}, which is not a folder. Set it to a folder, or unset it.")
    return folder


def cache_folder() -> Path:
    """Returns the user's cache folder for this library, without creating it."""
    import pooch

    return Path(pooch.os_cache("ipujax"))


def download(url: str, sha256: str, target: Path, *, advice: str) -> None:
    """Fetches `url`. `target` appears only once the whole file has the right checksum."""
    import pooch

    try:
        pooch.retrieve(url, f"sha256:{sha256}", fname=target.name, path=target.parent)
    except OSError as error:  # Covers the errors of requests too.
        raise DataError(f"Could not download {url} to {target.parent}: {error}\n{advice}") from error
    except ValueError as error:
        raise DataError(
            f"The download of {url} has the wrong checksum and was not kept. Try again.\n{advice}"
        ) from error


@contextlib.contextmanager
def open_data(path: Path) -> Iterator[io.BufferedReader | gzip.GzipFile]:
    """Opens a file, gzipped or not whatever its name, and names it in any error from reading it."""
    try:
        with path.open("rb") as file:
            if file.peek(2).startswith(b"\x1f\x8b"):
                with gzip.GzipFile(fileobj=file) as unzipped:
                    yield unzipped
            else:
                yield file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise damaged(path, str(error)) from error
    except OSError as error:
        raise DataError(f"Could not read {path}: {error.strerror or error}. Check the path.") from error


def too_large(path: Path) -> DataError:
    """Returns the error for texts that are over `MAX_TOTAL_BYTES` in all."""
    return DataError(f"{path} holds more than the limit of {MAX_TOTAL_BYTES:,} bytes. Give a part of the data.")


def damaged(path: Path, cause: str) -> DataError:
    """Returns the error for a file that is not whole."""
    return DataError(f"{path} is cut off or damaged ({cause}). Delete it and fetch it again.")
