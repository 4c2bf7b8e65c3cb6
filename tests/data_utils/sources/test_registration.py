import json
import sys
from pathlib import Path

import pytest
from reading import asked, read
from runs import flags

from data_utils import PromptRawDataset, create_prompt_dataset, get_raw_dataset, register_dataset
from data_utils.errors import DataError
from training import RewardConfig
from training.cli import main
from training.cli.settings import resolve

MINIMAL = """
from data_utils import PromptRawDataset, register_dataset

@register_dataset("custom")
class Custom(PromptRawDataset):
    def __init__(self, output_path, seed, local_rank):
        super().__init__(output_path, seed, local_rank, "custom")
        self.raw_datasets = {"train": [{"q": f"red {n}", "good": "cat", "bad": "dog"} for n in range(40)]}

    def get_prompt(self, sample):
        return " Human: " + sample["q"] + " Assistant:"

    def get_chosen(self, sample):
        return " " + sample["good"]

    def get_rejected(self, sample):
        return " " + sample["bad"]
"""


@pytest.fixture
def custom(model_folder):
    def arguments(source=MINIMAL):
        Path("mine.py").write_text(source)
        return flags(dataset_module="mine.py", data_path="custom", model_name_or_path=model_folder("gpt2"))

    return arguments


def test_the_minimal_subclass_feeds_every_phase(custom, capsys):
    assert main(["prepare", "--json", *custom()]) == 0
    phases = json.loads(capsys.readouterr().out)["phases"]
    assert [(phase["train"], phase["eval"]) for phase in phases.values()] == [(7, 1), (14, 2), (14, 2)]
    loader = get_raw_dataset("custom", "cache", 1, -1)
    assert loader.get_prompt_and_rejected(loader.get_train_data()[0]) == " Human: red 0 Assistant: dog"


def test_the_next_stage_runs_the_module_only_for_the_user_who_asked_for_it(custom, tmp_path, monkeypatch):
    assert main(["sft", *custom(), "--max_steps", "1"]) == 0
    assert resolve(RewardConfig, [], {}).dataset_module == [str(tmp_path / "mine.py")]
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "someone-else"))
    with pytest.raises(ValueError, match="not run unasked"):
        resolve(RewardConfig, [], {})
    assert resolve(RewardConfig, [], {"dataset_module": ["mine.py"]}).data_path == ["custom"]
    assert resolve(RewardConfig, [], {"data_path": ["other.jsonl"]}).dataset_module is None


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('sample["bad"]', 'sample["worse"]', "custom, row 1: KeyError: 'worse' in get_rejected ({file}, line 17)"),
        ('" " + sample["good"]', "[1]", 'custom, row 1: message 1 in "get_chosen"'),
        ("def get_prompt", "def prompt", "Custom needs a get_prompt"),
        ("(self, output_path, seed, local_rank)", "(self, path)", "missing 1 required positional argument: 'path'"),
        ("range(40)", "open('gone')", "failed to start with FileNotFoundError"),
        ("from data_utils", "from nowhere", "No module named 'nowhere' in <module> ({file}, line 2)"),
        ("def get_chosen", "de get_chosen", "mine.py failed with SyntaxError"),
        ("Custom(PromptRawDataset)", "Custom", "must be a subclass of PromptRawDataset"),
        ('@register_dataset("custom")', "@register_dataset", "needs a name"),
        ('@register_dataset("custom")', '@register_dataset("example")', "The name example is taken"),
        ('@register_dataset("custom")', '@register_dataset("custon")', "known names are example, custon, Dahoas/"),
        ('{"train": ', '{"rows": ', 'set raw_datasets["train"]'),
        ('[{"q": f"red {n}", "good": "cat", "bad": "dog"} for n in range(40)]', "map(dict, [{}])", "data changed"),
    ],
)
def test_a_fault_in_a_users_module_gives_one_message(old, new, message, custom, capsys, tmp_path):
    arguments = custom(MINIMAL.replace(old, new))
    capsys.readouterr()
    assert main(["prepare", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message.format(file=tmp_path / "mine.py") in line


def test_a_class_gets_the_arguments_that_it_takes():
    def given(initialise):
        name = f"loader{id(initialise)}"
        register_dataset(name)(type(name, (PromptRawDataset,), {"__init__": initialise}))
        return [value for value in get_raw_dataset(name, "out", 5, 2).taken if value != name]

    forms = [
        lambda self: setattr(self, "taken", []),
        lambda self, a, b, c, d: setattr(self, "taken", [a, b, c, d]),
        lambda self, *arguments: setattr(self, "taken", arguments),
        lambda self, path="own.csv", *, seed, **rest: setattr(self, "taken", [path, seed]),
    ]
    assert list(map(given, forms)) == [[], ["out", 5, 2], ["out", 5, 2], ["own.csv", 5]]


def test_an_installed_package_registers_through_its_entry_point(tmp_path, monkeypatch):
    Path("site/shop-1.0.dist-info").mkdir(parents=True)
    Path("site/shop-1.0.dist-info/METADATA").write_text("Name: shop\nVersion: 1.0\n")
    Path("site/shop-1.0.dist-info/entry_points.txt").write_text("[d3rlhf.datasets]\ntickets = shop_data:Custom\n")
    Path("site/shop_data.py").write_text(MINIMAL.replace('@register_dataset("custom")', ""))
    monkeypatch.syspath_prepend(tmp_path / "site")
    with pytest.raises(DataError, match='Did you mean "tickets"'):
        read("ticket")
    assert "shop_data" not in sys.modules
    assert read("tickets")[0] == asked("red 0", "cat", "dog")


def test_a_class_that_joins_its_own_texts_or_asks_for_a_missing_test_split_works():
    class Joined(PromptRawDataset):
        raw_datasets = {"train": [("red", "cat")]}  # noqa: RUF012

        def get_eval_data(self):
            return self.raw_datasets["test"]

        def get_prompt(self, sample):
            return f" Human: {sample[0]} Assistant:"

        def get_prompt_and_chosen(self, sample):
            return f" Human: {sample[0]} Assistant: {sample[1]}"

    assert (read(Joined()), read(Joined(), held_out=True)) == ([asked("red", "cat")], [])


def test_the_short_form_gives_a_phase_all_the_rows(data_file, tokenizer_of):
    loader, tokenizer = get_raw_dataset(data_file), tokenizer_of("gpt2")
    for phase, key in ((1, "labels"), ("reward", "rejected"), (3, "prompt")):
        train, held_out = create_prompt_dataset(loader, phase, tokenizer=tokenizer)
        assert (len(train), len(held_out), key in train[0]) == (54, 6, True)
    shared = create_prompt_dataset(raw_dataset=loader, phase=1, tokenizer=tokenizer, data_split="1,1,1")
    assert sum(map(len, shared)) == 20
    long_form = create_prompt_dataset(0, [data_file], "2,4,4", "cache", 1, 5, tokenizer, 64, "<|endoftext|>", [], False)
    assert sum(map(len, long_form)) == 12
