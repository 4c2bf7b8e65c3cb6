"""Gives tools to a chat template that has no place for them, in the tags of Hermes and Qwen, which servers parse.

A head of Jinja rewrites the messages as plain turns before the template sees them. It is saved with the model.
"""

import json

_HEAD = r"""{%- set d3rlhf = namespace(turns=[], listing='You can call these tools:\n', results='') %}
{%- for tool in tools %}
{%- set d3rlhf.listing = d3rlhf.listing + (tool['function'] | default(tool) | tojson) + '\n' %}
{%- endfor %}
{%- set usage = 'To call one, write <tool_call>{"name": ..., "arguments": {...}}</tool_call>' %}
{%- set d3rlhf.listing = d3rlhf.listing + usage %}
{%- for message in messages %}
{%- set turn = namespace(role=message['role'], content=message['content'] or '') %}
{%- for call in message['tool_calls'] or [] %}
{%- set named = {'name': call['function']['name'], 'arguments': call['function']['arguments']} %}
{%- set gap = '\n' if turn.content else '' %}
{%- set turn.content = turn.content + gap + '<tool_call>' + (named | tojson) + '</tool_call>' %}
{%- endfor %}
{%- if message['tool_calls'] and not loop.last %}{%- set turn.content = turn.content + AFTER_CALLS %}{%- endif %}
{%- if turn.role == 'tool' %}
{%- set d3rlhf.results = d3rlhf.results + '<tool_response>' + turn.content + '</tool_response>\n' %}
{%- set turn.role = 'user' %}
{%- set turn.content = d3rlhf.results[:-1] %}
{%- endif %}
{%- if loop.first and turn.role == 'system' %}{%- set turn.content = turn.content + '\n\n' + d3rlhf.listing %}
{%- elif loop.first and HAS_SYSTEM %}{%- set d3rlhf.turns = [{'role': 'system', 'content': d3rlhf.listing}] %}
{%- elif loop.first %}{%- set turn.content = d3rlhf.listing + '\n\n' + turn.content %}
{%- endif %}
{%- if loop.last or message['role'] != 'tool' or loop.nextitem['role'] != 'tool' %}
{%- set d3rlhf.turns = d3rlhf.turns + [{'role': turn.role, 'content': turn.content}] %}
{%- set d3rlhf.results = '' %}
{%- endif %}
{%- endfor %}
{%- set messages = d3rlhf.turns %}{%- set tools = none %}
"""


def with_tools(bare: str, has_system: bool, after_calls: str) -> str:
    """`after_calls` is the stop token, for a template that writes none after an earlier turn of the assistant's."""
    return _HEAD.replace("HAS_SYSTEM", json.dumps(has_system)).replace("AFTER_CALLS", repr(after_calls)) + bare
