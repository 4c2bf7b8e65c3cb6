"""One episode's environment, given turns as a generator would give them."""

import json
import random
import sys
import threading
from pathlib import Path

import pytest
import tiny
import torch
from runs import ROOT, run

from data_utils.examples.conversation import Example, Turn
from data_utils.tokenization.chat_format import ChatFormat
from data_utils.tokenization.truncation import PromptTokenizer
from training.config.environments import EnvironmentSettings
from training.environments.environment import Environment, UnrepeatableError
from training.environments.session import Sessions
from training.errors import RewardError, UserError

SHOP = '''
import asyncio, random, sqlite3, sys, threading, time

class Shop:
    def __init__(self):
        self._db = sqlite3.connect(":memory:")  # it works on one thread only

    def reset(self, prompt, price):
        self.luck = random.random()
        return f" Budget: {1 / price:g}."

    def add(self, a: int, b: int = 1) -> int:
        """Add two numbers.

        Args:
            a: The first.
            b: The second.
        """
        return self._db.execute("select ? + ?", (a, b)).fetchone()[0]

    async def echo(self, text: str):
        await asyncio.sleep(0)
        return [{"type": "text", "text": text}]

    def fail(self, how: str):
        """Go wrong.\\nReturns:\\n  Nothing."""
        if how == "exit":
            sys.exit(3)
        while how == "spin":
            pass
        time.sleep(1e6 * (how == "sleep"))
        raise ValueError("sold out")

    async def stall(self, how: str):
        await (asyncio.to_thread(time.sleep, 1e6) if how == "thread" else asyncio.sleep(1e6))

    def clock(self):
        return time.perf_counter_ns()

    def get_reward(self):
        return 1

    def _secret(self):
        return "leaked"

class Untyped:
    def add(self, a):
        return a

class Sums:
    def reset(self, problem, price):
        return [{"type": "text", "text": f" {problem.upper()} {price}"}]

    def add(self, a: int, data: str = ""):
        """Add.\\nArgs:\\n  data: Its name ends with the other's."""
        return {"sum": a}

class Silent(Sums):
    reset = None

class Idle:
    def reset(self):
        pass
'''
ROW = {
    "prompt": torch.tensor([1]),
    "turns": (Turn("user", "Buy."),),
    "columns": {"price": 2, "other": 0},
    "closed": False,
}


def environment(name="shop.py:Shop", **settings):
    Path("shop.py").write_text(SHOP)
    return Environment(EnvironmentSettings(environment=name, **settings))


def sessions_of(limit=4000, **settings):
    shop = environment(**settings)
    return Sessions(shop, ChatFormat(tiny.make_tokenizer("qwen2", None), tools=shop.tools), limit)


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def play(sessions, *texts, room=4000):
    """The transcript of an episode in which the model says these things, for as long as it is asked."""
    (session,), answer = sessions.start(ROW, (0,), 1), []
    for text in texts:
        turn = sessions.chat_format.tokenizer.encode(text + "<|im_end|>")
        future = session.reply(turn, room)
        answer += turn + (reply := future.result() if future else [])
        if not reply:
            break
    return session.transcript(answer)


def results(transcript):
    return [turn.content for turn in transcript.turns if turn.role == "tool"]


def test_public_methods_are_the_tools_with_or_without_docstrings():
    tools = {tool["function"]["name"]: tool["function"] for tool in environment().tools}
    assert list(tools) == ["add", "clock", "echo", "fail", "stall"]
    assert tools["add"]["parameters"]["properties"]["b"] == {"type": "integer", "description": "The second."}
    assert (tools["add"]["parameters"]["required"], tools["fail"]["description"]) == (["a"], "Go wrong.")
    assert list(tools["echo"]["parameters"]["properties"]) == ["text"]


def test_whatever_goes_wrong_is_the_calls_result():
    forbidden = ("reset", "get_reward", "_secret", "__init__", "luck")
    wrong = [
        call("add", c=1),
        call("fail", how=""),
        call("fail", how="exit"),
        "<tool_call>{add}",
        *map(call, forbidden),
    ]
    transcript = play(sessions_of(), call("add", a=2, b=3) + call("echo", text="hi"), *wrong, call("add", a=1), "Done.")
    first, second, *errors, last = results(transcript)
    assert (first, second, last, transcript.turns[-1]) == ("5", "hi", "2", Turn("assistant", "Done."))
    causes = ("unexpected keyword", "{'error': 'sold out'}", "3", "cannot be read", *["not found"] * 5)
    assert all(cause in error for cause, error in zip(causes, errors, strict=True))
    assert (transcript.calls, transcript.failures) == (12, 9)


def test_the_limits_on_turns_and_tokens():
    limited = play(sessions_of(max_tool_calling_iterations=2), *[call("add", a=1)] * 5)
    assert [turn.role for turn in limited.turns] == ["assistant", "tool"] * 2 + ["assistant"]
    sessions = sessions_of()
    needed = play(sessions, call("add", a=1)).result_tokens
    assert [results(play(sessions, call("add", a=1), room=room)) for room in (needed, needed + 1)] == [[], ["2"]]


@pytest.mark.slow
def test_hung_tools_hold_up_neither_the_episode_nor_the_exit():
    program = """
import sys, time
from data_utils.examples.conversation import ToolCall
from training.config.environments import EnvironmentSettings
from training.environments.environment import Environment, Instance
shop = Instance(Environment(EnvironmentSettings(environment="shop.py:Shop", tool_timeout=1)), (), {"price": 1}, [0])
for name, how in (("fail", "spin"), ("fail", "sleep"), ("stall", ""), ("stall", "thread")):
    print(shop.call(ToolCall(name, '{"how": "%s"}' % how)).text)
print(shop.call(ToolCall("echo", '{"text": "alive"}')).text)
print(sum(frame.f_code.co_name == "fail" for frame in sys._current_frames().values()))
"""
    Path("shop.py").write_text(SHOP)
    out, _ = run([sys.executable, "-c", program], Path.cwd(), timeout=100, PYTHONPATH=str(ROOT))
    assert out.splitlines() == ["{'error': 'The call took longer than 1 seconds.'}"] * 4 + ["alive", "1"]


def test_a_group_has_its_own_instances_one_task_and_one_prompt(caplog):
    sessions, state = sessions_of(), random.getstate()
    first, second = sessions.start(ROW, (0, 1), 2)
    (other,) = sessions.start(ROW, (0, 2), 1)
    assert first.instance.object is not second.instance.object
    assert first.instance.object.luck == second.instance.object.luck != other.instance.object.luck
    assert random.getstate() == state
    assert first.prompt is second.prompt
    assert "user\nBuy. Budget: 0.5.<|im_end|>" in sessions.chat_format.tokenizer.decode(first.prompt)
    assert len(sessions_of(len(first.prompt) - 2).start(ROW, (0,), 1)[0].prompt) == len(first.prompt) - 2
    assert "--max_prompt_seq_len" in caplog.text
    assert PromptTokenizer(sessions.chat_format, 4000)([Example((Turn("user", ""),), as_messages=True)]).rows

    thread = other.instance._worker._thread
    del other
    thread.join(60)
    assert thread not in threading.enumerate()


def test_reset_may_name_the_prompts_column_and_return_content_blocks():
    transcript = play(sessions_of(name="shop.py:Sums"), call("add", a=1), "Done.")
    assert (transcript.observation, results(transcript)) == (" BUY. 2", ["{'sum': 1}"])


def test_a_failing_reset_names_its_line_and_the_row():
    (session,) = sessions_of().start(ROW | {"columns": {"price": 0}}, (0,), 1)
    assert isinstance(session.instance, RewardError)
    assert all(part in str(session.instance) for part in ("ZeroDivisionError", "shop.py, line 10", "Buy."))


def test_an_episode_without_any_task_is_refused():
    sessions = sessions_of(name="shop.py:Silent")
    (session,) = sessions.start(ROW | {"turns": (Turn("user", ""),)}, (0,), 1)
    assert "--data_columns prompt=" in str(session.instance)


def test_a_replay_must_give_the_results_that_the_episode_had():
    sessions = sessions_of()
    steady, varying = (play(sessions, text, "Done.") for text in (call("add", a=1), call("clock")))
    assert len(sessions.environment.replayed([(steady, ROW["turns"], ROW["columns"])])) == 1
    with pytest.raises(UnrepeatableError):
        sessions.environment.replayed([(varying, ROW["turns"], ROW["columns"])])


@pytest.mark.parametrize(
    ("name", "message"),
    [("shop.py", "takes FILE.py:NAME"), ("shop.py:Untyped", "Untyped.add.*type hint"), ("shop.py:Idle", "no tools")],
)
def test_what_is_no_environment_is_refused(name, message):
    with pytest.raises(UserError, match=message):
        _ = environment(name).tools
