"""Synthetic dialogues in which an assistant calls tools, and the chat templates that TRL ships."""

import importlib.util
import json
import random
from pathlib import Path
from typing import Any, NamedTuple

Row = dict[str, Any]

# Training takes the even places of each list, and the held-out prompts the odd ones.
VALUES: dict[str, list[Any]] = {
    "city": "Oslo Lima Cairo Perth Quito Hanoi Turin Accra Dublin Kyoto Porto Tunis Denver Bergen Dakar Riga".split(),  # noqa: SIM905
    "word": "apple river window cloud garden letter bridge candle forest mirror harbour pencil".split(),  # noqa: SIM905
    "language": ["French", "German", "Polish", "Spanish", "Dutch", "Greek"],
    "person": ["the landlord", "my manager", "the dentist", "my sister", "the plumber", "our teacher"],
    "currency": ["EUR", "JPY", "GBP", "CHF", "CAD", "NOK"],
    "minutes": list(range(2, 90)),
    "amount": list(range(5, 500)),
}


class Tool(NamedTuple):
    name: str
    description: str
    parameters: tuple[str, ...]

    def schema(self) -> Row:
        types = {
            name: {"type": "integer" if isinstance(VALUES[name][0], int) else "string"} for name in self.parameters
        }
        parameters = {"type": "object", "properties": types, "required": list(self.parameters)}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}


# Each tool's last wording is held out.
_WORDINGS = {
    "get_weather": "What is the weather in {city}?|Is it raining in {city}?|Do I need a coat in {city}?|"
    "Forecast for {city}, please.|Will the sun shine in {city}?|How warm is {city} today?",
    "get_time": "What time is it in {city}?|Tell me the time in {city}.|Is it morning in {city} yet?|"
    "What does the clock say in {city}?|I need the hour in {city}.|How late is it in {city} now?",
    "translate": "Translate {word} into {language}.|How do you say {word} in {language}?|I need {word} in {language}.|"
    "Give me the {language} for {word}.|Put {word} into {language}, please.|What is {word} in {language}?",
    "set_timer": "Set a timer for {minutes} minutes.|Ring in {minutes} minutes.|Count down {minutes} minutes.|"
    "Wake me after {minutes} minutes.|Tell me when {minutes} minutes are up.|I need a {minutes} minute timer.",
    "convert": "Convert {amount} dollars to {currency}.|What are {amount} dollars in {currency}?|"
    "Change {amount} dollars into {currency}.|I need {amount} dollars as {currency}.|"
    "Give me the {currency} price of {amount} dollars.|How many {currency} do I get for {amount} dollars?",
    "phone": "Phone {person}.|Please call {person}.|I want to talk to {person}.|Put me through to {person}.|"
    "Can you ring {person}?|Get {person} on the line.",
}
TOOLS = [
    Tool("get_weather", "Today's weather", ("city",)),
    Tool("get_time", "The local time", ("city",)),
    Tool("translate", "Translates a word", ("word", "language")),
    Tool("set_timer", "Starts a timer", ("minutes",)),
    Tool("convert", "Converts dollars", ("amount", "currency")),
    Tool("phone", "Phones someone", ("person",)),
]


def dialogue(generator: random.Random, exchanges: int = 1, held_out: bool = False, reasons: bool = False) -> Row:
    """Two tools are offered. An exchange is a question, a call, its result and an answer."""
    offered = generator.sample(TOOLS, 2)
    messages: list[Row] = []
    for _ in range(exchanges):
        tool = generator.choice(offered)
        arguments = {name: generator.choice(VALUES[name][held_out::2]) for name in tool.parameters}
        *taught, unseen = _WORDINGS[tool.name].split("|")
        question = unseen if held_out else generator.choice(taught)
        call = {"type": "function", "function": {"name": tool.name, "arguments": arguments}}
        reasoning = {"reasoning_content": f"The tool for this is {tool.name}."} if reasons else {}
        number = generator.randrange(100)
        messages += [
            {"role": "user", "content": question.format(**arguments)},
            {"role": "assistant", "content": "", "tool_calls": [call], **reasoning},
            {"role": "tool", "content": json.dumps({"result": number})},
            {"role": "assistant", "content": f"The result is {number}."},
        ]
    return {"messages": messages, "tools": [tool.schema() for tool in offered]}


def write(path: Path, rows: list[Row]) -> str:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def trl_template(name: str) -> Path:
    spec = importlib.util.find_spec("trl")
    assert spec
    assert spec.submodule_search_locations
    return Path(spec.submodule_search_locations[0], "chat_templates", f"{name}.jinja")
