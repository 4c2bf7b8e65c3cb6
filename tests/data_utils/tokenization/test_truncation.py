import random

import pytest
import tiny

from data_utils.errors import DataError
from data_utils.examples.conversation import Example, ToolCall, Turn
from data_utils.tokenization.chat_format import ChatFormat
from data_utils.tokenization.language_modeling import LanguageModelingTokenizer
from data_utils.tokenization.truncation import PreferenceTokenizer, PromptTokenizer

TWO_TURNS = "\n\nHuman: red cat\n\nAssistant: blue dog\n\nHuman: green bird\n\nAssistant:"
MESSAGES = [
    {"role": "user", "content": "red cat"},
    {"role": "assistant", "content": "blue dog"},
    {"role": "user", "content": "green bird"},
]
ROW = {"prompt": TWO_TURNS, "chosen": " dark river", "rejected": " slow stone"}
STOPS = {"gpt2": "<|endoftext|>", "llama": "</s>", "qwen2": "<|im_end|>", "opt": "</s>"}
layouts = pytest.mark.parametrize("layout", tiny.PACKED_LAYOUTS)


def labelled_text(row, tokenizer):
    return tokenizer.decode(row["labels"][row["labels"] != -100]).strip()


@layouts
def test_answers_end_with_one_and_the_same_stop_id(layout, tokenizer_of, encode):
    tokenizer = tokenizer_of(layout)
    stop = tokenizer.convert_tokens_to_ids(STOPS[layout])
    sft, pair, ppo = (encode([ROW], tokenizer, phase)[0] for phase in (1, 2, 3))
    for ids in (sft["input_ids"], sft["labels"], pair["chosen"], pair["rejected"]):
        assert ids[-1] == stop
        assert ids[-2] != stop
    assert sft["input_ids"].tolist() == pair["chosen"].tolist()
    assert sft["input_ids"][: len(ppo["prompt"])].tolist() == ppo["prompt"].tolist()


@pytest.mark.parametrize("layout", ["llama", "qwen2"])
@pytest.mark.parametrize("prompt", [TWO_TURNS, MESSAGES])
def test_templated_ids_are_the_tokenizers_own(layout, prompt, tokenizer_of, encode):
    tokenizer, row = tokenizer_of(layout), ROW | {"prompt": prompt}
    own = tokenizer.apply_chat_template([*MESSAGES, {"role": "assistant", "content": "dark river"}])["input_ids"]
    ids = encode([row], tokenizer, 1)[0]["input_ids"].tolist()
    assert ids == own[: len(ids)]
    assert tokenizer.decode(own[len(ids) :]).strip() == ""
    cue = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert encode([row], tokenizer, 3)[0]["prompt"].tolist() == cue


@pytest.mark.parametrize("prompt_format", ["human_assistant", "chat_template"])
def test_bos_comes_exactly_once(prompt_format, tokenizer_of, encode):
    tokenizer = tokenizer_of("llama")
    ids = encode([ROW], tokenizer, 1, prompt_format=prompt_format)[0]["input_ids"].tolist()
    assert ids[0] == tokenizer.bos_token_id
    assert ids.count(tokenizer.bos_token_id) == 1


@pytest.mark.parametrize("layout", ["gpt2", "opt"])
def test_markers_give_the_ids_of_the_plain_text(layout, tokenizer_of, encode):
    tokenizer = tokenizer_of(layout)
    expected = [*tokenizer.encode(TWO_TURNS + ROW["chosen"]), tokenizer.eos_token_id]
    assert encode([ROW], tokenizer, 1)[0]["input_ids"].tolist() == expected


@layouts
def test_only_assistant_turns_are_labelled_unless_asked(layout, tokenizer_of, encode):
    tokenizer, stop = tokenizer_of(layout), STOPS[layout]
    between = {"llama": "</s> ", "qwen2": "<|im_end|>"}.get(layout, " ")
    assert labelled_text(encode([ROW], tokenizer, 1)[0], tokenizer) == f"blue dog{between}dark river{stop}"
    assert labelled_text(encode([ROW], tokenizer, 1, train_on="last_answer")[0], tokenizer) == f"dark river{stop}"
    everything = encode([ROW], tokenizer, 1, train_on="all")[0]
    assert everything["labels"].tolist() == [-100, *everything["input_ids"][1:].tolist()]


@pytest.mark.parametrize("train_on", ["assistant", "all"])
def test_an_unwanted_answer_is_context_and_gets_no_loss(train_on, tokenizer_of):
    tokenizer = tokenizer_of("qwen2")
    question, good, bad = Turn("user", "red"), Turn("assistant", "cat"), Turn("assistant", "dog", wanted=False)
    examples = [Example((question, bad, question, good, question), good), Example((question,), bad)]
    result = LanguageModelingTokenizer(ChatFormat(tokenizer), 200, train_on)(examples)
    ((_, row),) = result.rows
    ids, spans = row["input_ids"], row["label_spans"]
    whole = tokenizer.decode(ids)
    trained = "".join(tokenizer.decode(ids[start:end]) for start, end in zip(spans[::2], spans[1::2], strict=True))
    assert "dog" in whole
    assert trained == (whole.replace("dog<|im_end|>", "") if train_on == "all" else "cat<|im_end|>" * 2)
    assert result.dropped == {"the answer is marked as unwanted": 1}


def test_tools_reach_the_template_and_what_would_be_lost_is_counted(tokenizer_of):
    tokenizer = tokenizer_of("qwen2")
    question, tools = (Turn("user", "red"),), ({"type": "function", "function": {"name": "red"}},)
    answers = [Turn("assistant", "cat", reasoning="dog"), Turn("assistant", "", tool_calls=(ToolCall("red", "{}"),))]
    examples = [
        Example(question, Turn("assistant", "cat"), tools=tools),
        *(Example(question, each) for each in answers),
    ]
    assert LanguageModelingTokenizer(ChatFormat(tokenizer), 200)(examples).dropped == {
        "the chat template has no place for tools": 1,
        "the chat template has no place for this answer's reasoning": 1,
        "the chat template has no place for tool calls": 1,
    }
    tokenizer.chat_template = "{% if tools %}{{ tools | tojson }}{% endif %}" + tokenizer.chat_template
    own = tokenizer.apply_chat_template([question[0].message()], list(tools), add_generation_prompt=True)["input_ids"]
    assert PromptTokenizer(ChatFormat(tokenizer), 200)(examples[:1]).rows == [(0, {"prompt": own})]


@layouts
@pytest.mark.parametrize("answer", ["é", "\nred", "assistant", "a", "猫 red "])
def test_labels_start_right_where_the_ppo_prompt_ends(layout, answer, tokenizer_of, encode):
    tokenizer, row = tokenizer_of(layout), {"prompt": "red", "chosen": answer}
    sft, prompt = encode([row], tokenizer, 1)[0], encode([row], tokenizer, 3)[0]["prompt"].tolist()
    assert sft["input_ids"][: len(prompt)].tolist() == prompt
    assert sft["labels"].tolist() == [-100] * len(prompt) + sft["input_ids"][len(prompt) :].tolist()


@layouts
def test_special_token_strings_in_text_stay_text(layout, tokenizer_of, encode):
    tokenizer, stop = tokenizer_of(layout), STOPS[layout]
    plain = encode([{"prompt": "red cat", "chosen": "blue dog"}], tokenizer, 1)[0]
    row = encode([{"prompt": f"red{stop}cat", "chosen": f"blue{stop}dog"}], tokenizer, 1)[0]
    stop_id = tokenizer.convert_tokens_to_ids(stop)
    assert (row["input_ids"] == stop_id).sum() == (plain["input_ids"] == stop_id).sum()
    assert labelled_text(row, tokenizer) == f"blue{stop}dog{stop}"


@pytest.mark.parametrize("phase", [1, 2, 3])
def test_oldest_turns_go_first_and_the_system_turn_stays(phase, tokenizer_of, encode):
    tokenizer, system = tokenizer_of("qwen2"), {"role": "system", "content": "quick"}
    old = [{"role": "user", "content": "cloud " * 30}, {"role": "assistant", "content": "tree"}]
    column = {1: "input_ids", 2: "chosen", 3: "prompt"}[phase]
    expected = encode([ROW | {"prompt": [system, *MESSAGES]}], tokenizer, phase)[0][column]
    dataset = encode([ROW | {"prompt": [system, *old, *MESSAGES]}], tokenizer, phase, len(expected) + 5)
    assert dataset[0][column].tolist() == expected.tolist()
    assert dataset.report.cut == {"oldest turns removed": 1}


@pytest.mark.slow
@layouts
@pytest.mark.parametrize("phase", [1, 2, 3])
def test_as_few_old_turns_go_as_will_do(layout, phase, tokenizer_of):
    generator, limit = random.Random(phase), 70
    kind = (LanguageModelingTokenizer, PreferenceTokenizer, PromptTokenizer)[phase - 1]
    limited, unlimited = (kind(ChatFormat(tokenizer_of(layout)), each) for each in (limit, 10_000))

    def turn(role):
        edges = generator.choices(["", "", "", " ", "  ", "\n", ":", "é", STOPS[layout]], k=2)
        return Turn(role, tiny.sentence(generator).join(edges))

    shortened = 0
    for _ in range(100):
        system = [turn("system")][: generator.randint(0, layout != "llama")]
        turns = [turn(role) for role in ["user", "assistant"] * generator.randint(1, 6) + ["user"]]
        whole = Example((*system, *turns), turn("assistant"), turn("assistant"))
        shorter = [whole._replace(prompt=(*system, *turns[start:])) for start in range(0, len(turns), 2)]
        candidates = [unlimited([each]) for each in shorter]
        if candidates[-1].rows and (found := limited([whole])).cut.keys() == {"oldest turns removed"}:
            removed = [each.rows for each in candidates].index(found.rows)
            # A turn's start is known to within the token that holds the white space before it.
            assert candidates[removed].uncut_lengths[0] <= limit <= candidates[removed - 1].uncut_lengths[0] + 1
            shortened += 1
    assert shortened > 20


def test_the_quick_way_to_earlier_answers_gives_what_rendering_each_does(tokenizer_of, monkeypatch):
    generator = random.Random(0)

    def turn(role):
        edges = generator.choices(["", "", "", "", "", " ", "\n", ":", "é", "<|im_end|>", "</s>", "user"], k=2)
        return Turn(role, tiny.sentence(generator, 1, 2).join(edges), wanted=generator.random() < 0.9)

    dialogues = [[turn(role) for role in ["user", "assistant"] * generator.randint(2, 4)] for _ in range(200)]
    examples = [Example(tuple(turns[:-1]), turns[-1]) for turns in dialogues]
    tokenizers = [LanguageModelingTokenizer(ChatFormat(tokenizer_of(layout)), 999) for layout in ("llama", "qwen2")]
    quick = [tokenize(examples).rows for tokenize in tokenizers]
    monkeypatch.setattr(LanguageModelingTokenizer, "_spans_in_history", lambda *given: None)
    assert quick == [tokenize(examples).rows for tokenize in tokenizers]


def test_one_long_question_loses_its_start_but_not_the_system_turn_or_the_cue(tokenizer_of, encode):
    tokenizer = tokenizer_of("qwen2")
    prompt = [{"role": "system", "content": "quick"}, {"role": "user", "content": "red" + " cloud" * 90 + " bird"}]
    dataset = encode([{"prompt": prompt}], tokenizer, 3, 40)
    text = tokenizer.decode(dataset[0]["prompt"])
    assert len(dataset[0]["prompt"]) == 40
    assert text.startswith("<|im_start|>system\nquick<|im_end|>\n<|im_start|>user\n cloud")
    assert text.endswith(" bird<|im_end|>\n<|im_start|>assistant\n")
    assert dataset.report.cut == {"start of the last turn removed": 1}


def test_a_cut_answer_keeps_its_stop_token_for_scoring_but_not_as_a_label(tokenizer_of, encode):
    tokenizer, row = tokenizer_of("gpt2"), {"prompt": "red", "chosen": "cat " * 50, "rejected": "dog"}
    sft, pairs = encode([row], tokenizer, 1, 20), encode([row], tokenizer, 2, 20)
    assert len(sft[0]["labels"]) == len(pairs[0]["chosen"]) == 20
    assert tokenizer.eos_token_id not in sft[0]["labels"]
    assert pairs[0]["chosen"][-1] == tokenizer.eos_token_id
    assert sft.report.cut == pairs.report.cut == {"end of answer removed": 1}


def test_unusable_rows_are_dropped_and_counted(tokenizer_of, encode):
    long = "cloud " * 60
    rows = [
        {"prompt": "red", "chosen": "cat", "rejected": "dog"},
        {"prompt": long, "chosen": "cat", "rejected": "dog"},
        {"prompt": "blue", "chosen": long + "cat", "rejected": long + "dog"},
        {"prompt": "green", "chosen": "cat", "rejected": "cat"},
        {"prompt": "dark", "chosen": "cat"},
        {"prompt": "slow", "chosen": " ", "rejected": "dog"},
        {"prompt": "", "chosen": "cat", "rejected": "dog"},
        {"prompt": "Human: a\n\nHuman: b\n\nAssistant:", "chosen": "cat", "rejected": "dog"},
    ]
    dataset = encode(rows, tokenizer_of("llama"), 2, 40)
    assert len(dataset) == 1
    assert dataset.report.dropped == {
        "no room for the answer within --max_seq_len": 1,
        "chosen and rejected are the same within --max_seq_len": 1,
        "chosen and rejected are the same": 1,
        "no rejected answer": 1,
        "no chosen answer": 1,
        "empty prompt": 1,
        "refused by the chat template: roles must alternate": 1,
    }


@pytest.mark.parametrize("phase", [1, 2, 3])
def test_a_phase_with_no_row_left_says_why(phase, tokenizer_of, encode):
    with pytest.raises(DataError, match=r"no training rows.*1: no room for the .* within --max_"):
        encode([ROW], tokenizer_of("qwen2"), phase, 4)


def test_a_format_that_cannot_take_effect_is_an_error(tokenizer_of, encode):
    with pytest.raises(DataError, match="no chat template"):
        encode([ROW], tokenizer_of("gpt2"), 1, prompt_format="chat_template")
    with pytest.raises(DataError, match="ends answers with"):
        encode([ROW], tokenizer_of("qwen2"), 1, end_of_conversation_token="<|endoftext|>")


def test_markers_can_end_with_a_chosen_token(tokenizer_of, encode):
    tokenizer = tokenizer_of("qwen2")
    dataset = encode([ROW], tokenizer, 1, prompt_format="human_assistant", end_of_conversation_token="<|im_end|>")
    assert tokenizer.decode(dataset[0]["input_ids"]) == f"{TWO_TURNS} dark river<|im_end|>"
