"""`d3rlhf init`: copies the `launch/` and `ds_configs/` folders that ship with the package."""

from pathlib import Path

from data_utils.common.output_files import write_atomically
from training.config.deepspeed_files import bundled_folder
from training.errors import UserError


def copy_bundled(target: Path, overwrite: bool) -> None:
    """Copies both folders into `target`. If that would replace an edited file unasked, it copies nothing."""
    try:
        shipped = {
            target / name / source.name: source.read_bytes()
            for name in ("launch", "ds_configs")
            for source in sorted(bundled_folder(name).glob("*.*"))
        }
        needed = [copy for copy, content in shipped.items() if not copy.exists() or copy.read_bytes() != content]
        edited = [str(copy) for copy in needed if copy.exists()]
        if edited and not overwrite:
            raise UserError(f"These differ from the shipped files: {', '.join(edited)}. --overwrite replaces them.")
        for copy in needed:
            copy.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(copy, shipped[copy])
            if copy.suffix == ".sh":
                copy.chmod(0o755)
    except OSError as error:
        raise UserError(f"{target} cannot be written ({error.strerror}). Choose another folder.") from None
