"""A config file that is nested or repeated beyond reason gets one message."""

import json
from pathlib import Path

import pytest

from training.cli import main


def aliases(levels, width, merged=False):
    lines = ["  - &a0 {x: y}"]
    for level in range(levels):
        items = ", ".join([f"*a{level}"] * width)
        lines.append(f"  - &a{level + 1} " + (f"{{<<: [{items}]}}" if merged else f"[{items}]"))
    return "data_columns:\n" + "\n".join(lines)


FILES = {
    "lists": ("data_columns: " + "[" * 5000 + "]" * 5000, "nested too deeply"),
    "mappings": ("data_columns: " + "{a: " * 5000 + "}" * 5000, "nested too deeply"),
    "blocks": ("data_columns:\n" + "- " * 5000 + "a", "nested too deeply"),
    "a chain of aliases": (aliases(1500, 1), "nested too deeply"),
    "an alias of itself": ("data_columns: &a [*a]", "nested too deeply"),
    "repeated aliases": (aliases(7, 8), "aliases that expand"),
    "repeated merges": (aliases(6, 9, merged=True), "aliases that expand"),
    "no date": ("data_columns: 2024-13-45", "not valid YAML"),
    "no truth value": ("data_columns: !!bool maybe", "not valid YAML"),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", FILES)
def test_a_yaml_file_beyond_the_limits_gets_one_message(kind, capsys):
    content, message = FILES[kind]
    Path("settings.yaml").write_text(content)
    assert main(["sft", "--config", "settings.yaml"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("error: settings.yaml")
    assert message in line


@pytest.mark.parametrize("command", ["dedup", "score", "eval", "chat", "prepare"])
def test_every_command_has_the_limits(command, capsys):
    Path("settings.yaml").write_text(FILES["blocks"][0])
    assert main([command, "--config", "settings.yaml"]) == 2
    assert "nested too deeply" in capsys.readouterr().err


@pytest.mark.parametrize("depth", [700, 50_000])
def test_a_deepspeed_file_that_is_nested_too_deeply_gets_one_message(depth, capsys):
    Path("ds.json").write_text('{"a":' * depth + "1" + "}" * depth)
    assert main(["sft", "--deepspeed_config", "ds.json"]) == 2
    assert "ds.json is nested too deeply" in capsys.readouterr().err


def test_ordinary_aliases_are_read(capsys):
    Path("in.txt").write_text("red\nred\n")
    Path("settings.yaml").write_text("<<: {output: out.jsonl}\ninputs: [&file in.txt, *file]")
    assert main(["dedup", "--config", "settings.yaml", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["rows_read"] == 4
