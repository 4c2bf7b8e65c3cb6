"""Costs that a command pays once, and that a process of many runs would pay thousands of times."""

import functools
import gc
import sys
from importlib import metadata


def cache_entry_points():
    """A look-up reads a file of every installed package. A test that adds a package also adds to `sys.path`."""
    look_up = metadata.entry_points
    cached = functools.cache(lambda _search_path, **selection: look_up(**selection))
    metadata.entry_points = lambda **selection: cached(tuple(sys.path), **selection)


def freeze_survivors():
    """Runs and DeepSpeed call `gc.collect`, which would walk all that the libraries have imported each time."""
    gc.collect()
    gc.freeze()
