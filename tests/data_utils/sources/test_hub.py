"""`datasets` itself loads each name here, from a folder of that name that holds rows in the data set's schema."""

import shutil
from pathlib import Path

import datasets
import pytest
from reading import WRITERS, asked, read, source_of

from data_utils import create_prompt_dataset, get_raw_dataset
from data_utils.errors import DataError
from data_utils.sources.named import NAMED_DATASETS

MARKED = "\n\nHuman: q\n\nAssistant:"
PAIR, ANSWERED = asked("q", "good", "bad"), asked("q", "good")
HH = {"prompt": MARKED, "response": " other", "chosen": " good", "rejected": " bad"}
MIRACL = {"query_id": "1", "query": "q", "positive_passages": [{"docid": "1", "text": "good", "title": "t"}]}
MKQA = {
    "query": "english",
    "queries": {"zh_cn": "问", "ja": "問"},
    "answers": {"zh_cn": [{"type": 0, "text": "答"}], "ja": [{"type": 0, "text": None}]},
}
# By name: the eval split, and rows with what each must become.
SCHEMAS = {
    "Dahoas/rm-static": ("test", [(HH, PAIR)]),
    "Dahoas/full-hh-rlhf": ("test", [(HH, PAIR)]),
    "Dahoas/synthetic-instruct-gptj-pairwise": (None, [({"prompt": "q", "chosen": "good", "rejected": "bad"}, PAIR)]),
    "yitingxie/rlhf-reward-datasets": (
        "test",
        [({"prompt": "\n\nHuman: q\n\n", "chosen": "Assistant: good", "rejected": "Assistant: bad"}, PAIR)],
    ),
    "openai/webgpt_comparisons": (
        None,
        [
            (
                {"question": {"id": "1", "full_text": "q"}, "answer_0": first, "answer_1": second}
                | {"score_0": score, "score_1": -score},
                example,
            )
            for first, second, score, example in [
                ("good [1]", "bad (see) [2, 3]", 0.5, PAIR),
                ("bad", "good", -1.0, PAIR),
                ("good", "bad", 0.0, PAIR._replace(tied=True)),
            ]
        ],
    ),
    "stanfordnlp/SHP": (
        "validation",
        [
            ({"history": "q", "human_ref_A": "good", "human_ref_B": "bad", "labels": 1, "score_A": 9}, PAIR),
            ({"history": "q", "human_ref_A": "bad", "human_ref_B": "good", "labels": 0, "score_A": 1}, PAIR),
        ],
    ),
    "pvduy/sharegpt_alpaca_oa_vicuna_format": (
        "test",
        [
            ({"prompt": "USER: q\nASSISTANT:", "label": "good"}, ANSWERED),
            ({"prompt": "USER: q ASSISTANT:", "label": None}, asked("q")),
        ],
    ),
    "wangrui6/Zhihu-KOL": (None, [({"INSTRUCTION": "q", "RESPONSE": "good", "SOURCE": "Zhihu"}, ANSWERED)]),
    **{
        f"Cohere/miracl-{language}-queries-22-12": (
            "dev",
            [(MIRACL | {"negative_passages": [{"text": "bad"}]}, PAIR), (MIRACL | {"negative_passages": []}, ANSWERED)],
        )
        for language in ("zh", "ja")
    },
    "Hello-SimpleAI/HC3-Chinese": (
        None,
        [({"question": "q", "human_answers": ["good", "other"], "chatgpt_answers": ["x"]}, ANSWERED)],
    ),
    "mkqa-Chinese": (None, [(MKQA, asked("问", "答"))]),
    "mkqa-Japanese": (None, [(MKQA, asked("問"))]),
    "lmqg/qg_jaquad": ("validation", [({"question": "q", "sentence": "good", "answer": "x"}, ANSWERED)]),
    "lmqg/qag_jaquad": ("validation", [({"questions": ["q", "x"], "paragraph": "good", "answers": ["x"]}, ANSWERED)]),
}


@pytest.fixture(autouse=True)
def own_datasets_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")


def publish(folder, config="default", **splits):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for split, rows in splits.items():
        WRITERS["rows.parquet"](Path(folder, f"{split}.parquet"), rows)
    files = "".join(f"  - {{split: {split}, path: {split}.parquet}}\n" for split in splits)
    Path(folder, "README.md").write_text(f"---\nconfigs:\n- config_name: {config}\n  data_files:\n{files}---\n")


@pytest.fixture
def hub(monkeypatch):
    """Stands a folder in for the Hub."""
    load = datasets.load_dataset
    monkeypatch.setattr(datasets, "load_dataset", lambda name, config: load(str(Path("hub/main", name)), config))


@pytest.mark.parametrize("name", NAMED_DATASETS)
def test_each_named_data_set_is_mapped(name):
    eval_split, cases = SCHEMAS[name]
    rows, examples = map(list, zip(*cases, strict=True))
    entry = NAMED_DATASETS[name]
    publish(entry.hub_name or name, entry.config or "default", train=rows, **{eval_split or "test": rows[:1]})
    assert read(name) == examples
    assert read(name, held_out=True) == (examples[:1] if eval_split else [])
    loader = get_raw_dataset(name, "cache", 1, -1)
    assert loader.get_prompt(loader.get_train_data()[0]) == f"\n\nHuman: {examples[0].prompt[0].content}\n\nAssistant:"


def test_local_jsonfile_needs_both_its_files():
    Path("data").mkdir()
    WRITERS["array.json"](Path("data/train.json"), [HH])
    with pytest.raises(DataError, match=r"needs data/eval\.json"):
        read("local/jsonfile")
    WRITERS["lines.json"](Path("data/eval.json"), [{"prompt": "q", "chosen": "good", "rejected": None}])
    assert (read("local/jsonfile"), read("local/jsonfile", held_out=True)) == ([PAIR], [ANSWERED])


def test_any_other_name_is_recognised_and_its_cache_follows_its_rows(hub, tokenizer_of):
    def build(answer):
        shutil.rmtree("datasets", ignore_errors=True)  # a folder has no revision by which `datasets` would see a change
        publish(
            "hub/main/some/rows", "main", train=[{"q": "red", "answer": answer}], test=[{"q": "blue", "answer": "x"}]
        )
        train, held_out = create_prompt_dataset("some/rows:main", 1, tokenizer_of("gpt2"), data_columns={"prompt": "q"})
        return train.report.was_cached, len(train), len(held_out)

    assert [build(answer) for answer in ("cat", "cat", "dog")] == [(False, 1, 1), (True, 1, 1), (False, 1, 1)]


def test_splits_with_other_names_are_listed_and_can_be_chosen(hub):
    publish("hub/main/some/rows", train_prefs=[HH], test_prefs=[{**HH, "chosen": " fine"}])
    with pytest.raises(DataError, match=r'only "train_prefs", "test_prefs".*some/rows@TRAIN_SPLIT'):
        read("some/rows")
    assert read("some/rows@train_prefs,test_prefs", held_out=True) == [asked("q", "fine", "bad")]


def test_a_name_that_the_hub_lacks_lists_the_known_ones_and_a_wrong_path_is_not_looked_up():
    with pytest.raises(DataError, match=r'cannot be loaded from the Hub.*Did you mean "Dahoas/rm-static"'):
        read("Dahoas/rm-statc")
    Path("data").mkdir()
    for name in ("data/pairs", "other/pairs.jsonl", "./nowhere"):
        with pytest.raises(DataError, match="does not exist"):
            source_of(name)
