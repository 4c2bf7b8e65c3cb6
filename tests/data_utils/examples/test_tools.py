import itertools
import json

import datasets
import pandas as pd
import pyarrow as pa
import pytest
from reading import loaded, one, read, read_rows, said

from data_utils import get_raw_dataset
from data_utils.examples.conversation import Example, ToolCall, Turn, with_markers
from data_utils.phases.scan import Holds


def function(name, parameter, **more):
    properties = {parameter: {"type": "string", **more}}
    return {"name": name, "description": "A tool", "parameters": {"type": "object", "properties": properties}}


def wrapped(inner):
    return {"type": "function", "function": inner}


def calling(*calls, content=""):
    return Turn("assistant", content, tool_calls=calls)


WEATHER = function("get_weather", "city")
TOOLS = (wrapped(WEATHER),)
ASK = said("user", "Weather in Tromsø?")
QUESTION = Turn("user", "Weather in Tromsø?")
CALL = {"name": "get_weather", "arguments": {"city": "Tromsø"}}
WRITTEN_CALL = CALL | {"arguments": json.dumps(CALL["arguments"], separators=(",", ":"))}
CALLED = ToolCall("get_weather", '{"city": "Tromsø"}')
CALLS = said("assistant", None, tool_calls=[wrapped(CALL)])
RESULT = said("tool", "3C")
ANSWER = said("assistant", "It is 3C.")
EXAMPLE = Example((QUESTION, calling(CALLED), Turn("tool", "3C")), Turn("assistant", "It is 3C."), tools=TOOLS)


@pytest.mark.parametrize(
    ("call", "result_role"),
    [
        (CALLS, "tool"),
        ({"role": "assistant", "tool_calls": [wrapped(WRITTEN_CALL)]}, "ipython"),
        (said("assistant", "", tool_calls=[CALL]), "Tool"),
        (said("assistant", "", tool_calls=json.dumps([CALL])), "tool"),
        (said("assistant", None, function_call=WRITTEN_CALL), "function"),
        ({"from": "function_call", "value": json.dumps(CALL)}, "observation"),
        ({"from": "function_call", "value": json.dumps([WRITTEN_CALL])}, "observation"),
        ({"from": "function_call", "value": f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>"}, "observation"),
        (said("tool_call", json.dumps(CALL)), "tool_response"),
        (said("tool_call", CALL), "tool_response"),
        (said("assistant", "", toolCalls=[CALL]), "tool"),
        (said("assistant", "", tool_calls=[], additional_kwargs={"tool_calls": [wrapped(WRITTEN_CALL)]}), "tool"),
        (said("assistant", "", tool_calls=[CALL], additional_kwargs={"function_call": WRITTEN_CALL}), "tool"),
        (said("assistant", [{"type": "tool_call", "value": json.dumps(CALL)}]), "tool"),
    ],
    ids=itertools.count(),
)
@pytest.mark.parametrize("name", ["lines.jsonl", "comma.csv"])
def test_every_spelling_of_a_call_gives_the_same_example(call, result_role, name, tmp_path):
    row = {"messages": [ASK, call, said(result_role, "3C"), ANSWER], "tools": list(TOOLS)}
    assert one(row, tmp_path, name=name) == EXAMPLE


@pytest.mark.parametrize("column", ["tools", "functions"])
@pytest.mark.parametrize(
    "tools",
    [[WEATHER], json.dumps(TOOLS), json.dumps([WEATHER]), [json.dumps(WEATHER)], [{"type": "function", **WEATHER}]],
    ids=itertools.count(),
)
def test_every_spelling_of_tools_gives_the_same_schemas_in_their_order(column, tools, tmp_path):
    row = {"prompt": "a", column: tools}
    assert json.dumps(one(row, tmp_path).tools) == json.dumps(loaded([row])[0].tools) == json.dumps(TOOLS)
    assert one(row, tmp_path, columns=["tools="]).tools == ()


def test_calls_and_results_keep_their_ids_and_names(tmp_path):
    calls = said("assistant", "Wait.", tool_calls=[{"id": "c1", **wrapped(CALL)}, {"id": 2, "name": "now"}])
    results = [
        said("tool", {"degrees": 3, "wind": None}, tool_call_id="c1"),
        said("tool", [{"type": "text", "text": "noon"}], tool_call_id=2, name="now"),
    ]
    example = one({"messages": [ASK, calls, *results]}, tmp_path)
    assert example.prompt[1:] == (
        calling(CALLED._replace(id="c1"), ToolCall("now", "{}", "2"), content="Wait."),
        Turn("tool", '{"degrees": 3, "wind": null}', call_id="c1"),
        Turn("tool", "noon", call_id="2", name="now"),
    )
    assert example.unanswered
    assert Holds.of(example) is Holds.ANSWER
    results = '\n\nTool: {"degrees": 3, "wind": null}\n\nTool: noon'
    assert with_markers(example.prompt).endswith(f"</tool_call>{results}\n\nAssistant:")


def test_calls_in_messages_of_their_own_are_one_turn_with_the_text_before_them(tmp_path):
    thought = "<think>\nTwice {to be sure}.\n</think>\n\n"
    swift = [ASK, said("assistant", thought), *[said("tool_call", json.dumps(CALL))] * 2]
    sharegpt = [ASK, {"from": "function_call", "value": thought + json.dumps([CALL, CALL])}]
    for messages in (swift, sharegpt):
        assert one({"messages": messages}, tmp_path) == Example((QUESTION,), calling(CALLED, CALLED, content=thought))


def test_the_answers_of_a_pair_may_be_calls(tmp_path):
    expected = Example((QUESTION,), calling(CALLED), Turn("assistant", "It is 3C."), tools=TOOLS)
    openai = {
        "input": {"messages": [ASK], "tools": TOOLS, "parallel_tool_calls": True},
        "preferred_output": [CALLS],
        "non_preferred_output": [ANSWER],
    }
    assert one(openai, tmp_path) == expected
    assert one({"chosen": [ASK, CALLS], "rejected": [ASK, ANSWER], "tools": TOOLS}, tmp_path) == expected


def test_a_pair_may_share_a_trajectory_but_not_differ_in_it(tmp_path):
    shared = [ASK, CALLS, RESULT]
    sides = {"chosen": [*shared, ANSWER], "rejected": [*shared, said("assistant", "Hot.")], "tools": TOOLS}
    for prompt in (None, [ASK], shared):
        assert one({"prompt": prompt, **sides}, tmp_path) == EXAMPLE._replace(rejected=Turn("assistant", "Hot."))
    for rejected in ([CALLS, said("tool", "9C"), ANSWER], [ANSWER], "Hot."):
        row = {"prompt": [ASK], "chosen": [CALLS, RESULT, ANSWER], "rejected": rejected}
        assert "differ before their last turns" in one(row, tmp_path)


def with_arguments(arguments):
    return {"messages": [ASK, said("assistant", None, tool_calls=[CALL | {"arguments": arguments}])]}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        *(
            (with_arguments(arguments), 'message 2 in "messages" calls "get_weather" with arguments that are not')
            for arguments in ('{"city": ', "[1]", [1], "Oslo", "[" * 5000)
        ),
        (with_arguments('{"a": NaN}'), "a value that JSON cannot hold"),
        (with_arguments('{"a": "\\ud800"}'), "half of a surrogate pair"),
        ({"messages": [said("assistant", "", tool_calls=[{"arguments": {"a": 1}}])]}, 'a tool call without a "name"'),
        ({"messages": [said("assistant", "", tool_calls=[1])]}, "a tool call that is not a JSON object"),
        ({"messages": [said("function_call", "get_weather()")]}, "is not valid JSON"),
        ({"messages": [said("user", "a", tool_calls=[CALL])]}, "Only the assistant can"),
        ({"prompt": [ASK, CALLS]}, "ends with a tool call"),
        ({"prompt": "a", "tools": "hammer, saw"}, "(--data_columns tools= ignores it)"),
        ({"prompt": "a", "tools": [{"type": "web_search"}]}, 'has a tool without a "name"'),
    ],
    ids=itertools.count(),
)
def test_faulty_calls_and_tools_are_bad_rows(row, message, tmp_path):
    assert message in one(row, tmp_path)


CLOCK = function("get_time", "zone", description="IANA")
MIXED = [
    {"prompt": [ASK], "chosen": [said("assistant", None, tool_calls=[wrapped(call)])], "tools": [wrapped(tool)]}
    for tool, call in ((WEATHER, CALL), (CLOCK, {"name": "get_time", "arguments": {"zone": "CET"}}))
]
MIXED_EXAMPLES = [
    Example((QUESTION,), calling(CALLED), tools=TOOLS),
    Example((QUESTION,), calling(ToolCall("get_time", '{"zone": "CET"}')), tools=(wrapped(CLOCK),)),
]


@pytest.mark.parametrize("name", ["rows.parquet", "stream.arrow", "saved"])
def test_the_nulls_that_arrow_adds_are_left_out(name, tmp_path):
    assert read_rows(MIXED, tmp_path, name) == MIXED_EXAMPLES


def test_they_are_left_out_of_hub_sets_and_loaders_too(monkeypatch):
    table = pa.Table.from_pylist(MIXED)
    monkeypatch.setattr(datasets, "load_dataset", lambda *_: {"train": datasets.Dataset(table)})
    assert read("someone/tools") == MIXED_EXAMPLES
    assert loaded(datasets.Dataset(table)) == MIXED_EXAMPLES
    assert loaded(pd.DataFrame(table.to_pandas())) == MIXED_EXAMPLES


def test_nulls_in_json_text_stay(tmp_path):
    tool = wrapped(function("get_weather", "city", default=None))
    as_objects = with_arguments({"city": None}) | {"tools": [tool]}
    as_text = with_arguments('{"city": null}') | {"tools": json.dumps([tool])}
    expected = Example((QUESTION,), calling(ToolCall("get_weather", '{"city": null}')), tools=(tool,))
    assert one(as_objects, tmp_path) == one(as_text, tmp_path, name="rows.parquet") == expected


def test_a_files_loader_keeps_its_tools_when_its_rows_are_replaced(tmp_path):
    read_rows([{"messages": [ASK, CALLS, RESULT, ANSWER], "tools": TOOLS}] * 2, tmp_path)
    loader = get_raw_dataset(tmp_path / "lines.jsonl", "cache", 1, -1)
    loader.raw_datasets["train"] = loader.get_train_data()[1:]
    assert read(loader) == [EXAMPLE]


@pytest.mark.parametrize("write", [json.dumps, str])
def test_tools_that_the_system_turn_spells_out_are_not_listed_again(write, tmp_path):
    def row(system, *tools):
        return {"prompt": [said("system", system), ASK], "tools": tools}

    system = f"You're an agent. <tools>\n{write(TOOLS)}\n</tools>"
    assert one(row(system, WEATHER), tmp_path).tools == loaded([row(system, WEATHER)])[0].tools == ()
    assert one({"system": system, "prompt": "a", "tools": TOOLS}, tmp_path).tools == ()
    assert 'lists too, but not "get_time"' in one(row(system, WEATHER, CLOCK), tmp_path)
    assert one(row(f"Call it like this: {write(CALL)}", WEATHER), tmp_path).tools == TOOLS


@pytest.mark.parametrize(
    ("content", "results"),
    [
        ("<tool_response>\n3C\n</tool_response>", ["3C"]),
        ("<tool_response>\n3C\n</tool_response>\n<tool_response>noon</tool_response>\n", ["3C", "noon"]),
        ("It uses <tool_response>a</tool_response>", ["It uses <tool_response>a</tool_response>"]),
    ],
)
def test_results_lose_the_tags_that_the_template_adds(content, results, tmp_path):
    example = one({"messages": [ASK, CALLS, said("tool", content), ANSWER]}, tmp_path)
    assert example.prompt[2:] == tuple(Turn("tool", result) for result in results)


@pytest.mark.parametrize(("ids", "ordered"), [("ba", "ab"), ("ab", "ab"), ("bx", "bx")])
def test_results_come_in_the_order_of_their_calls(ids, ordered, tmp_path):
    calls = said("assistant", "", tool_calls=[CALL | {"id": each} for each in "ab"])
    results = [said("tool", each, tool_call_id=each) for each in ids]
    example = one({"messages": [ASK, calls, *results, ANSWER]}, tmp_path)
    assert example.prompt[2:] == tuple(Turn("tool", each, call_id=each) for each in ordered)


def test_anthropics_form_is_read(tmp_path):
    uses = [{"type": "tool_use", "id": each, "name": "get_weather", "input": CALL["arguments"]} for each in "ab"]
    results = [
        {"type": "tool_result", "tool_use_id": "b", "content": [{"type": "text", "text": "4C"}]},
        {"type": "tool_result", "tool_use_id": "a", "content": "3C"},
    ]
    row = {
        "system": [{"type": "text", "text": "Be brief."}],
        "tools": [{"name": "get_weather", "description": "A tool", "input_schema": WEATHER["parameters"]}],
    }
    turns = (Turn("system", "Be brief."), QUESTION, calling(CALLED._replace(id="a"), CALLED._replace(id="b")))
    turns += (Turn("tool", "3C", call_id="a"), Turn("tool", "4C", call_id="b"))
    for parts, more in (([], ()), ([{"type": "text", "text": "So?"}], (Turn("user", "So?"),))):
        row["messages"] = [ASK, said("assistant", uses), said("user", results + parts), ANSWER]
        assert one(row, tmp_path) == EXAMPLE._replace(prompt=turns + more)


def test_flat_parameters_become_a_json_schema(tmp_path):
    flat = {
        "type": {"description": "Of city", "type": "str"},
        "days": {"type": "List[int], optional"},
        "exact": {"type": "bool", "default": False},
        "key": {"type": "Callable[[int], int]", "required": False},
    }
    (tool,) = one({"prompt": "a", "tools": [{"name": "w", "parameters": flat}]}, tmp_path).tools
    properties = {
        "type": {"type": "string", "description": "Of city"},
        "days": {"type": "array", "items": {"type": "integer"}},
        "exact": {"type": "boolean", "default": False},
        "key": {"type": "Callable[[int], int]"},
    }
    assert tool["function"]["parameters"] == {"type": "object", "properties": properties, "required": ["type"]}
    for standard in ({}, {"properties": {"type": {"type": "string"}}}):
        tools = (wrapped({"name": "w", "parameters": standard}),)
        assert one({"prompt": "a", "tools": tools}, tmp_path).tools == tools
