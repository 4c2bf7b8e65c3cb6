"""Lets DeepSpeed build its ops after a build that was killed, as when a job is pre-empted in its first minute.

PyTorch's lock on a build is a plain file. A killed build leaves it, and every later start would wait for it for ever.
"""

import functools
from pathlib import Path
from typing import Any

from filelock import FileLock


@functools.cache
def recover_killed_builds(builder: Any) -> None:
    """`builder` is DeepSpeed's `OpBuilder`."""
    build = builder.jit_load

    def jit_load(op: Any, verbose: bool = True) -> Any:
        from torch.utils import cpp_extension  # its import warns on a machine without a GPU

        folder = Path(cpp_extension._get_build_directory(op.name, verbose=False))
        unfinished = folder / "d3rlhf.building"  # without it, PyTorch's lock may be another program's
        with FileLock(folder / "d3rlhf.lock"):  # the system frees this one when its holder dies
            if unfinished.exists():
                (folder / "lock").unlink(missing_ok=True)
            unfinished.touch()
            try:
                return build(op, verbose)
            finally:
                unfinished.unlink()

    builder.jit_load = jit_load
