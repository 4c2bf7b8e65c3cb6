import functools
import logging
import os
import signal

os.environ["HF_HUB_OFFLINE"] = os.environ["HF_DATASETS_OFFLINE"] = "1"
os.environ["DS_ACCELERATOR"] = "cpu"  # the tolerances are those of fp32; tests marked gpu ask for CUDA themselves
# Equality is tested in fp32, and with this --dtype auto is that on every CPU. Tests of bf16 ask for it.
os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX512_CORE_VNNI")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models gain nothing from threads, and tests run side by side

import overheads
import pytest
import tiny
import transformers
from optional_packages import SkippingModule

from data_utils import create_prompt_dataset
from data_utils.sources import registry

# A shell's background job starts with Ctrl-C ignored, and so would the runs that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
overheads.cache_entry_points()


def pytest_pycollect_makemodule(module_path, parent):
    return SkippingModule.from_parent(parent, path=module_path)


def pytest_collection_modifyitems(items):
    """Files that are slow throughout go first, so that the workers end together."""
    with_fast_tests = {item.path for item in items if not item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path in with_fast_tests)


def pytest_runtest_logstart():
    overheads.freeze_survivors()


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own working folder and cache, and the command line's log set-up does not outlive it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", _extensions_folder())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home-cache"))
    monkeypatch.setattr(registry, "_registered", dict(registry._registered))
    monkeypatch.setattr(registry, "_defined", {})
    yield
    for name in ("training", "data_utils", "d3"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [], True
        logger.setLevel(logging.NOTSET)


@functools.cache
def _extensions_folder():
    # Fixed before the cache home moves, so that DeepSpeed's op is compiled once.
    from torch.utils.cpp_extension import get_default_build_root

    return os.environ.get("TORCH_EXTENSIONS_DIR", get_default_build_root())


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    @functools.cache
    def make(layout, classifier=False):
        return tiny.save_tiny_model(layout, tmp_path_factory.mktemp(layout), classifier)

    return make


@pytest.fixture(scope="session")
def stage_settings(tmp_path_factory, model_folder):
    """What `troubles.start` needs for a few steps of a stage, with 4 rows to an optimizer step on any `ranks`."""
    folder = tmp_path_factory.mktemp("inputs")
    tiny.write_rows(folder / "text.jsonl", [{"text": " ".join(tiny.WORDS[start:])} for start in range(12)])
    common = {"data_path": [tiny.write_rows(folder / "pairs.jsonl", tiny.pairs(57))], "data_split": "1,1,1"}
    common["data_output_path"] = str(folder / "cache")

    def settings(stage, layout="qwen2", ranks=1, with_text=False):
        start, rows = tiny.stopping_early(model_folder(layout), folder / layout), 4 // ranks
        supervised = {"model_name_or_path": start, "learning_rate": 1e-3, "per_device_train_batch_size": rows}
        ppo = {"actor_learning_rate": 1e-3, "critic_learning_rate": 1e-3, "max_answer_seq_len": 12, "ppo_epochs": 2}
        ppo |= {"per_device_generation_batch_size": rows, "per_device_training_batch_size": rows}
        ppo |= {"generation_batches": 2, "max_prompt_seq_len": 32}
        if with_text:
            ppo |= {"unsupervised_dataset_name": str(folder / "text.jsonl"), "unsup_coef": 0.5}
        if stage == "ppo":
            ppo |= {"actor_model_name_or_path": start, "critic_model_name_or_path": model_folder(layout, True)}
        own = {"ppo": ppo, "train": supervised | ppo}.get(stage, supervised)
        return {"stage": stage} | common | own

    return settings


@pytest.fixture
def tokenizer_of(model_folder):
    return lambda layout: transformers.AutoTokenizer.from_pretrained(model_folder(layout))


@pytest.fixture
def data_file(tmp_path):
    return tiny.write_rows(tmp_path / "pairs.jsonl", tiny.pairs(60))


@pytest.fixture
def encode(tmp_path):
    """All of `rows` as one phase's training set."""

    def build(rows, tokenizer, phase, max_length=256, **options):
        split = ",".join("1" if number == phase else "0" for number in (1, 2, 3))
        path = tiny.write_rows(tmp_path / "rows.jsonl", rows)
        return create_prompt_dataset(
            -1, [path], split, None, phase, 1, tokenizer, max_length, eval_fraction=0, **options
        )[0]

    return build
