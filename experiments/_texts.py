"""What --data means to the language models."""

from pathlib import Path

import ipujax

DATA_HELP = "any text file, or reviews as experiments.imdb takes them (the default)"


def read_texts(path: Path | None) -> list[str]:
    if path is None or path.is_dir() or path.suffix.lower() in (".csv", ".tsv", ".gz", ".tgz"):
        return ipujax.data.imdb_reviews(path)[0].texts
    return ipujax.data.read_text(path, replace_stray_bytes=True).splitlines()
