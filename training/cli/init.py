"""The `launch/` and `ds_configs/` folders that ship with the package."""

import shutil
from pathlib import Path

from training.config.deepspeed_files import bundled_folder
from training.errors import UserError
from training.folders.files import temporary_of

_FOLDERS = ("launch", "ds_configs")


def copy_bundled(target: Path, overwrite: bool) -> None:
    """Copy both folders into `target`. If that would replace an edited file unasked, copy nothing."""
    try:
        copies = {
            source: target / name / source.name
            for name in _FOLDERS
            for source in sorted(bundled_folder(name).glob("*.*"))
        }
        needed = {
            source: copy
            for source, copy in copies.items()
            if not copy.exists() or copy.read_bytes() != source.read_bytes()
        }
        edited = [str(copy) for copy in needed.values() if copy.exists()]
        if edited and not overwrite:
            raise UserError(f"These differ from the shipped files: {', '.join(edited)}. --overwrite replaces them.")
        for source, copy in needed.items():
            copy.parent.mkdir(parents=True, exist_ok=True)
            temporary = temporary_of(copy)
            shutil.copyfile(source, temporary)
            if copy.suffix == ".sh":
                temporary.chmod(0o755)
            temporary.replace(copy)  # whole or not at all, and never through a link into another file
    except OSError as error:
        raise UserError(f"{target} cannot be written ({error.strerror}). Choose another folder.") from None
