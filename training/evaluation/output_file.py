"""The file that --output names: checked before any work, and written whole or not at all."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from data_utils.common.output_files import locked, publish, staging
from training.config.evaluation import JudgingSettings
from training.config.files import full_path
from training.config.rewards import function_files
from training.errors import UserError
from training.folders.files import check_writable

FORMAT_VERSION = 1


def check_output(settings: JudgingSettings, inputs: Iterable[str | Path], suffixes: tuple[str, ...] = ("",)) -> None:
    """`inputs` are the files that are read, besides the code that `settings` names."""
    if not (name := settings.output):
        return
    path = Path(full_path(name))
    if not name.lower().endswith(suffixes):
        raise UserError(f"--output {name} must end in {' or '.join(suffixes)}, which is what it will hold.")
    code = [*(settings.dataset_module or ()), *function_files(settings.reward_function)]
    code += function_files([environment] if (environment := getattr(settings, "environment", None)) else None)
    if any(_is_same_file(path, Path(full_path(str(source)))) for source in (*inputs, *code)):
        raise UserError(f"--output {name} would replace an input. Choose another name.")
    if path.exists():
        if not path.is_file():
            raise UserError(f"--output {name} is not a file. Choose another name.")
        if not settings.overwrite:
            raise UserError(f"{name} exists. Choose another --output, or pass --overwrite to replace it.")
        from data_utils.readers.artifacts import is_part_of_a_result  # slow to import, and a new file does not need it

        if is_part_of_a_result(path):
            raise UserError(f"--output {name} would replace a file of a run, a model or an index. Choose another name.")
    check_writable(path.parent, "--output")


def _is_same_file(first: Path, second: Path) -> bool:
    return first == second or (first.exists() and second.exists() and first.samefile(second))


@contextmanager
def writing(settings: JudgingSettings, inputs: Iterable[Path]) -> Iterator[IO[bytes]]:
    """The file is no more readable than the data files in `inputs`."""
    path = Path(full_path(str(settings.output)))
    with locked(path, "--output"):
        with staging(path, inputs) as file:
            yield file
            check_output(settings, ())  # a file of that name may have appeared since
        publish(path)
