"""A stage's output folder. `summary.json` is written last and marks a finished run."""

import json
import math
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from d3.scheduler import Window
from training.config.groups import RunSettings
from training.config.yaml_files import RUN_CONFIG, settings_as_yaml
from training.errors import ChangedRunError, UserError
from training.reporting.sinks import check_sinks

FORMAT_VERSION = 1
_SUMMARY, _METRICS, _WINDOWS = "summary.json", "metrics.jsonl", "d3_windows.jsonl"
_IDENTITY, CHECKPOINTS = "identity.json", "checkpoints"
SAMPLES, WARNINGS, BEST = "samples.jsonl", "warnings.jsonl", "actor_best"
_LOGS = (_METRICS, _WINDOWS, SAMPLES, WARNINGS)
_RECORDS, _REPORT, _BEST_RECORD = ("data.json", "times.json", "audit.json"), "report.html", "best.json"
_MODEL_FOLDERS = ("actor", BEST, "actor_ema", "critic", "adapter")
# What Transformers reads from a model's folder. One left over from another model would mix into the new one.
_MODEL_FILES = (
    "config.json", "generation_config.json", "adapter_config.json", "model*.safetensors*", "pytorch_model*.bin*",
    "tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "vocab.json", "merges.txt", "chat_template.j*", "additional_chat_templates",
)  # fmt: skip


class RunFolder:
    """Checks the folder on every rank, before any work; only rank 0 writes to it."""

    def __init__(self, config: RunSettings, inputs: Sequence[str] = ()) -> None:
        self.path = Path(os.path.expanduser(config.output_dir))
        self._config = config
        self._writes = os.environ.get("RANK", "0") == "0"
        self._previous, self._staging = self.path / ".previous_run", self.path / ".saving"
        self._identity: dict[str, Any] = {}
        self._check(inputs)
        check_sinks(config)
        if config.tensorboard_path and self._writes:
            _check_writable(Path(os.path.expanduser(config.tensorboard_path)), "--tensorboard_path")

    def _check(self, inputs: Sequence[str]) -> None:
        written = {(self.path / name).resolve() for name in (".", *_MODEL_FOLDERS)}
        for source in inputs:
            if Path(os.path.expanduser(source)).resolve() in written:
                raise UserError(f"The run would replace {source}, which it starts from. Choose another --output_dir.")
        _check_writable(self.path, "--output_dir")
        for path in (self.path / name for name in (SAMPLES, WARNINGS, *_RECORDS)):
            if _is_foreign(path):  # with names as common as these, it may be the user's data
                raise UserError(f"The run would replace {path}, which is not a run's. Choose another --output_dir.")
        if self._config.overwrite or (self._config.resume and (self.path / _IDENTITY).exists()):
            return
        advice = "Choose another --output_dir, or pass --overwrite to replace it."
        if (self.path / _SUMMARY).exists():
            raise UserError(f"{self.path} holds a finished run. {advice}")
        if self._checkpoints() and not self._config.resume:
            raise UserError(
                f"{self.path} holds the checkpoints of an unfinished run. "
                "--resume goes on with it, and --overwrite starts again."
            )
        if entries := self._model_entries():
            raise UserError(f"{self.path} holds a model's files, such as {entries[0]}. {advice}")
        config = self.path / RUN_CONFIG
        if not (config.is_file() and config.read_bytes().startswith(b"format_version:")):
            for name in (RUN_CONFIG, _IDENTITY, _REPORT, *_LOGS):
                if (self.path / name).exists():
                    raise UserError(f"{self.path} holds a {name}, which the run would replace. {advice}")

    def _model_entries(self) -> list[str]:
        return [path.name for pattern in (*_MODEL_FILES, *_MODEL_FOLDERS) for path in self.path.glob(pattern)]

    def _checkpoints(self) -> list[str]:
        return [f"{CHECKPOINTS}/{path.name}" for path in self.path.glob(f"{CHECKPOINTS}/step-[0-9]*")]

    def identity(self) -> dict[str, Any] | None:
        """What the run in this folder was started with."""
        return self._read(_IDENTITY)

    def finished_run(self) -> tuple[dict[str, Any] | None, dict[str, Any] | None]:
        """Its summary and identity, if the folder holds one."""
        summary, identity = self._read(_SUMMARY), self.identity()
        return (summary, identity) if summary and identity else (None, None)

    def _read(self, name: str) -> dict[str, Any] | None:
        path = self.path / name
        try:
            record = json.loads(path.read_bytes())
            version = record.pop("format_version")
        except FileNotFoundError:
            return None
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            raise UserError(f"{path} is damaged. Remove it, or choose another --output_dir.") from None
        if version != FORMAT_VERSION:
            raise UserError(
                f"{path} has format version {version}; this release reads {FORMAT_VERSION}. Upgrade d3-rlhf."
            )
        return record

    @contextmanager
    def running(self, identity: dict[str, Any], is_resumed: bool = False) -> Iterator[None]:
        """Take the folder for this run. A run that it replaces is kept aside until this one has finished."""
        self._identity = identity
        if not self._writes:
            yield
            return
        with self._locked():
            self._check(())  # another run may have finished here since the first check
            with self._writing():
                self._clear(is_resumed)
                records = [self.path / RUN_CONFIG, self.path / _IDENTITY]
                earlier = {path: path.read_text("utf-8", "replace") for path in records if path.exists()}
                _write_atomically(self.path / RUN_CONFIG, settings_as_yaml(self._config))
                _write_record(self.path / _IDENTITY, identity)
            try:
                yield
            except ChangedRunError:  # a stage of this pipeline has refused the new settings
                for path, text in earlier.items():
                    _write_atomically(path, text)
                raise

    def retire(self) -> None:
        """Set the run that is here aside now, ahead of the one that will replace it."""
        if self._writes and self.path.exists():
            with self._locked(), self._writing():
                self._clear(is_resumed=False)

    def _locked(self) -> AbstractContextManager[Any]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            return FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise UserError(f"Another run is writing to {self.path}. Choose another --output_dir.") from None
        except OSError as error:
            raise UserError(f"{self.path} cannot be written ({error.strerror}). Choose another --output_dir.") from None

    def _clear(self, is_resumed: bool) -> None:
        earlier = [*self._model_entries(), *self._checkpoints()]
        if not is_resumed and (earlier or (self.path / _SUMMARY).exists()):
            # The checkpoints first: without the summary, --resume would take them for an unfinished run's.
            names = [*self._checkpoints(), _SUMMARY, *self._model_entries(), RUN_CONFIG, _IDENTITY]
            # An attempt that failed must not take the place of the finished run that it was to replace.
            is_attempt = (self._previous / _SUMMARY).exists() and not (self.path / _SUMMARY).exists()
            self._set_aside([*names, *_LOGS, *_RECORDS, _REPORT], "unfinished" if is_attempt else "")
        replaced = self._staging / f"{BEST}.replaced"
        if is_resumed and replaced.exists() and not (self.path / BEST).exists():  # killed between two renames
            replaced.rename(self.path / BEST)
        shutil.rmtree(self._staging, ignore_errors=True)
        for name in (*_LOGS, *_RECORDS, _REPORT):
            (self.path / name).unlink(missing_ok=True)

    def save_state(self, folder: Path) -> dict[str, Any]:
        self._copy_logs(self.path, folder)
        return self._identity

    def load_state(self, folder: Path, state: dict[str, Any]) -> None:
        with self._writing():
            self._copy_logs(folder, self.path)

    def _copy_logs(self, source: Path, target: Path) -> None:
        for name in _LOGS:
            if self._writes and (source / name).exists():
                shutil.copyfile(source / name, target / name)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(f"{self.path} cannot be written ({error.strerror}). Check its free space.") from None

    def log(self, line: dict[str, float]) -> None:
        self._append(_METRICS, {name: value if math.isfinite(value) else None for name, value in line.items()})

    def log_window(self, window: Window) -> None:
        advantage = [[float(f"{value:.4g}") for value in row] for row in window.advantage]
        self.add_line(_WINDOWS, {**asdict(window), "advantage": advantage})

    def add_line(self, name: str, line: dict[str, Any]) -> None:
        self._append(name, {"format_version": FORMAT_VERSION, **line})

    def record(self, name: str, content: dict[str, Any]) -> None:
        if self._writes:
            with self._writing():
                _write_record(self.path / name, content)

    def best(self) -> dict[str, Any] | None:
        return self._read(f"{BEST}/{_BEST_RECORD}")

    def publish_best(self, record: dict[str, Any]) -> None:
        """The model in `model_folder(BEST)` takes the place of the last best one, now and not at the run's end."""
        replaced = self._staging / f"{BEST}.replaced"
        _write_record(self._staging / BEST / _BEST_RECORD, record)
        if (self.path / BEST).exists():
            (self.path / BEST).rename(replaced)
        (self._staging / BEST).rename(self.path / BEST)
        shutil.rmtree(replaced, ignore_errors=True)

    def rescore_best(self, record: dict[str, Any]) -> None:
        """The best model stays, with another record."""
        self.record(f"{BEST}/{_BEST_RECORD}", record)

    def _append(self, name: str, line: dict[str, Any]) -> None:
        if self._writes:
            with self._writing(), (self.path / name).open("a") as file:
                file.write(json.dumps(line) + "\n")

    def model_folder(self, name: str = "") -> Path:
        """Where to save a model; `finish` moves it into place."""
        return self._staging / name

    def finish(self, summary: dict[str, Any]) -> None:
        if not self._writes:
            return
        # config.json goes last: until it is there, nothing takes the folder for a model.
        saved = sorted((path.name for path in self._staging.glob("*")), key=lambda name: name == "config.json")
        self._set_aside(saved)
        for name in saved:
            (self._staging / name).rename(self.path / name)
        _write_record(self.path / _SUMMARY, summary)
        for leftover in (self._staging, self._previous):
            shutil.rmtree(leftover, ignore_errors=True)

    def _set_aside(self, names: Sequence[str], subfolder: str = "") -> None:
        for name in names:
            if (self.path / name).exists():
                target = self._previous / subfolder / name
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.rmtree(target, ignore_errors=True)
                (self.path / name).replace(target)


def _check_writable(folder: Path, flag: str) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise UserError(f"{existing} is not a folder that can be written. Choose another {flag}.")


def _is_foreign(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            start = file.read(32)
    except FileNotFoundError:
        return False
    except OSError:
        return True
    return bool(start) and b'"format_version"' not in start


def _write_record(path: Path, content: dict[str, Any]) -> None:
    _write_atomically(path, json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2) + "\n")


def _write_atomically(path: Path, text: str) -> None:
    temporary = path.with_name(f".{path.name}.tmp")
    temporary.write_text(text, encoding="utf-8")
    temporary.replace(path)
