"""Where an export goes: checked before any work, made under a hidden name, and put in place once it is whole."""

import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from data_utils.common.output_files import flush, locked, staged
from data_utils.errors import summary_of
from training.config.files import full_path
from training.errors import SaveError, UserError
from training.folders.files import check_writable, files_below, json_object, remove_files
from training.folders.layout import ADAPTER_CONFIG, FILE_LIST, IDENTITY, is_plain_name

CARD = "README.md"
RECORD = "d3rlhf_export.json"  # of a merged export: its files and its lineage
_CONFIG = "config.json"
_NEVER_BESIDE = (CARD, _CONFIG, ADAPTER_CONFIG, "*.safetensors", "pytorch_model*.bin", FILE_LIST, IDENTITY)


class FolderDestination:
    """Only an earlier export's files are ever replaced. Others in the folder stay."""

    def __init__(self, name: str, overwrite: bool) -> None:
        self.path = Path(full_path(name))
        self._name = name
        self._overwrite = overwrite

    def check(self, inputs: Collection[str] = ()) -> None:
        """`inputs` name the model and those that it was made from."""
        if any(self.path == Path(full_path(name)) for name in inputs):
            raise UserError(f"--output {self._name} is the model itself, or one that it was made from. Choose another.")
        check_writable(self.path, "--output")
        self._refuse_others([file.name for pattern in _NEVER_BESIDE for file in self.path.glob(pattern)])
        ours = f".{RECORD}."
        if not self._overwrite and any(not file.name.startswith(ours) for file in self.path.glob("*")):
            raise UserError(f"{self._name} is not empty. Choose another --output, or pass --overwrite.")

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yields the folder to fill. One that exists may be a mount point, so it is filled from within."""
        is_new = not self.path.exists()
        with _workspace(self.path if is_new else self.path / RECORD) as folder:
            yield folder
            names = files_below(folder)
            for name in names:
                flush(folder / name)
            self.check()  # something may have appeared since
            if not self.path.exists():
                folder.rename(self.path)
                return
            self._refuse_others([name for name in names if os.path.lexists(self.path / name)])
            # Without its config.json a folder is no model, so nobody can load a mixture of the two.
            remove_files(self.path, sorted(self._earlier_files() - {RECORD}, key=lambda name: name != _CONFIG))
            for name in sorted(names, key=lambda name: (name == _CONFIG, name != RECORD)):
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).replace(self.path / name)

    def _earlier_files(self) -> set[str]:
        listed = json_object(self.path / RECORD).get("files")
        names = filter(is_plain_name, listed) if isinstance(listed, list) else ()
        return {name for name in names if (self.path / name).parent.resolve().is_relative_to(self.path)}

    def _refuse_others(self, names: Collection[str]) -> None:
        if others := sorted(set(names) - self._earlier_files()):
            raise UserError(f"{self._name} holds {others[0]}, which is not an export's. Choose another --output.")


class FileDestination:
    """A GGUF file, and its card beside it."""

    def __init__(self, name: str, overwrite: bool) -> None:
        # A link in the file's place is replaced, and not what it points to.
        self.path = Path(full_path(Path(name).parent), Path(name).name)
        self.card = self.path.with_suffix(f".{CARD}")
        self._overwrite = overwrite

    def check(self) -> None:
        check_writable(self.path.parent, "--output")
        for path in filter(os.path.lexists, (self.path, self.card)):
            if path.is_dir():
                raise UserError(f"{path} is a folder. Choose another --output.")
            if not self._overwrite:
                raise UserError(f"{path} exists. Choose another --output, or pass --overwrite to replace it.")

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yields a folder, in which both files are to be written under their own names."""
        with _workspace(self.path) as folder:
            yield folder
            flush(folder / self.path.name)
            self.check()
            for path in (self.path, self.card):
                (folder / path.name).replace(path)


@contextmanager
def _workspace(path: Path) -> Iterator[Path]:
    """An empty, hidden folder beside `path`. Its name is fixed, so an export clears what a killed one left."""
    folder = staged(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with locked(path, "--output"):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            try:
                yield folder
            finally:
                shutil.rmtree(folder, ignore_errors=True)
    except (OSError, SafetensorError) as error:
        problem = summary_of(error)
        raise SaveError(f"The export cannot be written ({problem}). Check --output and the free space.") from None
