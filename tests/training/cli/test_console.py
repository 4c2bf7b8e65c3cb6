"""What an error that nobody catches prints."""

import sys

import pytest
from runs import run

PROGRAM = """
import sys
from training.cli.process import set_up_process
set_up_process(sys.stdout, verbose=False)
raise RuntimeError("memory://user:" + "hunter2@bucket/file")
"""


@pytest.mark.parametrize(("rank", "size", "prefix"), [("0", "1", ""), ("0", "2", "[rank0]: "), ("1", "2", "[rank1]: ")])
def test_a_traceback_names_its_rank_if_there_are_several(rank, size, prefix, tmp_path):
    _, err = run([sys.executable, "-c", PROGRAM], tmp_path, status=1, RANK=rank, WORLD_SIZE=size)
    lines = err.splitlines()
    assert lines[0] == f"{prefix}Traceback (most recent call last):"
    assert lines[-1] == f"{prefix}RuntimeError: memory://user:***@bucket/file"
    assert all(line.startswith(prefix) for line in lines)
