"""With no flags: the data is used, answers are whole, and held out means never trained on."""

import json
import random
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
import tiny
import torch
import transformers
from runs import flags, steps

from data_utils import create_prompt_dataset
from training import RewardConfig, SFTConfig, run_reward, run_sft
from training.cli import main
from training.trainer.data.phase_data import PhaseData
from training.trainer.memory import budget

BY_LENGTH = ["--reward_function", "rewards.py:characters"]
SHORT = ["--max_answer_seq_len", "2"]


class Stage(NamedTuple):
    train: set[int]
    held_out: set[int]
    data: PhaseData
    summary: dict
    out: str


def numbered(numbers, columns=("prompt", "chosen", "rejected")):
    rows = [{"prompt": f"cat #{number}#", "chosen": "red good", "rejected": "blue bad"} for number in numbers]
    return [{name: row[name] for name in columns} for row in rows]


def write(rows, name="rows.jsonl"):
    return tiny.write_rows(Path(name), rows)


def numbers_in(texts):
    return {int(number) for text in texts for number in re.findall(r"#(\d+)#", text)}


def last_numbers(dataset, tokenizer):
    key = {1: "input_ids", 2: "chosen", 3: "prompt"}[dataset.phase]
    return {int(re.findall(r"#(\d+)#", tokenizer.decode(row[key]))[-1]) for row in dataset}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A model of 2,048 positions."""
    folder = tmp_path_factory.mktemp("roomy")
    tokenizer = tiny.make_tokenizer("qwen2", folder)
    config = tiny.make_config("qwen2", tokenizer)
    config.max_position_embeddings = 2048
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    return tiny.stopping_early(folder / "model", folder / "stopping")


@pytest.fixture
def stage(base, monkeypatch, capsys):
    """Runs a command for one step, and returns the rows that its last stage had."""
    Path("rewards.py").write_text("def characters(completions, **_): return [len(each) for each in completions]")
    opened, counts = [], PhaseData.counts
    monkeypatch.setattr(PhaseData, "counts", lambda self: opened.append(self) or counts(self))
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)

    def call(command, *arguments, **values):
        capsys.readouterr()
        assert main([command, *arguments, *flags(max_steps=1, **values)]) == 0
        folder = values.get("output_dir", f"output/{command.replace('train', 'ppo')}")
        summary = json.loads(Path(folder, "summary.json").read_text())
        sides = (last_numbers(side, tokenizer) for side in opened[-1][:2])
        return Stage(*sides, opened[-1], summary, capsys.readouterr().out)

    return call


@pytest.fixture
def chain(stage, base):
    def run(rows, **values):
        first = stage("sft", model_name_or_path=base, data_path=write(rows), **values)
        return first, stage("reward"), stage("ppo", *SHORT)

    return run


def evaluated(*arguments):
    assert main(["eval", *arguments, "--output", "eval.json", "--overwrite"]) == 0
    found = json.loads(Path("eval.json").read_text())
    return found, numbers_in(row["prompt"] for row in found["answers"])


def sizes(*stages):
    return [(len(each.train), len(each.held_out)) for each in stages]


def test_sft_takes_all_rows_that_have_no_rejected_answer_and_rl_follows_on_with_the_same_held_out(stage, base):
    sft = stage("sft", model_name_or_path=base, data_path=write(numbered(range(100), ("prompt", "chosen"))))
    assert sizes(sft) == [(90, 10)]
    assert "sft: 90 training rows" in sft.out
    assert "of 100 read" in sft.out
    assert "Next: d3rlhf chat --model_name_or_path output/sft" in sft.out
    assert "after 16 of its 90 training rows" in sft.out
    grpo = stage("ppo", *SHORT, *BY_LENGTH, advantage="grpo")
    assert (grpo.train, grpo.held_out) == (sft.train, sft.held_out)
    assert evaluated(*BY_LENGTH)[1] == sft.held_out


@pytest.mark.slow
@pytest.mark.parametrize("earlier_split", [None, "2,4,4"])
def test_dpo_and_rl_take_all_rows_from_a_model_that_never_saw_them(earlier_split, stage, base):
    if earlier_split:
        other = write(numbered(range(500, 600)), "other.jsonl")
        stage("sft", model_name_or_path=base, data_path=other, data_split=earlier_split)
    start, path = "output/sft" if earlier_split else base, write(numbered(range(100)))
    dpo = stage("dpo", model_name_or_path=start, data_path=path)
    grpo = stage("ppo", *SHORT, *BY_LENGTH, actor_model_name_or_path=start, data_path=path, advantage="grpo")
    assert sizes(dpo, grpo) == [(90, 10), (90, 10)]
    assert evaluated(*BY_LENGTH)[1] == grpo.held_out


@pytest.mark.slow
def test_pairs_keep_2_4_4_in_a_chain_and_a_last_stage_takes_the_share_of_the_one_that_it_replaces(chain, stage):
    sft, reward, ppo = chain(numbered(range(100)))
    assert sizes(sft, reward, ppo) == [(18, 2), (36, 4), (36, 4)]
    assert len(set().union(*sft[:2], *reward[:2], *ppo[:2])) == 100
    found, judged = evaluated()
    assert (judged, found["overlap"]) == (ppo.held_out, 0)
    for last in (stage("dpo"), stage("ppo", *SHORT, *BY_LENGTH, output_dir="output/own")):
        assert last.train | last.held_out == set(range(100)) - sft.train - sft.held_out


@pytest.mark.slow
def test_in_a_blend_each_row_goes_to_a_stage_that_can_use_it(stage, base):
    files = [
        write(numbered(range(100)), "pairs.jsonl"),
        write(numbered(range(100, 150), ("prompt", "chosen")), "answers.jsonl"),
        write(numbered(range(150, 170), ("prompt",)), "prompts.jsonl"),
    ]
    ppo = stage("train", *SHORT, "--data_path", *files, model_name_or_path=base)
    counts = [json.loads(Path("output", name, "summary.json").read_text())["data"] for name in ("sft", "reward", "ppo")]
    assert [(each["train"], each["eval"], each["dropped"]) for each in counts] == [
        (63, 7, {}),
        (36, 4, {}),
        (54, 6, {}),
    ]
    assert set(range(150, 170)) <= ppo.train | ppo.held_out


def test_a_given_split_follows_a_file_that_has_moved_and_grown(stage, base):
    stage("sft", model_name_or_path=base, data_path=write(numbered(range(100))), data_split="6,2,2")
    reward = stage("reward", data_path=write(numbered(range(105)), "moved.jsonl"))
    assert (len(reward.train | reward.held_out), reward.summary["data"]["data_split"]) == (21, "6,2,2")


def test_the_python_api_keeps_the_phases_apart_with_no_split(base):
    common = {"data_path": [write(numbered(range(100)))], "max_steps": 1}
    summaries = run_sft(SFTConfig(model_name_or_path=base, **common)), run_reward(RewardConfig(**common))
    assert [summary["data"]["train"] for summary in summaries] == [18, 36]


@pytest.mark.slow
@pytest.mark.parametrize("numbers", [range(420), range(20, 400), range(100, 500)])
def test_after_the_file_has_changed_nothing_that_was_trained_on_is_held_out(numbers, chain, stage):
    sft, reward, ppo = chain(numbered(range(400)))
    write(numbered(numbers))
    found, judged = evaluated()
    assert len(judged) >= 8
    assert not judged & (sft.train | reward.train | ppo.train)
    assert found["overlap"] == 0

    again = stage("ppo", *SHORT, actor_model_name_or_path="output/ppo/actor", output_dir="output/again")
    assert len(again.held_out) >= 8
    assert not again.held_out & (sft.train | reward.train | ppo.train)


@pytest.mark.slow
@pytest.mark.parametrize("change", [{"data_seed": 5}, {"data_split": "1,0,0"}, {"eval_fraction": 0.5}])
def test_nor_under_another_split_nor_once_the_run_around_the_model_is_gone(change, chain, stage):
    sft, reward, ppo = chain(numbered(range(200)))
    shutil.copytree("output/ppo/actor", "published")
    shutil.rmtree("output")
    later = stage("sft", model_name_or_path="published", data_path="rows.jsonl", **change)
    assert later.held_out
    assert not later.held_out & (sft.train | reward.train | ppo.train)


@pytest.mark.slow
def test_nor_what_only_the_judge_or_an_eval_split_has_in_common_with_training(stage, base):
    path = write(numbered(range(100)))
    dpo = stage("dpo", model_name_or_path=base, data_path=path, eval_fraction=0.3)
    judge = stage("reward", model_name_or_path=base, data_path=path, data_seed=9)
    assert judge.train & dpo.held_out
    assert evaluated("output/dpo", *SHORT)[1] <= dpo.held_out - judge.train
    assert evaluated("output/dpo", *SHORT, "--all_rows", "--data_path", path)[0]["overlap"] == len(
        dpo.train | judge.train
    )

    Path("own").mkdir()
    write(numbered(range(200, 220)), "own/train.jsonl")
    write(numbered(range(100)), "own/test.jsonl")
    assert stage("sft", model_name_or_path="output/dpo", data_path="own", data_split="1,0,0").held_out == dpo.held_out


def dialogues(count, seed, opening=()):
    """A row for each answer of each dialogue, of which some are missing. Question 10 d + t is turn t of dialogue d."""
    generator, rows = random.Random(seed), []
    for dialogue in range(count):
        turns = list(opening)
        for turn in range(generator.randint(1, 4)):
            turns.append({"role": "user", "content": f"cat #{10 * dialogue + turn}#"})
            if generator.random() < 0.8:
                rows.append({"prompt": list(turns), "chosen": "red", "rejected": "blue"})
            turns.append({"role": "assistant", "content": generator.choice(["red", "blue"])})
    generator.shuffle(rows)
    return rows


@pytest.mark.slow
@pytest.mark.parametrize("opening", ["none", "few-shot", "few-shot that is a row too"])
@pytest.mark.parametrize("seed", range(3))
def test_dialogues_that_continue_one_another_land_in_one_place(seed, opening, base):
    shots = [{"role": role, "content": text} for text in ("dog", "bird") for role in ("user", "assistant")]
    rows = dialogues(120, seed, () if opening == "none" else shots)
    own = [{"prompt": [{"role": "user", "content": "dog"}], "chosen": "#9999#", "rejected": "#9999# no"}]
    path = write(rows + own * (opening == "few-shot that is a row too"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    places = []
    for phase, key in ((1, "input_ids"), (2, "chosen"), (3, "prompt")):
        train, held_out = create_prompt_dataset(-1, path, "1,1,1", None, phase, seed, tokenizer, 512, eval_fraction=0.3)
        for side in (train, held_out):
            places.append({number // 10 for number in numbers_in(tokenizer.decode(row[key]) for row in side)})
        assert 999 not in places[-1]
        assert len(places[-1]) >= 9
    assert sum(map(len, places)) == len(set().union(*places))


def test_an_sft_only_source_does_not_train_on_the_turns_that_another_phase_holds(base):
    rows = dialogues(60, 0)
    shared, extra = (write(rows[start::2], f"{start}.jsonl") for start in (0, 1))
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    places = [
        {number // 10 for number in last_numbers(side, tokenizer)}
        for phase in (1, 2, 3)
        for side in create_prompt_dataset(-1, shared, "1,1,1", None, phase, 1, tokenizer, 512, None, extra)
    ]
    assert sum(map(len, places)) == len(set().union(*places))


def test_a_prompt_that_was_an_earlier_turn_in_another_file_is_not_held_out(stage, base):
    rows = dialogues(80, 1)
    path = write([row for row in rows if len(row["prompt"]) > 1])
    first = stage("sft", model_name_or_path=base, data_path=path, data_split="1,0,0", output_dir="first")
    openings = write(numbered(range(0, 800, 10)), "openings.jsonl")
    second = stage("dpo", model_name_or_path="first", data_path=openings, data_split="0,1,0")
    assert second.held_out
    assert not {number // 10 for number in second.held_out} & {number // 10 for number in first.train}


@pytest.mark.slow
def test_a_replaced_baseline_or_judge_is_named(chain, stage, base, capsys):
    chain(numbered(range(100)))
    stage("reward", "--overwrite", learning_rate=1e-2)
    assert any("reward has been replaced" in note for note in evaluated()[0]["notes"])
    stage("sft", "--overwrite", model_name_or_path=base, data_path="rows.jsonl", learning_rate=1e-2)
    assert main(["eval"]) == 2
    assert f"{Path('output/sft').resolve()} has been replaced" in capsys.readouterr().err
    found, _ = evaluated("--baseline_model_name_or_path", "output/sft")
    assert any("sft has been replaced" in note for note in found["notes"])


def long_answers(count, words):
    generator = random.Random(0)
    answers = {side: tiny.sentence(generator, words, words) for side in ("chosen", "rejected")}
    return [row | answers for row in numbered(range(count))]


@pytest.mark.slow
@pytest.mark.parametrize("command", ["sft", "reward", "dpo"])
def test_long_answers_are_whole_and_end_with_the_stop_token(command, stage, base):
    done = stage(command, model_name_or_path=base, data_path=write(long_answers(12, 700)))
    stop = transformers.AutoTokenizer.from_pretrained(base).convert_tokens_to_ids("<|im_end|>")
    sequences = [row["input_ids" if command == "sft" else "chosen"] for row in done.data.train]
    assert all(len(ids) > 700 and ids[-1] == stop for ids in sequences)
    assert done.summary["data"]["cut"] == {}


def test_what_the_context_cuts_is_counted_in_the_summary_and_the_report(stage, base):
    path = write(long_answers(3, 2500) + numbered(range(3, 9)))
    done = stage("sft", model_name_or_path=base, data_path=path, data_split="1,0,0")
    assert (done.summary["data"]["cut"], done.summary["data"]["lengths"]["max"]) == ({"end of answer removed": 3}, 2048)
    assert "Cut 3: end of answer removed" in Path("output/sft/report.html").read_text()


@pytest.mark.slow
def test_memory_cuts_the_passes_before_it_cuts_rows_and_a_resume_keeps_its_limit(stage, base, monkeypatch):
    given = {"model_name_or_path": base, "data_path": write(long_answers(12, 1500)), "data_split": "1,0,0"}
    whole = stage("sft", **given, output_dir="whole")
    monkeypatch.setattr(budget, "_runtime_bytes", lambda device: 0)
    monkeypatch.setattr("training.models.passes._CPU_PASS_BYTES", 10**9)  # as on a GPU
    with monkeypatch.context() as small:
        small.setattr(budget, "capacity", lambda device: 40 * 10**6)
        in_passes = stage("sft", **given, output_dir="in-passes")
        assert (in_passes.summary["data"]["cut"], in_passes.summary["estimated_bytes"] < 40 * 10**6) == ({}, True)
        assert steps("in-passes")[0]["loss"] == pytest.approx(steps("whole")[0]["loss"], rel=1e-5)
        small.setattr(budget, "capacity", lambda device: 14 * 10**6)
        cut = stage("sft", **given, output_dir="cut")
        assert "finished already" in stage("sft", "--resume", **given, output_dir="whole").out
    assert whole.summary["data"]["lengths"]["max"] > cut.summary["data"]["lengths"]["max"] == 1024
    assert cut.summary["data"]["cut"] == {"end of answer removed": 12}
    assert "finished already" in stage("sft", "--resume", **given, output_dir="cut").out


@pytest.mark.slow
def test_sampled_answers_have_room_for_those_of_the_data_and_prompts_stay_whole(stage, base):
    rows = [row | {"prompt": "dog " * 300 + row["prompt"]} for row in long_answers(10, 600)]
    never_stops = shutil.copytree(base, "never-stops")
    Path(never_stops, "generation_config.json").unlink()
    sft = stage("sft", model_name_or_path=never_stops, data_path=write(rows))
    Path("rewards.py").write_text("def characters(completion_ids): return [len(each) > 256 for each in completion_ids]")
    ppo = stage("ppo", *BY_LENGTH)
    limit = ppo.summary["data"]["max_answer_length"]
    assert 600 < limit < 1024
    assert steps("output/ppo")[0]["reward"] > 0
    assert (sft.summary["data"]["cut"], ppo.summary["data"]["cut"]) == ({}, {})
    found, _ = evaluated(*BY_LENGTH)
    assert (found["settings"]["max_answer_seq_len"], found["cut"]) == (limit, {})


def test_a_damaged_or_newer_record_is_refused_by_name(stage, base, capsys):
    stage("sft", model_name_or_path=base, data_path=write(numbered(range(30))))
    record = Path("output/sft/seen_prompts.arrow")
    content = record.read_bytes()
    assert b"cat" not in content
    for changed, message in (
        (content[:-20], "is damaged"),
        (content.replace(b'version": 1', b'version": 7'), "Upgrade"),
    ):
        record.write_bytes(changed)
        assert main(["reward"]) == 2
        assert re.search(f"seen_prompts.arrow .*{message}", capsys.readouterr().err)


def test_a_model_that_has_lost_its_record_is_still_not_tested_on_its_default_share(stage, base):
    sft = stage("sft", model_name_or_path=base, data_path=write(numbered(range(200))))
    shutil.copytree("output/sft", "bare", ignore=shutil.ignore_patterns("*.arrow", "*.yaml"))
    for command, rows in (("reward", 120), ("dpo", 200)):
        later = stage(command, model_name_or_path="bare", data_path="rows.jsonl")
        assert sizes(later) == [(0.9 * rows, 0.1 * rows)]
        assert not later.held_out & sft.train


def test_no_share_is_kept_for_an_sft_stage_that_never_ran(stage, base):
    first = stage("dpo", model_name_or_path=base, data_path=write(numbered(range(100))))
    second = stage("dpo", model_name_or_path="output/dpo", output_dir="again")
    assert (second.train, second.held_out) == (first.train, first.held_out)


def test_a_tree_of_dialogues_is_split_below_the_openings_that_many_have(base):
    rows = [
        {"prompt": "".join(f"\n\nHuman: {text}\n\nAssistant: red" for text in ("hi", n // 36, n // 6, f"#{n}#"))[:-4]}
        for n in range(216)
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    sides = create_prompt_dataset(-1, write(rows), "0,0,1", None, 3, 1, tokenizer, 512)
    train, held_out = ({number // 6 for number in last_numbers(side, tokenizer)} for side in sides)
    assert (len(train), len(held_out), train & held_out) == (32, 4, set())


def test_an_eval_split_without_rejected_answers_serves_ppo_too(stage, base):
    Path("own").mkdir()
    write(numbered(range(50)), "own/train.jsonl")
    write(numbered(range(50, 60), ("prompt", "chosen")), "own/test.jsonl")
    assert stage("train", *SHORT, model_name_or_path=base, data_path="own").held_out == set(range(50, 60))


@pytest.mark.slow
def test_answers_that_fill_the_context_yield_to_the_longer_prompts_of_an_evaluation(stage, model_folder):
    given = {"actor_model_name_or_path": model_folder("qwen2"), "data_path": write(numbered(range(4)))}
    limit = stage("ppo", *BY_LENGTH, **given).summary["data"]["max_answer_length"]
    longer = write([{"prompt": "dog " * 40 + "#7#"}], "longer.jsonl")
    found, _ = evaluated(*BY_LENGTH, "--all_rows", "--data_path", longer)
    assert 128 < found["settings"]["max_answer_seq_len"] < limit < 256
    assert found["cut"] == {}


@pytest.mark.slow
def test_case_and_spacing_make_no_prompt_new(chain, stage, base):
    sft, reward, ppo = chain(numbered(range(200)))
    retyped = [row | {"prompt": row["prompt"].replace("cat ", "Cat\u00a0 ")} for row in numbered(range(200))]
    write(retyped)
    found, judged = evaluated()
    assert judged
    assert not judged & (sft.train | reward.train | ppo.train)
    assert any("data has changed" in note for note in found["notes"])
    both = stage("dpo", model_name_or_path=base, data_path=write(retyped + numbered(range(200))))
    assert sizes(both) == [(180, 20)]
