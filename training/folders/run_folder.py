"""A run's output folder. `summary.json` is written last and marks a finished run.

A run that replaces another works in a hidden subfolder, and takes the old one's place only once it has finished.
"""

import json
import logging
import math
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from data_utils.common.output_files import write_atomically
from data_utils.common.permissions import create_result_file
from training.config.files import read_settings, settings_as_yaml
from training.config.run import RunSettings
from training.errors import ChangedRunError, UserError
from training.folders import conflicts, layout, swap
from training.folders.files import (
    FORMAT_VERSION,
    check_writable,
    duplicate_model,
    files_below,
    read_record,
    remove_files,
    write_record,
)
from training.folders.layout import ACTOR, BEST, RUN_CONFIG
from training.folders.ownership import claim, holds_work, own_files
from training.launcher import place

logger = logging.getLogger(__name__)


class RunFolder:
    """Checks the folder on every rank, before any work; only rank 0 writes to it.

    `home` is --output_dir, and `path` is where the run works: the same, unless it `is_aside`.
    """

    def __init__(self, config: RunSettings, inputs: Sequence[str] = ()) -> None:
        """`inputs` are files and model folders that the run reads, beyond those that `config` names."""
        self.home = Path(os.path.expanduser(config.output_dir))
        self._config = config
        self._writes = place().rank == 0
        self._identity: dict[str, Any] = {}
        self._claimed: set[str] = set()
        self._log_sizes: dict[str, int] = {}
        check_writable(self.home, "--output_dir")
        swap.finish_swaps(self.home / layout.NEW_RUN, follows_links=True)
        self.is_aside = config.resume and swap.is_under_way(self.home)
        self.data_files = conflicts.data_files(config)
        self._check([*inputs, *conflicts.input_paths(config)])
        may_have_finished = config.resume and not self.is_aside  # such a run writes nothing
        if not (may_have_finished and {layout.SUMMARY, layout.IDENTITY} <= own_files(self.home)):
            self.refuse_foreign()
        if config.tensorboard_path and self._writes:
            check_writable(Path(os.path.expanduser(config.tensorboard_path)), "--tensorboard_path")

    @property
    def path(self) -> Path:
        return self.home / layout.NEW_RUN if self.is_aside else self.home

    def _check(self, inputs: Sequence[str]) -> None:
        config = self._config
        own = own_files(self.home)
        conflicts.refuse_inputs(self.home, own | swap.replacement_files(self.home), config, inputs)
        if config.resume and (layout.IDENTITY in own or swap.is_under_way(self.home)):
            conflicts.refuse_other_command(self.path, self.identity(), config)
        elif not config.overwrite:
            conflicts.refuse_earlier_run(self.home, own, config.resume)

    def refuse_foreign(self) -> None:
        """Refuse files of others that the run would replace in `home`, or mix into its models."""
        conflicts.refuse_foreign(self.home, own_files(self.home), self._config)

    def holds_work(self) -> bool:
        """Whether a run that starts from its beginning has something in `home` to keep whole meanwhile."""
        return holds_work(self.home)

    def replaces_work(self) -> bool:
        """Whether it would cost a model to start again here. A stage does so too if its `train` works aside."""
        return layout.NEW_RUN in self.path.parts or self.holds_work()

    def identity(self) -> dict[str, Any] | None:
        """What the run that --resume would go on with was started with."""
        return read_record(self.path / layout.IDENTITY)

    def settings(self) -> dict[str, Any] | None:
        """The config.yaml of the run that --resume would go on with."""
        has_run = (self.path / layout.IDENTITY).exists() and (self.path / RUN_CONFIG).exists()
        return read_settings(self.path / RUN_CONFIG) if has_run else None

    def finished_summary(self) -> dict[str, Any] | None:
        """That run's summary, if it has finished."""
        summary = read_record(self.path / layout.SUMMARY)
        return summary if self.identity() else None

    def final_path(self, path: str) -> str:
        """The path to store for a model: an earlier stage of the same `train` may yet be moved into place."""
        return layout.final_path(path, self._config.output_dir)

    @contextmanager
    def running(self, identity: dict[str, Any], is_resumed: bool = False) -> Iterator[None]:
        """Locks the folder, clears what an earlier start left, and writes the identity and the settings."""
        self._identity = identity
        if not self._writes:
            yield
            return
        with self.locked():
            self._check(())  # another run may have finished here since the first check
            self.refuse_foreign()
            if not (is_resumed or self.is_aside) and self.holds_work():
                raise UserError(f"Another run has just written to {self.home}. Choose another --output_dir.")
            if (self.home / layout.PREVIOUS_RUN).exists():
                logger.warning("%s", conflicts.previous_run_notice(self.home))
            with self._writing():
                records = [self.path / name for name in (RUN_CONFIG, layout.IDENTITY, layout.SUMMARY)]
                earlier = {path: path.read_bytes() for path in records if path.exists()}
                self._clear(is_resumed)
                write_record(self.claimed(layout.IDENTITY), identity)  # first, since the list counts only beside it
                settings = settings_as_yaml(layout.with_final_paths(self._config), identity.get("lora_revision"))
                write_atomically(self.claimed(RUN_CONFIG), settings.encode())
            try:
                yield
            except ChangedRunError:  # a stage of this pipeline has refused the new settings
                for path, content in earlier.items():
                    claim(self.path, [path.name])
                    write_atomically(path, content, self._quoted_by(path.name))
                raise

    def locked(self) -> AbstractContextManager[Any]:
        """Keeps other runs out of `home`."""
        try:
            self.home.mkdir(parents=True, exist_ok=True)
            return FileLock(self.home / layout.LOCK).acquire(blocking=False)
        except Timeout:
            raise UserError(f"Another run is writing to {self.home}. Choose another --output_dir.") from None
        except OSError as error:
            raise UserError(f"{self.home} cannot be written ({error.strerror}). Choose another --output_dir.") from None

    def _clear(self, is_resumed: bool) -> None:
        if not (is_resumed and self.is_aside):
            swap.discard(self.home)
        self.path.mkdir(exist_ok=True)
        replaced = self.model_folder(f"{BEST}.replaced")  # the first release, killed between two renames
        if is_resumed and replaced.exists() and not (self.path / BEST).exists():
            replaced.rename(self.path / BEST)
        claim(self.path, ())  # before anything goes that a folder with no list is judged by
        swap.clear_scratch(self.path)
        outdated = {layout.SUMMARY, layout.REPORT, *layout.LOGS, *layout.RECORDS}
        remove_files(self.path, own_files(self.path) & outdated)

    def tracker_settings(self) -> RunSettings:
        """The settings for TensorBoard and the trackers, which keep their files with the run."""
        with self._writing():
            claim(self.path, layout.tracker_files(vars(self._config)))
        return self._config.changed(output_dir=str(self.path))

    def claimed(self, name: str) -> Path:
        """The path of a file that is about to be written, and is listed as this run's from now on."""
        if name not in self._claimed:
            swap.check_room(self.path, [name], own_files(self.path))
            claim(self.path, [name])
            if name in layout.LOGS and not (self.path / name).exists():
                create_result_file(self.path / name, self._quoted_by(name))
            self._claimed.add(name)
        return self.path / name

    def _quoted_by(self, name: str) -> Sequence[Path]:
        return self.data_files if name in layout.QUOTING else ()

    def save_state(self, folder: Path) -> dict[str, Any]:
        """A checkpoint keeps the logs so far, and the identity."""
        for name in layout.LOGS:
            if name in self._claimed:
                shutil.copyfile(self.path / name, folder / name)
        return self._identity

    def load_state(self, folder: Path, state: dict[str, Any]) -> None:
        """The checkpoint's logs replace the later lines."""
        for name in layout.LOGS:
            if self._writes and (folder / name).exists():
                with self._writing():
                    shutil.copyfile(folder / name, self.claimed(name))

    def mark_logs(self) -> None:
        """Note how far the logs have come, for `rewind_logs`."""
        with self._writing():
            for name in layout.LOGS:
                self._log_sizes[name] = (self.path / name).stat().st_size if name in self._claimed else 0

    def rewind_logs(self) -> None:
        """Drop the lines since the mark, which a resumed run will write again."""
        for name in self._claimed.intersection(self._log_sizes):
            with self._writing():
                os.truncate(self.path / name, self._log_sizes[name])

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(f"{self.path} cannot be written ({error.strerror}). Check its free space.") from None

    def log(self, line: dict[str, float]) -> None:
        """Adds a line of metrics. A figure that is not finite becomes null."""
        self._append(layout.METRICS, {name: value if math.isfinite(value) else None for name, value in line.items()})

    def add_line(self, name: str, line: dict[str, Any]) -> None:
        """Adds a versioned line to one of the other logs."""
        self._append(name, {"format_version": FORMAT_VERSION, **line})

    def _append(self, name: str, line: dict[str, Any]) -> None:
        if self._writes:
            with self._writing(), self.claimed(name).open("a") as file:
                file.write(json.dumps(line) + "\n")

    def record(self, name: str, content: dict[str, Any]) -> None:
        """Writes a versioned JSON file."""
        if self._writes:
            with self._writing():
                write_record(self.claimed(name), content, quoted=self._quoted_by(name))

    def record_lines(self, name: str, lines: Iterable[dict[str, Any]]) -> None:
        """Writes a whole file of versioned lines at once. It is for people to read, so no letter is escaped."""
        if self._writes:
            texts = (json.dumps({"format_version": FORMAT_VERSION, **line}, ensure_ascii=False) for line in lines)
            content = b"".join(f"{text}\n".encode(errors="backslashreplace") for text in texts)
            with self._writing():
                write_atomically(self.claimed(name), content, self._quoted_by(name))

    def best(self) -> dict[str, Any] | None:
        """The record of the best actor so far."""
        return read_record(self.path / BEST / layout.BEST_RECORD)

    def publish_best(self, record: dict[str, Any]) -> None:
        """The model in `model_folder(BEST)` takes the place of the last best one, now and not at the run's end."""
        write_record(self.model_folder(BEST) / layout.BEST_RECORD, record)
        self._publish()

    def rescore_best(self, record: dict[str, Any]) -> None:
        """The best model stays, with another record."""
        self.record(f"{BEST}/{layout.BEST_RECORD}", record)

    def take_best_as_actor(self) -> None:
        """The best model so far will be the run's actor too."""
        own = (name.removeprefix(f"{BEST}/") for name in own_files(self.path) if name.startswith(f"{BEST}/"))
        duplicate_model(self.path / BEST, set(own) - {layout.BEST_RECORD}, self.model_folder(ACTOR))

    def take_actor_as_best(self, record: dict[str, Any]) -> None:
        """The model in `model_folder(ACTOR)` will be the best one too, when the run finishes."""
        actor = self.model_folder(ACTOR)
        duplicate_model(actor, files_below(actor), self.model_folder(BEST))
        write_record(self.model_folder(BEST) / layout.BEST_RECORD, record)

    def model_folder(self, name: str = "") -> Path:
        """Where to save a model. Whatever is written there becomes the run's, and `finish` moves it into place."""
        return self.path / layout.SAVING / name

    def finish(self, summary: dict[str, Any]) -> None:
        """Complete the run in `path`."""
        if self._writes:
            self.model_folder().mkdir(exist_ok=True)
            write_record(self.model_folder() / layout.SUMMARY, summary, quoted=self.data_files)
            self._publish()

    def _publish(self) -> None:
        new = files_below(self.model_folder())
        own = own_files(self.path)
        subfolders = tuple(f"{name.partition('/')[0]}/" for name in new)
        old = {name for name in own if name in new or name.startswith(subfolders)}
        swap.check_room(self.path, new, old)
        claim(self.path, new)
        swap.swap(self.path, layout.SAVING, new, old)

    def take_place(self) -> None:
        """A finished run that has worked aside replaces the old one."""
        if self.is_aside and self._writes:
            try:
                swap.take_place(self.home)
            except OSError as error:
                raise UserError(
                    f"The finished run in {self.path} could not be moved into {self.home} ({error.strerror}). "
                    "--resume tries again."
                ) from None
        self.is_aside = False
