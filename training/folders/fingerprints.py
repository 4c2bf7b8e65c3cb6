"""Tells one model's files from another's, wherever they lie."""

import hashlib
from pathlib import Path

from training.folders.adapters import adapter_folder

_SAMPLES = 256
_SAMPLE_BYTES = 2**14


def fingerprint(files: list[Path]) -> str:
    """From samples all through the files. Any training changes those, and reading everything would take minutes."""
    digest = hashlib.sha256()
    for path in files:
        size = path.stat().st_size
        digest.update(size.to_bytes(8))
        with path.open("rb") as file:
            # The end too: a score head is small and comes last.
            for start in (*range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)), max(0, size - _SAMPLE_BYTES)):
                file.seek(start)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:24]


def weights_fingerprint(folder: Path) -> str | None:
    """Of the weights alone, of the model or adapter in a folder. None if it has none that can be read."""
    try:
        files = sorted((adapter_folder(folder) or folder).glob("*.safetensors"))
        return fingerprint(files) if files else None
    except OSError:
        return None
