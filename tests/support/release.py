"""What the first release stored, as formats/make_release.py wrote it."""

import json
import shlex
import shutil
from pathlib import Path

FORMATS = Path(__file__).parents[1] / "formats"
MADE_IN = "/tmp/d3rlhf-release"


def unpack(moved=False, archive="release-1"):
    """Into the working folder. Unless `moved`, the runs' config.yaml then read as if they had been made there."""
    shutil.unpack_archive(FORMATS / f"{archive}.tar.xz", ".", filter="data")
    for path in () if moved else Path().rglob("config.yaml"):
        path.write_text(path.read_text().replace(MADE_IN, str(Path.cwd())))


def command_of(folder):
    return shlex.split(json.loads(Path("commands.json").read_text())[folder])


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
