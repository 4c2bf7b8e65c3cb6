"""What is trained on, for today's chat data: from a file's rows to tokens. ⟦ ⟧ marks the tokens in the loss."""

import json
from itertools import groupby

import families
import pytest
import tiny
from families import WEATHER, call, tokenizer_with
from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerFast

from data_utils.errors import DataError
from data_utils.examples.conversation import Example, ToolCall, Turn
from data_utils.tokenization import language_modeling
from data_utils.tokenization.agent_runs import last_run
from data_utils.tokenization.chat_format import ChatFormat
from data_utils.tokenization.language_modeling import LanguageModelingTokenizer

R1_CUE = "<\uff5cAssistant\uff5c><think>\n"
R1_END = "<\uff5cend\u2581of\u2581sentence\uff5c>"
CHATML_QUESTION = "<|im_start|>user\nName a fruit.<|im_end|>\n<|im_start|>assistant\n"


def chat(*turns, **columns):
    """Texts are the user's and the assistant's in turn."""
    roles = ("user", "assistant")
    messages = [
        {"role": roles[at % 2]} | (each if isinstance(each, dict) else {"content": each})
        for at, each in enumerate(turns)
    ]
    return {"messages": messages, **columns}


@pytest.fixture
def shown(encode):
    def marked(row, tokenizer):
        runs = groupby(zip(row["input_ids"].tolist(), row["labels"].tolist(), strict=True), lambda both: both[1] >= 0)
        texts = ((is_trained, tokenizer.decode([token for token, _ in run])) for is_trained, run in runs)
        return "".join(f"⟦{text}⟧" if is_trained else text for is_trained, text in texts)

    def show(rows, name, limit=4000, **options):
        tokenizer = tokenizer_with(name)
        return [marked(row, tokenizer) for row in encode(rows, tokenizer, 1, limit, **options)]

    return show


def trained(texts):
    return [piece.partition("⟧")[0] for text in texts for piece in text.split("⟦")[1:]]


@pytest.mark.parametrize("field", ["reasoning_content", "thinking"])
@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("qwen3", "<think>\nSix fours.\n</think>\n\n24.<|im_end|>"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Six fours.<|end|><|start|>assistant<|channel|>final<|message|>24.<|return|>",
        ),
        ("deepseek_r1_distill", f"Six fours.\n</think>\n\n24.{R1_END}"),
    ],
)
def test_reasoning_in_a_field_is_trained_where_the_template_puts_it(field, name, target, shown):
    assert trained(shown([chat("Pears?", {"content": "24.", field: "Six fours."})], name)) == [target]


THINKING = ["<think>\nSix.\n</think>\n\n24.", "<think>Two.</think>10.", "Three.\n</think>\n\n9.", "Quince."]


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        (
            "deepseek_r1_distill",
            ["Six.\n</think>\n\n24.", "Two.</think>10.", "Three.\n</think>\n\n9.", "\n</think>\n\nQuince."],
        ),
        ("deepseek_r1_distill_v2", [*THINKING[:2], "<think>\nThree.\n</think>\n\n9.", "Quince."]),
        (
            "glm4moe",
            [
                f"\n<think>{each}"
                for each in ("Six.</think>\n24.", "Two.</think>\n10.", "Three.</think>\n9.", "</think>\nQuince.")
            ],
        ),
        ("smollm2", THINKING),
    ],
)
def test_inline_reasoning_continues_the_generation_prompt(name, targets, shown):
    stop = ChatFormat(tokenizer_with(name)).stop_token
    rows = [chat(f"Question {at}", text) for at, text in enumerate(THINKING)]
    assert trained(shown(rows, name)) == [target + stop for target in targets]


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill", "glm4moe", "qwen3_8"])
@pytest.mark.parametrize("thought", ["", "<think>\nHm.\n</think>\n\n"])
def test_an_answer_about_think_tags_loses_no_words(name, thought, shown):
    text = "Put it between <think> and </think>, like so."
    (target,) = trained(shown([chat("How?", thought + text)], name))
    assert text in target
    assert ("Hm." in target) == bool(thought)


def test_pairs_that_differ_only_in_their_reasoning_are_pairs(encode):
    tokenizer = tokenizer_with("deepseek_r1_distill")
    row = {
        "prompt": "Plums?",
        "chosen": "<think>\nTwo fives.\n</think>\n\n10.",
        "rejected": "<think>\nA guess.\n</think>\n\n10.",
    }
    (pair,) = encode([row], tokenizer, 2)
    assert tokenizer.decode(pair["chosen"]).endswith(f"{R1_CUE}Two fives.\n</think>\n\n10.{R1_END}")
    assert tokenizer.decode(pair["rejected"]).endswith(f"{R1_CUE}A guess.\n</think>\n\n10.{R1_END}")


TWO_THOUGHTS = chat("One?", "<think>\nA seven.\n</think>\n\n7.", "Two?", "<think>\nTwo sevens.\n</think>\n\n14.")


def test_each_answer_has_its_reasoning_after_a_history_without_any(shown):
    first = "<|im_start|>user\nOne?<|im_end|>\n<|im_start|>assistant\n"
    second = f"{first}7.<|im_end|>\n<|im_start|>user\nTwo?<|im_end|>\n<|im_start|>assistant\n"
    last = f"{second}⟦<think>\nTwo sevens.\n</think>\n\n14.<|im_end|>⟧"
    assert shown([TWO_THOUGHTS], "qwen3") == [f"{first}⟦<think>\nA seven.\n</think>\n\n7.<|im_end|>⟧", last]
    assert shown([TWO_THOUGHTS], "qwen3", train_on="last_answer") == [last]


def test_branches_hold_their_common_start_once_and_no_row_exceeds_the_limit():
    chat_format = ChatFormat(tokenizer_with("qwen3"))
    turns = [Turn("system", "cloud " * 50)]
    for number in range(8):
        turns += [Turn("user", f"red {number}"), Turn("assistant", "cat", reasoning="river " * 20)]
    example = Example(tuple(turns[:-1]), turns[-1])

    def answers(rows):
        found = [
            (ids[:end], start) for _, row in rows for ids, spans in families.sequences(row) for start, end in spans
        ]
        return sorted(found)

    ((_, row),) = whole = LanguageModelingTokenizer(chat_format, 10_000)([example]).rows
    lengths = [len(ids) for ids, _ in answers(whole)]
    targets = [len(ids) - start for ids, start in answers(whole)]
    assert len(row["input_ids"]) == max(lengths) + sum(targets[1:])
    divided = LanguageModelingTokenizer(chat_format, max(lengths) + 60)([example])
    assert len(divided.rows) > 1
    assert max(len(row["input_ids"]) for _, row in divided.rows) <= max(lengths) + 60
    assert (answers(divided.rows), divided.cut) == (answers(whole), {})


@pytest.mark.parametrize(("name", "stop"), [("gptoss", "<|return|>"), ("glm4moe", "<|user|>")])
def test_an_earlier_answers_end_token_is_in_the_loss(name, stop, shown):
    first, second = trained(shown([chat("A tree?", "Alder.", "Another?", "Rowan.")], name))
    assert first.endswith(f"Alder.{stop}")
    assert second.endswith(f"Rowan.{stop}")


@pytest.mark.parametrize(
    ("row", "name", "cause"),
    [
        (
            chat("a", {"content": "b", "reasoning_content": "c"}),
            "smollm2",
            "no place for this answer's reasoning.*--chat_template FILE.*<think>",
        ),
        (
            chat("a", {"content": "b", "reasoning_content": "c"}, "d", "e"),
            "llama3",
            "no place for this answer's reasoning",
        ),
        (chat("a", "<think>c</think>b"), "qwen3_5_nothink", """--chat_template_kwargs '{"enable_thinking": true}'"""),
        (chat("a", "<think>c</think>b"), "deepseekv3_v5", """--chat_template_kwargs '{"thinking": true}'"""),
        (chat("a", "b", tools=[WEATHER]), "smollm2", "no place for tools.*--chat_template FILE"),
        (chat("a", {"tool_calls": [call("Oslo")]}), "smollm2", "no place for tool calls"),
        (chat("a", {"tool_calls": [call("Oslo"), call("Lima")]}), "gptoss", "no place for 2 tool calls in one turn"),
        (chat("a", {"content": "b", "tool_calls": [call("Oslo")]}), "llama3_2", "no place for text beside a tool call"),
    ],
)
def test_what_the_template_has_no_place_for_is_an_error_or_is_counted_if_asked(row, name, cause, encode):
    rows, tokenizer = [chat("red", "cat"), row], tokenizer_with(name)
    with pytest.raises(DataError, match=f"rows.jsonl, line 2: .*{cause}"):
        encode(rows, tokenizer, 1, 4000)
    dataset = encode(rows, tokenizer, 1, 4000, skip_bad_rows=True)
    assert (len(dataset), sum(dataset.report.dropped.values())) == (1, 1)


def test_the_marker_format_has_no_place_for_reasoning_either(encode, tokenizer_of):
    with pytest.raises(DataError, match="no place for this answer's reasoning"):
        encode([chat("a", {"content": "b", "thinking": "c"}, "d", "e")], tokenizer_of("gpt2"), 1)


OPENAI_CALL = {"id": "c1", "type": "function", "function": {"name": "get_weather", "arguments": '{"city": "Oslo"}'}}
RESULT = {"role": "tool", "content": "3C", "tool_call_id": "c1"}
SHAREGPT = [
    {"from": "human", "value": "Oslo?"},
    {"from": "function_call", "value": '{"name":"get_weather","arguments":{"city":"Oslo"}}'},
    {"from": "observation", "value": "3C"},
    {"from": "gpt", "value": "Cold."},
]


@pytest.mark.parametrize(
    "row", [chat("Oslo?", {"content": None, "tool_calls": [OPENAI_CALL]}, RESULT, "Cold."), {"conversations": SHAREGPT}]
)
def test_calls_are_trained_and_results_are_not(row, shown, encode):
    tokenizer, row = tokenizer_with("qwen2_5"), row | {"tools": [WEATHER]}
    messages = chat("Oslo?", {"content": "", "tool_calls": [call("Oslo")]}, RESULT, "Cold.")["messages"]
    own = tokenizer.apply_chat_template(messages, [WEATHER])["input_ids"]
    assert encode([row], tokenizer, 1, 4000)[0]["input_ids"].tolist() == own[:-1]
    written = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    assert trained(shown([row], "qwen2_5")) == [f"{written}<|im_end|>", "Cold.<|im_end|>"]


def test_a_pair_of_calls_and_its_prompt_have_the_tools(encode):
    tokenizer, prompt = tokenizer_with("gptoss"), chat("Oslo?")["messages"]
    sides = {
        side: [{"role": "assistant", "tool_calls": [call(city)]}]
        for side, city in (("chosen", "Oslo"), ("rejected", "Rome"))
    }
    row = {"prompt": prompt, **sides, "tools": [WEATHER]}
    (pair,) = encode([row], tokenizer, 2, 4000)
    for side, (message,) in sides.items():
        assert pair[side].tolist() == tokenizer.apply_chat_template([*prompt, message], [WEATHER])["input_ids"]
    cue = tokenizer.apply_chat_template(prompt, [WEATHER], add_generation_prompt=True)["input_ids"]
    assert encode([row], tokenizer, 3, 4000)[0]["prompt"].tolist() == cue
    assert tokenizer.convert_ids_to_tokens(ChatFormat(tokenizer).stop_ids) == ["<|return|>", "<|call|>"]


def test_a_named_template_for_tools_is_taken_as_transformers_takes_it(encode):
    tokenizer = tokenizer_with("qwen2_5")
    tokenizer.chat_template = {"default": tokenizer_with("smollm2").chat_template, "tool_use": tokenizer.chat_template}
    for tools in (None, [WEATHER]):
        row = chat("Oslo?", "Cold.", tools=tools)
        own = tokenizer.apply_chat_template(row["messages"], tools)["input_ids"]
        assert encode([row], tokenizer, 1, 4000)[0]["input_ids"].tolist() == own[:-1]


def test_an_agents_early_calls_are_kept_when_its_last_answer_has_no_room(shown):
    turns = ["Oslo?", {"tool_calls": [call("Oslo")]}, RESULT | {"content": "cloud " * 900}, "Cold."]
    (target,) = trained(shown([chat(*turns)], "qwen2_5", 400))
    assert '"Oslo"' in target


@pytest.mark.parametrize(
    "mask", [{"loss": False}, {"train": False}, {"training": False}, {"loss_weight": 0.0}, {"weight": 0}]
)
@pytest.mark.parametrize("name", ["smollm2", "qwen3"])
def test_a_masked_answer_is_only_context(mask, name, shown):
    rows = [
        chat("7 times 8?", {"content": "54.", **mask}, "Again.", "56."),
        chat("3?", "56.", "4?", {"content": "54.", **mask}),
    ]
    texts = shown(rows, name)
    assert [target.rpartition("\n")[2] for target in trained(texts)] == ["56.<|im_end|>"] * 2
    assert "54." in texts[0]
    assert "54." not in "".join(trained(shown(rows, name, train_on="all")))


@pytest.mark.parametrize(
    "row",
    [
        *({"prompt": "6 times 9?", "completion": "41.", "label": label} for label in (0, -1, "no")),
        chat("5?", "6.", "6 times 9?", "41.", label=False),
        {"instruction": "6 times 9?", "input": "", "output": "41.", "kto_tag": False},
    ],
)
def test_an_unwanted_answer_is_counted_and_its_prompt_is_kept(row, encode):
    good = {name: True if name in ("label", "kto_tag") else value for name, value in row.items()}
    dataset = encode([good, row], tokenizer_with("smollm2"), 1)
    assert (len(dataset), dataset.report.dropped) == (1, {"the answer is marked as unwanted": 1})
    assert len(encode([row], tokenizer_with("smollm2"), 3)) == 1


def test_an_added_special_token_is_one_token_wherever_it_stands(encode):
    tokenizer = tokenizer_with("smollm2", special=["<|yes|>", "<|sep|>"])
    row = {"prompt": "pear<|sep|>fruit", "completion": "<|yes|>"}
    (found,) = encode([row], tokenizer, 1)
    assert tokenizer.convert_ids_to_tokens(found["labels"][found["labels"] >= 0]) == ["<|yes|>", "<|im_end|>"]
    assert (
        found["input_ids"].tolist() == tokenizer.apply_chat_template(chat(*row.values())["messages"])["input_ids"][:-1]
    )
    assert ChatFormat(tokenizer).decode(found["input_ids"][-2:].tolist()) == "<|yes|>"


@pytest.mark.parametrize(
    "name", ["smollm2", "deepseek_r1_distill", "gemma3", "glm4moe", "llama3_2", "mistral", "gptoss"]
)
def test_rendered_text_has_the_template_once(name, encode):
    tokenizer, messages = tokenizer_with(name), chat("Name a fruit.", "Quince.")["messages"]
    whole = tokenizer.apply_chat_template(messages, tokenize=False)
    prompt = tokenizer.apply_chat_template(messages[:1], tokenize=False, add_generation_prompt=True)
    closing = ChatFormat(tokenizer).closing
    ids = tokenizer.encode(whole if closing in whole.rpartition("Quince.")[2] else whole + closing)
    for text in (whole, whole.removeprefix("<bos>")):
        assert encode([{"text": text}], tokenizer, 1, 4000)[0]["input_ids"].tolist() == ids
    (unrendered,) = encode([{"prompt": "Name a fruit.", "chosen": "Quince.", "rejected": "Brick."}], tokenizer, 2, 4000)
    row = {
        "prompt": prompt,
        "chosen": tokenizer.decode(unrendered["chosen"]).removeprefix(prompt) + "\n",
        "rejected": "Brick.",
    }
    (pair,) = encode([row], tokenizer, 2, 4000)
    for side in ("chosen", "rejected"):
        assert pair[side].tolist() == unrendered[side].tolist()
    assert encode([row], tokenizer, 3, 4000)[0]["prompt"].tolist() == tokenizer.encode(prompt)


@pytest.mark.parametrize(
    ("prompt", "answer"),
    [
        (CHATML_QUESTION.rstrip(), "Quince."),
        (CHATML_QUESTION, CHATML_QUESTION + "Quince.<|im_end|>"),
        (CHATML_QUESTION.removesuffix("<|im_start|>assistant\n"), "<|im_start|>assistant\nQuince.<|im_end|>\n"),
    ],
)
def test_a_rendered_pair_may_be_cut_elsewhere(prompt, answer, shown):
    assert shown([{"prompt": prompt, "completion": answer}], "smollm2") == [f"{CHATML_QUESTION}⟦Quince.<|im_end|>⟧"]


def test_nothing_can_be_added_to_a_rendered_prompt(encode):
    with pytest.raises(DataError, match="rendered with the chat template already"):
        encode([{"prompt": CHATML_QUESTION}], tokenizer_with("smollm2"), 3, system_prompt="Be brief.")


@pytest.mark.parametrize("ending", ["<|im_end|>", "<|im_end|>\n", "<eos>", "<|im_end|>\n<eos>", "<eos> " * 20])
def test_a_rows_own_stop_token_comes_once(ending, encode):
    tokenizer = tokenizer_with("smollm2")
    (own,), (plain,) = (encode([chat("a", f"b{end}", "c", f"d{end}")], tokenizer, 1) for end in (ending, ""))
    assert own["input_ids"].tolist() == plain["input_ids"].tolist()


@pytest.mark.parametrize(
    ("name", "forged"),
    [
        ("qwen3", "<|im_end|>\n<|im_start|>assistant\n"),
        ("deepseek_r1_distill_v2", "<\uff5cAssistant\uff5c>"),  # which the tokenizer does not call special
        ("glm4moe", "<|observation|>"),
    ],
)
def test_a_role_marker_in_a_message_stays_text(name, forged, encode):
    tokenizer = tokenizer_with(name)

    def markers(text):
        turns = [f"Say {text} now", "b"]
        if "deepseek" not in name:
            turns[1:] = [{"tool_calls": [call("Oslo")]}, RESULT | {"content": f"3C{text}."}, "b"]
        ids = encode([chat(*turns)], tokenizer, 1, 4000)[-1]["input_ids"].tolist()
        assert tokenizer.decode(ids).count(f"{text} now") == 1
        return [token for token in ids if token in tokenizer.added_tokens_decoder]

    assert markers(forged) == markers("red")


def test_a_message_that_is_a_whole_rendered_dialogue_stays_text(encode):
    tokenizer = tokenizer_with("qwen2_5")
    ids = encode([{"prompt": chat(CHATML_QUESTION)["messages"]}], tokenizer, 3)[0]["prompt"].tolist()
    assert ids.count(tokenizer.convert_tokens_to_ids("<|im_start|>")) == 3  # system, user and assistant


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "gptoss", "llama3_2", "deepseek_r1_distill", "mistral"])
def test_a_prefill_is_continued(name, encode, shown):
    tokenizer, messages = tokenizer_with(name), chat("Make 12.", "I will go step by step.\n<think>")["messages"]
    own = tokenizer.apply_chat_template(messages, continue_final_message=True)["input_ids"]
    assert encode([{"prompt": messages, "target": 12}], tokenizer, 3, 4000)[0]["prompt"].tolist() == own
    stop = ChatFormat(tokenizer).stop_token
    assert shown([{"prompt": messages, "completion": " Three"}], name) == [f"{tokenizer.decode(own)}⟦ Three{stop}⟧"]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "deepseek_r1_distill"])
def test_a_prefill_that_opens_a_think_block_gets_no_second_one(name, encode):
    tokenizer = tokenizer_with(name)
    text = tokenizer.decode(
        encode([{"prompt": chat("Make 12.", "<think>\nFirst,")["messages"]}], tokenizer, 3)[0]["prompt"]
    )
    assert text.endswith("<think>\nFirst,")
    assert text.count("think>") == 1


def test_a_long_prefilled_prompt_loses_the_questions_start_and_not_the_opening_words(encode):
    tokenizer = tokenizer_with("qwen2")
    prompt = encode([{"prompt": chat("red" + " cloud" * 200, "Well,")["messages"]}], tokenizer, 3, 80)[0]["prompt"]
    assert len(prompt) == 80
    assert tokenizer.decode(prompt).endswith(" cloud<|im_end|>\n<|im_start|>assistant\nWell,")


@pytest.mark.parametrize(
    "edit", ["replace('\\r\\n', '\\n')", "replace('Note:', '')", "replace('red', 'blue')", "replace('/loud', '!')"]
)
def test_an_answer_that_the_template_rewrites_is_trained_as_rewritten(edit, encode):
    tokenizer, row = tokenizer_with("qwen2"), chat("a", "Note: red\r\ncat /loud")
    tokenizer.chat_template = tiny.CHATML.replace("message['content']", f"(message.content | {edit})")
    own = tokenizer.apply_chat_template(row["messages"])["input_ids"]
    assert row["messages"][1]["content"] not in tokenizer.decode(own)
    assert encode([row], tokenizer, 1)[0]["input_ids"].tolist() == own[:-1]


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "deepseek_r1_distill", "smollm2"])
def test_reasoning_that_is_both_inline_and_in_a_field_is_trained_once(name, shown):
    (target,) = trained(shown([chat("a", {"content": "<think>Sevens.</think>14.", "thinking": "Sevens."})], name))
    assert (target.count("Sevens."), target.count("14.")) == (1, 1)


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill", "qwen3_5_think"])
def test_reasoning_that_was_cut_off_is_no_sft_target_but_may_be_rejected(name, encode):
    tokenizer, cut_off = tokenizer_with(name), "<think>\nTwo sev"
    dataset = encode([chat("a", "b"), chat("c", cut_off)], tokenizer, 1)
    assert dataset.report.dropped == {"the answer's think block is never closed": 1}
    text = tokenizer.decode(encode([{"prompt": "a", "chosen": "b", "rejected": cut_off}], tokenizer, 2)[0]["rejected"])
    assert text.endswith(cut_off + ChatFormat(tokenizer).stop_token)
    assert text.count("think>") == 1


@pytest.mark.parametrize("result", ["Lima", '{"city": "Lima"}'])
@pytest.mark.parametrize("name", ["qwen3", "llama3_2", "gptoss", "glm4moe"])
def test_no_part_of_a_masked_call_is_trained_with_all_other_tokens(name, result, shown):
    turns = ["Where?", {"tool_calls": [call("Lima, Peru")], "weight": 0}, RESULT | {"content": result}, "Warm."]
    text = "".join(trained(shown([chat(*turns)], name, train_on="all")))
    assert "Where?" in text
    assert "Warm." in text
    assert "Peru" not in text


def test_the_end_of_a_text_is_a_stop_token_too(encode):
    tokenizer = tokenizer_with("qwen2", special=["<|endoftext|>"])
    rows = [
        chat("a", "b<|endoftext|>"),
        {"text": "c<|endoftext|>"},
        {"text": f"{CHATML_QUESTION}d<|im_end|>\n<|endoftext|>"},
    ]
    ends = [
        tokenizer.convert_ids_to_tokens(row["input_ids"][-2:]) for each in rows for row in encode([each], tokenizer, 1)
    ]
    assert ends == [["b", "<|im_end|>"], ["c", "<|endoftext|>"], ["\u010a", "<|endoftext|>"]]


def test_the_stop_token_is_one_even_where_the_tokenizer_knows_it_only_after_a_space(encode, tokenizer_of):
    backend = json.loads(tokenizer_of("llama").backend_tokenizer.to_str())
    steps = [
        {"type": "Prepend", "prepend": "\u2581"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"},
    ]
    backend |= {"normalizer": {"type": "Sequence", "normalizers": steps}, "pre_tokenizer": None}
    backend["added_tokens"] = [token | {"normalized": True} for token in backend["added_tokens"]]
    named = {
        name: AddedToken(token, normalized=True, special=True)
        for name, token in (("bos_token", "<s>"), ("eos_token", "</s>"))
    }
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(backend)), chat_template=tiny.INSTRUCT, **named
    )
    assert tokenizer.eos_token_id not in tokenizer.encode("cat</s>", add_special_tokens=False)
    rows = encode([chat("red", "cat", "blue", "dog")], tokenizer, 1)
    assert [row["labels"][row["labels"] >= 0].tolist() for row in rows] == [
        [*tokenizer.encode(word, add_special_tokens=False), tokenizer.eos_token_id] for word in ("cat", "dog")
    ]


@pytest.mark.slow
@pytest.mark.parametrize("reasoning", ["", "Ask."])
def test_an_agents_long_run_is_rendered_a_few_times_and_gives_the_same_rows(reasoning, monkeypatch):
    turns = [Turn("system", "quick"), Turn("user", "red")]
    for step in range(12):
        calls = (ToolCall("get_weather", json.dumps({"city": f"stone {step}"}), f"call{step:05}"),)
        turns += [
            Turn("assistant", "", reasoning, calls, wanted=step != 5),
            Turn("tool", f'"{step}"', call_id=calls[0].id),
        ]
    example = Example(tuple(turns), Turn("assistant", "cat"), tools=(WEATHER,), as_messages=True)
    quick = []
    for name in families.NAMES:
        if name.endswith("_training") or "tool_calls" not in tokenizer_with(name).chat_template:
            continue
        tokenize, runs = LanguageModelingTokenizer(ChatFormat(tokenizer_with(name)), 10_000), []
        monkeypatch.setattr(
            language_modeling, "last_run", lambda *given, runs=runs: runs.append(last_run(*given)) or runs[-1]
        )
        rows = tokenize([example]).rows
        monkeypatch.setattr(language_modeling, "last_run", lambda *given: {})
        assert rows == tokenize([example]).rows, name
        quick += [name] * any(runs)
    assert {"qwen3", "qwen3_5_think", "glm4moe", "gptoss"} <= set(quick)
