"""Libraries that are imported only when a run needs them."""

import functools
import logging
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from training.errors import UserError


@functools.cache
def load_bitsandbytes() -> Any:
    """Call it before Transformers or PEFT can: on some CPUs the import fetches a kernel from the Hub and runs it."""
    if find_spec("bitsandbytes") is None:
        raise UserError("Quantised weights need bitsandbytes: pip install bitsandbytes")
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # it warns of the missing kernel
    fetcher = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        return import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if fetcher:
            sys.modules["kernels"] = fetcher


def load_peft() -> Any:
    """It is slow to import, and imports bitsandbytes if that is there."""
    if find_spec("bitsandbytes"):
        load_bitsandbytes()
    return import_module("peft")
