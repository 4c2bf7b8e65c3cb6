"""Classes that have no decorator, and what is said when no class is found."""

import json
from pathlib import Path

import pytest
import tiny
from reading import asked, read
from runs import flags

from data_utils import get_raw_dataset
from data_utils.common.user_code import load_module
from data_utils.errors import DataError
from data_utils.sources.base import SourceOptions
from data_utils.sources.hub import HubSource
from data_utils.sources.lookup import find_source, needs_program
from training.cli import main

HEAD = """
from data_utils.raw_datasets import PromptRawDataset, register_dataset

NAME = "custom"

class Base(PromptRawDataset):
    raw_datasets = {"train": [{"prompt": "red", "chosen": "cat"}]}

class Unrelated(Base):
    def __init__(self, *arguments):
        self.dataset_name = "unrelated"
        open("constructed", "w").write("custom")
"""
AS_USERS_WRITE_IT = """
from datasets import load_dataset

from data_utils.raw_datasets import PromptRawDataset


class CustomDataset(PromptRawDataset):
    def __init__(self, output_path, seed, local_rank, dataset_name):
        super().__init__(output_path, seed, local_rank, dataset_name)
        self.dataset_name = self.dataset_name_clean = "custom"
        self.raw_datasets = load_dataset("json", data_files="sums.jsonl", cache_dir="hf")

    def get_chosen(self, sample):
        return " " + sample["chosen"]
"""


def load(source, file="mine.py"):
    Path(file).write_text(HEAD + source)
    load_module(file, "--dataset_module")


def with_constructor(body, parameters="output_path, seed, local_rank"):
    return f"class Mine(Base):\n    LABEL = 'custom'\n    def __init__(self, {parameters}):\n        {body}\n"


def named(name, class_name="Mine", base="Base"):
    return f"class {class_name}({base}):\n    dataset_name = {name!r}\n"


def failure(name):
    with pytest.raises(DataError) as caught:
        read(name)
    assert not Path("constructed").exists()
    return str(caught.value)


def test_a_deepspeed_chat_class_feeds_every_phase(model_folder, capsys):
    Path("mine.py").write_text(AS_USERS_WRITE_IT)
    tiny.write_rows(Path("sums.jsonl"), tiny.pairs(50))
    given = flags(dataset_module="mine.py", data_path="custom", model_name_or_path=model_folder("gpt2"))
    assert main(["prepare", "--json", *given, "--data_split", "6,2,2"]) == 0
    phases = json.loads(capsys.readouterr().out)["phases"]
    assert [phase["train"] + phase["eval"] for phase in phases.values()] == [30, 10, 10]


@pytest.mark.parametrize(
    "source",
    [
        named("custom"),
        named("custom") + "    def __init__(self, a, b, c):\n        super().__init__(a, b, c)\n",
        named("custom", base="Unrelated") + "    def __init__(self):\n        pass\n",
        with_constructor("self.dataset_name = 'custom'"),
        with_constructor("self.dataset_name: str = NAME"),
        with_constructor("self.dataset_name = self.LABEL"),
        with_constructor("self.seed, self.dataset_name = 1, 'custom'"),
        with_constructor("self.dataset_name = 'custom'\n# at the margin\n        self.text = '''\na'''"),
        with_constructor("super().__init__(output_path, seed, local_rank, 'custom')"),
        with_constructor("super().__init__(dataset_name='custom')"),
        with_constructor("Base.__init__(self, output_path, seed, local_rank, 'custom')"),
        with_constructor("super().__init__(dataset_name=dataset_name)", "dataset_name='custom'"),
        with_constructor("super().__init__(dataset_name='other'); self.dataset_name = 'custom'"),
    ],
)
def test_the_class_is_found_by_its_name_and_no_other_is_constructed(source):
    load(source)
    assert read("custom") == [asked("red", "cat")]
    loader = get_raw_dataset("custom")
    assert (type(loader).__name__, loader.dataset_name) == ("Mine", "custom")
    assert not Path("constructed").exists()


@pytest.mark.parametrize("second", [named("custom", "Second"), "class Second(Mine):\n    pass\n"])
def test_two_classes_of_one_name_are_both_named_and_the_decorator_settles_it(second, tmp_path):
    load(named("custom") + second)
    file = tmp_path / "mine.py"
    assert failure("custom") == (
        f"custom is the dataset_name of Mine in {file} and Second in {file}. "
        'Put @register_dataset("custom") above the class that is meant.'
    )
    load("@register_dataset('custom')\n" + named("custom", "Third"), "third.py")
    assert type(get_raw_dataset("custom")).__name__ == "Third"


def test_a_file_that_was_run_twice_has_one_class():
    load(named("custom"))
    load_module("mine.py", "--reward_function", again_if_edited=True)
    assert read("custom") == [asked("red", "cat")]


def test_an_edit_during_a_run_does_not_lose_the_class():
    load(with_constructor("self.dataset_name = 'custom'"))
    before = read("custom")
    Path("mine.py").write_text("")
    assert read("custom") == before == [asked("red", "cat")]


def test_a_computed_name_asks_for_the_decorator_and_lists_the_classes(tmp_path):
    load(with_constructor("self.dataset_name = 'custom'.lower()"))
    message = failure("custom")
    file = tmp_path / "mine.py"
    assert f'Unrelated in {file} ("unrelated"), Mine in {file} (no dataset_name written out).' in message
    assert message.endswith('Put @register_dataset("custom") above the one that is meant.')
    assert 'Did you mean "unrelated"?' in failure("unrelate")


def test_a_class_that_ends_up_with_another_name_is_refused():
    load(with_constructor("self.dataset_name = 'custom'; self.dataset_name = 'other'"))
    assert 'dataset_name to other, not custom. Put @register_dataset("custom")' in failure("custom")


def test_a_file_of_the_same_name_is_read_with_a_warning(caplog):
    load(named("rows.jsonl"))
    assert needs_program("rows.jsonl")
    tiny.write_rows(Path("rows.jsonl"), [{"prompt": "blue", "chosen": "dog"}])
    assert read("rows.jsonl") == [asked("blue", "dog")]
    assert not needs_program("rows.jsonl")
    assert "not through Mine in" in caplog.text


@pytest.mark.parametrize("name", ["Dahoas/rm-static", "mkqa-Chinese", "someone/pairs"])
def test_a_hub_name_is_not_shadowed(name, caplog):
    load(named(name))
    assert isinstance(find_source(name, SourceOptions()), HubSource)
    assert f'@register_dataset("{name}")' in caplog.text


def test_a_file_in_the_working_folder_is_named_but_not_run():
    assert failure("custom").endswith(
        'put @register_dataset("custom") above a PromptRawDataset subclass, '
        "and pass its file as --dataset_module FILE.py, or import it in train.py and run that."
    )
    Path("broken.py").write_text("class PromptRawDataset(")
    Path("folder.py").mkdir()
    Path("my data.py").write_text("open('constructed', 'w')\n" + AS_USERS_WRITE_IT)
    hint = "my data.py has the class CustomDataset, but is not run unasked: add --dataset_module 'my data.py'."
    assert failure("custom").endswith(f"OWNER/NAME. {hint}")
