"""The settings of a run, and the presets."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from data_utils.errors import DataError, declare_url, did_you_mean, quoted

LAYERS = ("url", "document", "paragraph", "sentence", "span")
REASONS = ("", *LAYERS)  # by a verdict's `layer`; the first is for a row that stays
LEXICAL_LAYERS = "url,document,paragraph,span"
ENGLISH_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
# Each with the layer that it changes.
METHODS = {
    "word_vectors": "document",
    "attention": "sentence",
    "adaptive": "sentence",
    "context": "sentence",
    "topic": "sentence",
}
DEFAULT_METHODS: tuple[str, ...] = ("context",)
_EXTRAS = {"semantic": ("sentence_transformers", "faiss"), "cluster": ("distributed",)}


class Preset(NamedTuple):
    similarity: float  # Jaccard of token shingles; by character, TF-IDF cosine
    bands: int  # of the MinHash signature: a pair at the threshold shares one 998 times in 1,000
    hamming: int
    cosine: float
    always_strict: bool = False  # a number or a negation keeps even long texts apart
    by_character: bool = False


PRESETS = {
    "general": Preset(0.8, 21, 3, 0.85),
    "technical": Preset(0.9, 14, 2, 0.90, always_strict=True),
    "creative": Preset(0.7, 32, 4, 0.80),
    "records": Preset(0.55, 64, 3, 0.95, by_character=True),
}


class Rules(NamedTuple):
    """All that decides what is a duplicate."""

    preset: Preset
    layers: tuple[str, ...]
    terms: tuple[str, ...] = ()
    encoder: str | None = None
    domain_cap: float | None = None
    methods: tuple[str, ...] = DEFAULT_METHODS


def _flag(default: Any, description: str) -> Any:
    return field(default=default, metadata={"help": description})


@dataclass(kw_only=True)
class DedupConfig:
    """Remove duplicates from a corpus or a preference set."""

    inputs: list[str] = field(metadata={"help": "files, folders, globs, registered names or Hub names"})
    output: str = field(metadata={"help": ".jsonl, .json, .csv, .tsv, .txt (also .gz, .zst), .parquet or .arrow"})
    removed: str | None = _flag(None, "JSON Lines file for every removal and cut")
    overwrite: bool = _flag(False, "replace an --output or --removed that this command did not write")
    layers: str = _flag(LEXICAL_LAYERS, f"any of {','.join(LAYERS)}")
    methods: str | None = _flag(None, f"any of {','.join(METHODS)}, or none (default: those that measure best)")
    preset: str = _flag("general", f"one of {', '.join(PRESETS)}")
    against: list[str] | None = _flag(None, "evaluation sets; rows that overlap them are removed")
    index: str | None = _flag(None, "folder of earlier runs' hashes to check against, and to add this run to")
    text_column: list[str] | None = _flag(None, "the columns to compare (default: those that training reads)")
    url_column: str | None = _flag(None, "the column of each row's address (default: url)")
    topic_column: str | None = _flag(None, "the column of each row's topic (default: topic or category)")
    topic_floor: int | None = _flag(None, "keep at least this many rows of each topic")
    domain_cap: float | None = _flag(None, "the largest share of the kept rows that one web domain may have")
    domain_terms: str | None = _flag(None, "text file of terms, one a line; texts that differ in them stay apart")
    multilingual: bool = _flag(False, "use the multilingual encoder, which also finds translations")
    encoder: str | None = _flag(None, "Hub name or folder of another sentence-transformers model")
    threads: int | None = _flag(None, "threads of this process (default: every core)")
    workers: int | None = _flag(None, "run on a local Dask cluster of this many processes")
    cluster: str | None = _flag(None, "run on the Dask scheduler at this address")
    work_dir: str | None = _flag(None, "folder or fsspec URL for work files (default: beside the output)")
    data_columns: list[str] | None = _flag(None, "ROLE=COLUMN pairs, such as prompt=question chosen=answer")
    data_encoding: str | None = _flag(None, "encoding of text files that are not Unicode (default: detected)")
    dataset_module: list[str] | None = _flag(None, "Python files of yours that call register_dataset")
    skip_bad_rows: bool = _flag(False, "leave out and list rows that cannot be read, and go on")

    def __post_init__(self) -> None:
        for declared in fields(self):
            value = getattr(self, declared.name)
            if value is not None and "list" in str(declared.type):
                value = [os.fspath(each) for each in (value if isinstance(value, list | tuple) else [value])]
            setattr(self, declared.name, os.fspath(value) if isinstance(value, os.PathLike) else value)
        for name in (self.work_dir, self.index, self.cluster, self.output, self.removed, self.domain_terms):
            declare_url(name or "")
        if not self.inputs or not self.output:
            raise DataError("Give at least one input and an --output.")
        for name in ("inputs", "against", "text_column"):
            if not all(each.strip() for each in getattr(self, name) or ()):
                raise DataError(f"{'An input' if name == 'inputs' else f'--{name}'} has an empty name.")
        self.layers = ",".join(parse_layers(self.layers, "--layers"))
        methods = parse_methods(self.methods, self.layers.split(","))
        if self.methods is not None:
            self.methods = ",".join(methods) or "none"
        _check_preset(self.preset, "--preset")
        for name in ("topic_floor", "threads", "workers"):
            if getattr(self, name) is not None and getattr(self, name) < 1:
                raise DataError(f"--{name} must be at least 1, not {getattr(self, name)}.")
        if self.domain_cap is not None and not 0 < self.domain_cap < 1:
            raise DataError(f"--domain_cap is a share above 0 and below 1, such as 0.1, not {self.domain_cap}.")
        for group in (("threads", "workers", "cluster"), ("multilingual", "encoder"), ("text_column", "data_columns")):
            if len(given := [f"--{name}" for name in group if getattr(self, name)]) > 1:
                raise DataError(f"Give {given[0]} or {given[1]}, not both.")
        needs = {} if "word_vectors" in methods else {"multilingual": "sentence", "encoder": "sentence"}
        for name, layer in (needs | {"domain_cap": "url"}).items():
            if getattr(self, name) and layer not in self.layers:
                raise DataError(f"--{name} has no effect without the {layer} layer. Add it to --layers.")


class DedupRequest(NamedTuple):
    """What a training run asks for."""

    layers: tuple[str, ...]
    preset: str
    encoder: str | None


def dedup_request(dedup: bool, layers: str | None, preset: str | None, encoder: str | None) -> DedupRequest | None:
    """Checks a training run's flags. None without `--dedup`."""
    for name, value in (("layers", layers), ("preset", preset), ("encoder", encoder)):
        if value and not dedup:
            raise DataError(f"--dedup_{name} has no effect without --dedup. Add that, or leave it out.")
    if not dedup:
        return None
    chosen = parse_layers(layers or LEXICAL_LAYERS, "--dedup_layers")
    _check_preset(preset or "general", "--dedup_preset")
    if encoder and "sentence" not in chosen:
        raise DataError("--dedup_encoder has no effect without the sentence layer. Add it to --dedup_layers.")
    return DedupRequest(chosen, preset or "general", encoder_for(chosen, encoder))


def encoder_for(layers: tuple[str, ...], given: str | None, methods: tuple[str, ...] = ()) -> str | None:
    """The encoder's name or full path. None if nothing needs one."""
    if "sentence" not in layers and "word_vectors" not in methods:
        return None
    require_extra("semantic", "The sentence layer" if "sentence" in layers else "--methods word_vectors")
    name = {None: ENGLISH_ENCODER, "multilingual": MULTILINGUAL_ENCODER}.get(given, given or "")
    folder = Path(os.path.expanduser(name))
    return str(folder.resolve()) if folder.is_dir() else name


def _check_preset(name: str, flag: str) -> None:
    if name not in PRESETS:
        raise DataError(f"{flag} is one of {', '.join(PRESETS)}, not {quoted(name)}.")


def parse_layers(given: str | list[str], flag: str) -> tuple[str, ...]:
    """In the order in which they run."""
    return _chosen(given, LAYERS, flag)


def parse_methods(given: str | list[str] | None, layers: Sequence[str]) -> tuple[str, ...]:
    """If none is given, the defaults of these layers."""
    if given is None:
        return tuple(method for method in DEFAULT_METHODS if METHODS[method] in layers)
    methods = _chosen(given, (*METHODS, "none"), "--methods")
    if methods == ("none",):
        return ()
    for method in methods:
        if method == "none":
            raise DataError(f"Give --methods none or {methods[0]}, not both.")
        if METHODS[method] not in layers:
            raise DataError(
                f"--methods {method} has no effect without the {METHODS[method]} layer. Add it to --layers."
            )
    return methods


def _chosen(given: str | list[str], known: tuple[str, ...], flag: str) -> tuple[str, ...]:
    names = [name.strip() for name in (given.split(",") if isinstance(given, str) else given)]
    for name in names or [""]:
        if name not in known:
            raise DataError(f"{flag} takes any of {','.join(known)}, not {quoted(name)}.{did_you_mean(name, known)}")
    return tuple(name for name in known if name in names)


def require_extra(extra: str, purpose: str) -> None:
    """Names the install command if one of the extra's libraries is missing."""
    if missing := [name for name in _EXTRAS[extra] if find_spec(name) is None]:
        raise DataError(
            f"{purpose} needs {' and '.join(missing)}, from d3-rlhf's extra `{extra}`. "
            f"In the clone, run: pip install '.[{extra}]'"
        )


def without(text: str, ranges: Sequence[tuple[int, int]]) -> str:
    """The text less its cuts, which are sorted ranges of characters."""
    edges = [0, *(edge for each in ranges for edge in each), len(text)]
    return "".join(text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
