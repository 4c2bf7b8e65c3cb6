"""Every chat template that TRL ships, with `apply_chat_template` as the oracle of each answer's context and target."""

import json
import re
from contextlib import suppress
from fnmatch import fnmatch

import families
import pytest
from families import WEATHER, call
from runs import ROOT

from data_utils.errors import DataError
from data_utils.examples.conversation import Example, ToolCall, Turn
from data_utils.tokenization.chat_format import ChatFormat
from data_utils.tokenization.language_modeling import LanguageModelingTokenizer
from data_utils.tokenization.templates import TemplateOptions
from data_utils.tokenization.truncation import PreferenceTokenizer, PromptTokenizer


def user(text):
    return {"role": "user", "content": text}


def answer(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def result(text, call_id="call00001"):
    return {"role": "tool", "content": text, "tool_call_id": call_id}


def inline(reasoning, text):
    return answer(f"<think>\n{reasoning}\n</think>\n\n{text}")


SYSTEM = {"role": "system", "content": "Be brief."}
# Every word that must be trained is capitalised and ends in "z", and occurs once.
DIALOGUES = {
    "plain": [user("Name a tree."), answer("Alderz.")],
    "system": [SYSTEM, user("A tree?"), answer("Alderz."), user("More?"), answer("Elmz.")],
    "multi-turn": [user("A tree?"), answer("Alderz."), user("?"), answer("Elmz \u732b"), user("a"), answer("Oakz.")],
    "white space": [user(" A tree?\n"), answer("\nAlderz. "), user("More?"), answer("\n\nElmz.\n")],
    "reasoning field": [
        user("Two sevens?"), answer("Fourteenz.", reasoning_content="Addz them."),
        user("Three?"), answer("Morez.", reasoning_content="Againz."),
    ],
    "inline reasoning": [user("Two?"), inline("Addz.", "Fourteenz."), user("Three?"), inline("Againz.", "Morez.")],
    "tool": [user("Weather?"), answer("", tool_calls=[call("Osloz")]), result("3C"), answer("Coldz.")],
    "two calls": [
        user("Weather?"), answer("", tool_calls=[call("Osloz"), call("Limaz", "call00002")]),
        result("3C"), result("20C", "call00002"), answer("Mixedz."),
    ],
    "agent": [
        user("Weather?"), answer("", tool_calls=[call("Osloz")], reasoning_content="Askz."), result("3C"),
        answer("Coldz."), user("And there?"), answer("", tool_calls=[call("Limaz", "call00002")]),
        result("20C", "call00002"), answer("Warmz."),
    ],
}  # fmt: skip
WORDS = re.compile(r"[A-Z][a-z]+z\b")


def turn_of(message):
    calls = [(each["function"], each["id"]) for each in message.get("tool_calls", ())]
    calls = tuple(ToolCall(function["name"], json.dumps(function["arguments"]), name) for function, name in calls)
    reasoning, call_id = message.get("reasoning_content", ""), message.get("tool_call_id", "")
    return Turn(message["role"], message["content"], reasoning, calls, call_id=call_id)


def words(message):
    return WORDS.findall(
        json.dumps([message.get("reasoning_content"), message["content"], message.get("tool_calls")]).replace(
            "\\n", " "
        )
    )


class Oracle:
    def __init__(self, tokenizer, tools, variables):
        self.tokenizer, self.tools, self.variables = tokenizer, tools, variables
        probe = self.text([user("a"), inline("b", "c")], False) or ""
        self.doubles = probe.count("</think>") > 1

    def text(self, messages, cue):
        """None if the template fails. Some take a call's arguments only as JSON text."""
        as_text = re.sub(
            r'"arguments": ({.*?})', lambda found: f'"arguments": {json.dumps(found[1])}', json.dumps(messages)
        )
        for form in (messages, json.loads(as_text)):
            with suppress(Exception):
                options = {"add_generation_prompt": cue, "tokenize": False, **self.variables}
                return self.tokenizer.apply_chat_template(form, self.tools, **options)
        return None

    def as_served(self, messages):
        """Where a template would write inline reasoning after a block of its own, a server has taken it out."""
        found = [re.fullmatch(r"<think>\n(.*)\n</think>\n\n(.*)", each["content"]) for each in messages]
        return [
            answer(parts[2], reasoning_content=parts[1]) if parts and self.doubles else each
            for each, parts in zip(messages, found, strict=True)
        ]

    def cannot_serve(self, messages):
        """Whether the template fails on this dialogue or loses a part of it, by its own output."""
        for place, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            context, whole = self.text(messages[:place], True), self.text(messages[: place + 1], False)
            if context is None or whole is None or (self.tools and "The weather" not in context):
                return True
            if any(each["content"].strip() not in context for each in messages[:place] if each["role"] != "assistant"):
                return True
            reasons = "reasoning_content" in message or "</think>" in message["content"]
            has_tags = "</think>" in self.tokenizer.chat_template or context.rstrip().endswith("<think>")
            if reasons and context.rstrip().endswith("</think>"):
                return True
            if "reasoning_content" in message and not has_tags and not whole.startswith(context):
                return True
            if any(word not in whole for word in words(message)[reasons and has_tags :]):
                return True
        return False


def check_target(oracle, messages, context, ids, stops):
    tokenizer, message = oracle.tokenizer, messages[-1]
    text, whole = tokenizer.decode(ids), oracle.text(oracle.as_served(messages), False)
    assert WORDS.findall(text) == words(message)
    assert ids[-1] in stops
    assert not set(ids[:-1]) & set(stops)
    if context.rstrip().endswith("<think>") or "</think>" in text:  # one whole think block, before the answer's text
        assert (context.rstrip().endswith("<think>") + text.count("<think>"), text.count("</think>")) == (1, 1)
        assert words(message)[-1] in text.partition("</think>")[2]
    stop = tokenizer.decode(ids[-1:])
    rest = whole.removeprefix(context)
    is_unbalanced = context.rstrip().endswith("<think>") and ("</think>" not in rest or "<think>" in rest)
    if whole.startswith(context) and WORDS.findall(rest) == words(message) and not is_unbalanced:
        # A template that closes no turn ends one with the marker that opens the next.
        following = oracle.text([*messages, *([result("r")] if "tool_calls" in message else [user("q")])], True)
        assert rest.startswith(text) or (
            rest + stop == text and following.rpartition(words(message)[-1])[2].count(stop)
        )
        together, start = (
            tokenizer.encode(context + text, add_special_tokens=False),
            len(tokenizer.encode(context, add_special_tokens=False)),
        )
        if tokenizer.decode(together[:start]) == context:
            assert ids == together[start:]
    else:  # its generation prompt is not how it starts a turn, or it drops the reasoning; the rest is its own
        assert text.rpartition("</think>")[2].lstrip("\n").removesuffix(stop) in whole


def sweep(name, variables):
    """Checks all the dialogues, and returns those that are refused, each with its cause."""
    tokenizer = families.tokenizer_with(name)
    chat_format = ChatFormat(tokenizer, TemplateOptions(chat_template_kwargs=variables))
    tokenizers = [
        kind(chat_format, 10_000) for kind in (LanguageModelingTokenizer, PreferenceTokenizer, PromptTokenizer)
    ]
    refused = {}
    for kind, messages in DIALOGUES.items():
        tools = [WEATHER] if any("tool_calls" in each for each in messages) else None
        oracle = Oracle(tokenizer, tools, variables)
        *prompt, chosen = map(turn_of, messages)
        example = Example(tuple(prompt), chosen, Turn("assistant", "No."), tools=tuple(tools or ()), as_messages=True)
        sft, pairs, prompts = (tokenize([example]) for tokenize in tokenizers)
        if sft.dropped:
            (refused[kind],) = sft.dropped
            assert oracle.cannot_serve(messages), (kind, refused[kind])
            continue
        ((_, row),) = sft.rows
        trained = [(ids[:start], ids[start:end]) for ids, spans in families.sequences(row) for start, end in spans]
        trained.sort(key=lambda each: json.dumps(messages).index(WORDS.findall(tokenizer.decode(each[1]))[-1]))
        places = [place for place, each in enumerate(messages) if each["role"] == "assistant"]
        for place, (context_ids, ids) in zip(places, trained, strict=True):
            context = oracle.text(oracle.as_served(messages[:place]), True)
            assert context_ids == tokenizer.encode(context, add_special_tokens=False), (kind, place)
            check_target(oracle, messages[: place + 1], context, ids, chat_format.stop_ids)
        assert prompts.rows[0][1]["prompt"] == context_ids
        assert pairs.rows[0][1]["shared"] + pairs.rows[0][1]["chosen"] == context_ids + ids
    return refused


def documented(name):
    """What the table in the docs says of a template's reasoning and tools."""
    lines = (ROOT / "docs/chat.md").read_text().partition("## Families")[2].splitlines()
    for cells in (line.split(" | ") for line in lines if line.startswith("| `")):
        if any(fnmatch(name.removesuffix("_training"), pattern) for pattern in re.findall("`(.*?)`", cells[0])):
            return [cell.strip(" |") for cell in cells[1:]]
    return None


@pytest.mark.slow
@pytest.mark.parametrize("name", families.NAMES)
def test_each_answer_is_trained_as_it_is_served(name):
    tokenizer = families.tokenizer_with(name)
    whole = Oracle(tokenizer, None, {}).text(DIALOGUES["plain"], False)
    if "Name a tree." not in (whole or ""):  # it takes only lists of parts, for images
        with pytest.raises(DataError, match=r"cannot render a question and its answer \(it leaves out"):
            ChatFormat(tokenizer)
        assert documented(name) == ["refused", "refused"]
        return
    refused = sweep(name, {})
    if not name.endswith("_training"):
        cause = refused.get("reasoning field")
        reasoning = "yes" if not cause else "with the switch" if "switches thinking off" in cause else "inline only"
        tools = "no" if "tool" in refused else "one call a turn" if "two calls" in refused else "yes"
        assert documented(name) == [reasoning, tools]
    assert not refused.keys() & {"plain", "multi-turn", "white space"}
    for variable in sorted({"enable_thinking", "thinking"} & set(re.findall(r"\w+", tokenizer.chat_template))):
        thinking, not_thinking = (sweep(name, {variable: value}) for value in (True, False))
        assert not not_thinking.keys() & {"plain", "multi-turn", "white space"}
        if variable in ChatFormat(tokenizer).probes.thinking_switch.split('"'):
            assert not any("switches thinking off" in cause for cause in thinking.values())
