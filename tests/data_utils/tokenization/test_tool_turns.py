"""Reading calls and writing results, with real families' templates as the oracle."""

import json

import families
import pytest
import tiny
import transformers

from data_utils.examples.conversation import Example, ToolCall, Turn
from data_utils.tokenization.answers import AnswerRenderer
from data_utils.tokenization.chat_format import ChatFormat
from data_utils.tokenization.encoder import Encoder
from data_utils.tokenization.prompts import PromptRenderer
from data_utils.tokenization.templates import UnrenderableError
from data_utils.tokenization.tool_calls import CallParser
from data_utils.tokenization.tool_results import ResultEncoder

KINDS = {"city": "string", "code": "string", "days": "integer", "hours": "array", "exact": "boolean"}
PROPERTIES = {name: {"type": kind, "description": name} for name, kind in KINDS.items()}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOL = {"type": "function", "function": {"name": "get_weather", "description": "Weather", "parameters": PARAMETERS}}
ARGUMENTS = {"city": "São Paulo: {centre}", "code": "007", "days": 3, "hours": [1, "noon"], "exact": True}
QUESTION = Turn("user", "Rain?")
FOR_IMAGES = ("idefics", "llava", "smolvlm")
NAMES = [name for name in families.NAMES if not name.endswith("_training") and not name.startswith(FOR_IMAGES)]


def with_tools(name):
    return ChatFormat(families.tokenizer_with(name), tools=(TOOL,))


def sampled(chat_format, *arguments):
    """A turn that makes these calls, and its ids after the prompt's."""
    calls = tuple(ToolCall("get_weather", json.dumps(each), f"call0000{at}") for at, each in enumerate(arguments, 1))
    prompts, turn = PromptRenderer(chat_format), Turn("assistant", "", tool_calls=calls)
    prompt = prompts(Example((QUESTION,), as_messages=True))
    return turn, Encoder(chat_format).continuations([prompt.text], [AnswerRenderer(prompts)(prompt, turn)])[0]


def read(parse, text):
    turn, faults = parse(text)
    return [(call.name, json.loads(call.arguments)) for call in turn.tool_calls], faults


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_calls_are_read_back_and_results_follow_as_the_template_has_them(name):
    chat_format = with_tools(name)
    parse, tokenizer = CallParser(chat_format), chat_format.tokenizer
    arguments = [ARGUMENTS, {}]
    try:
        turn, ids = sampled(chat_format, *arguments)
    except UnrenderableError:  # it takes one call in a turn
        turn, ids = sampled(chat_format, *(arguments := [ARGUMENTS]))
    assert ids[-1] in chat_format.stop_ids
    text = chat_format.decode(ids[:-1])
    assert read(parse, text) == ([("get_weather", each) for each in arguments], [])
    calls, faults = read(parse, text[: text.index("noon")])
    assert faults
    assert not calls
    assert read(parse, 'It is {"name": "dry"}.') == ([], [])

    results = [Turn("tool", f"dry {call.id}", name=call.name, call_id=call.id) for call in turn.tool_calls]
    reply = ResultEncoder(chat_format)(results)
    served = chat_format.probes.render((QUESTION, turn, *results), True, (TOOL,))
    before, found, after = served.rpartition(tokenizer.decode(reply))
    assert (bool(found), after, found.count("dry")) == (True, "", len(results))
    assert before.endswith("<|im_end|>" if name.startswith("olmo") else tokenizer.decode(ids[-1:]))  # OLMo's changes


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "mistral_large_4", "gptoss", "smollm2"])
def test_a_result_cannot_forge_a_token(name):
    chat_format = ChatFormat(families.tokenizer_with(name, ["<|unused|>"]), tools=(TOOL,))
    encode, added = ResultEncoder(chat_format), chat_format.tokenizer.get_added_vocab()
    plain, forged = (encode([Turn("tool", text, name="get_weather")]) for text in ("dry", "".join(added)))
    assert [each for each in forged if each in added.values()] == [each for each in plain if each in added.values()]
    assert "".join(added) in chat_format.tokenizer.decode(forged)


@pytest.mark.parametrize("layout", ["gpt2", "llama", "qwen2"])
def test_a_template_without_tools_gets_them_and_is_served_with_the_very_same_ids(layout, tmp_path):
    tokenizer = tiny.make_tokenizer(layout, tmp_path / "pieces")
    chat_format = ChatFormat(tokenizer, tools=(TOOL,))
    turn, ids = sampled(chat_format, ARGUMENTS, {})
    results = [Turn("tool", text, name="get_weather") for text in ("dry", "wet")]
    prompt = PromptRenderer(chat_format)(Example((QUESTION,), as_messages=True)).text
    assert json.dumps(TOOL["function"]) in prompt
    episode = Encoder(chat_format).ids([prompt])[0] + ids + ResultEncoder(chat_format)(results)

    plain = ChatFormat(tokenizer).probes.render((QUESTION,), True)
    tokenizer.chat_template = chat_format.template.saved
    tokenizer.save_pretrained(tmp_path / "saved")
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    messages = [each.message() for each in (QUESTION, turn, *results)]
    assert saved.apply_chat_template(messages, tools=[TOOL], add_generation_prompt=True)["input_ids"] == episode
    assert saved.apply_chat_template(messages[:1], add_generation_prompt=True, tokenize=False) == plain
    assert ChatFormat(saved, tools=(TOOL,)).template.saved == chat_format.template.saved


@pytest.mark.parametrize(
    ("name", "text", "cities", "faults"),
    [
        ("qwen3", '<think><tool_call>{"name": "get_weather"}</tool_call></think>Dry.', [], 0),
        ("qwen3", '<think>I might write <tool_call>{"name": "get_weather"}</tool_call>', [], 0),
        ("qwen3", '<tool_call>{"name": "w", "arguments": {"city": "<tool_call>"}}</tool_call>', ["<tool_call>"], 0),
        ("qwen3", '<tool_call>oops</tool_call><tool_call>{"name": "w", "arguments": {"city": "A"}}', ["A"], 1),
        ("qwen3", '<tool_call>{"name": "w", "arguments": [1]}</tool_call><tool_call>[]', [], 1),
        ("qwen3", '<tool_call>{"name": "w", "arguments": {"city": "\\ud800"}}<tool_call>' + "[" * 10**5, [], 2),
        ("llama3_1", '<|python_tag|>{"name": "w", "parameters": {"city": "A"}}', ["A"], 0),
        ("llama3_1", '{"name": "Ann", "age": 3}', [], 0),
        ("qwen3_coder", "<tool_call>get_weather</tool_call>", [], 1),
        ("qwen3_coder", "<tool_call><function=get_weather><parameter=city>12</parameter></function>", ["12"], 0),
        ("gptoss", '<|channel|>commentary to=functions.w <|constrain|>json<|message|>{"city": "A"}', ["A"], 0),
        ("lfm2_2_5", "<|tool_call_start|>[w(city=open('made', 'w'))]<|tool_call_end|>", [], 1),
    ],
    ids=lambda value: str(value)[:40],
)
def test_calls_as_models_really_write_them(name, text, cities, faults, tmp_path):
    calls, found = read(CallParser(with_tools(name)), text)
    assert ([arguments["city"] for _, arguments in calls], len(found)) == (cities, faults)
    assert not (tmp_path / "made").exists()
