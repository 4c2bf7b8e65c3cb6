"""Hashes and tables that the other kernels share. Stored indexes depend on every constant in this package."""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])

# Unsigned throughout: numba makes a float of a mixed sum, and leaves signed overflow undefined.
U64 = np.uint64
GOLDEN = U64(0x9E3779B97F4A7C15)
_MIXERS = U64(0xBF58476D1CE4E5B9), U64(0x94D049BB133111EB)
_SOURCES = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))).hexdigest()


def kernel(function: Function, **options: bool) -> Function:
    """Compiled on first use, cached on disk, and free of the GIL."""
    njit: Any = numba.njit  # its stubs lack these options
    compiled = njit(cache=True, nogil=True, error_model="numpy", no_cfunc_wrapper=True, **options)(function)
    # numba watches only the kernel's own file, so after an upgrade it would run old code of those that it calls.
    compiled._cache._cache_file._source_stamp = _SOURCES
    # numba would compile it again for every constant that another kernel passes.
    template = compiled.get_call_template
    compiled.get_call_template = lambda types, named: template(tuple(map(numba.types.unliteral, types)), named)
    return cast(Function, compiled)


def inner(function: Function) -> Function:
    """A kernel that allocates nothing, and so is spared numba's atomic counting of references to its arrays."""
    return kernel(function, _nrt=False)


@kernel
def signed(value: Any) -> int:
    """Inside a kernel, `int` leaves an unsigned number as it is."""
    return np.int64(value)  # type: ignore[return-value]


@kernel
def mix(value: Any) -> Any:
    """SplitMix64's finaliser."""
    value = (value ^ (value >> U64(30))) * _MIXERS[0]
    value = (value ^ (value >> U64(27))) * _MIXERS[1]
    return value ^ (value >> U64(31))


@kernel
def shingles(tokens: Array, width: int) -> Array:
    """A rolling hash of every run of `width` tokens. Fewer tokens than that make one shingle."""
    width = min(width, len(tokens))
    hashes = np.empty(len(tokens) - width + 1 if width else 0, np.uint64)
    if width in (3, 5):  # the usual ones, in a loop that LLVM vectorises
        for at in range(len(hashes)):
            value = (U64(tokens[at]) * GOLDEN + U64(tokens[at + 1])) * GOLDEN + U64(tokens[at + 2])
            if width == 5:
                value = (value * GOLDEN + U64(tokens[at + 3])) * GOLDEN + U64(tokens[at + 4])
            hashes[at] = mix(value)
        return hashes
    rolling = U64(0)
    leaving = U64(1)
    for at in range(width - 1):
        rolling = rolling * GOLDEN + U64(tokens[at])
        leaving = leaving * GOLDEN
    entering = tokens[max(width - 1, 0) :]
    for at in range(len(hashes)):
        rolling = rolling * GOLDEN + U64(entering[at])
        hashes[at] = mix(rolling)
        rolling -= U64(tokens[at]) * leaving
    return hashes


@inner
def find_slot(table: Array, value: Any) -> Any:
    """Where `value` is or belongs in an open table whose size is a power of two. 0 marks a free slot."""
    mask = U64(len(table) - 1)
    slot = ((value * GOLDEN) >> U64(32)) & mask
    while table[slot] != value and table[slot] != U64(0):
        slot = (slot + U64(1)) & mask
    return slot


@kernel
def tally(first: Array, second: Array) -> tuple[Array, Array, Array]:
    """A table of the values of two arrays, with each slot's count in either."""
    size = 8
    while 2 * size < 3 * (len(first) + len(second)):
        size *= 2
    table = np.zeros(size, np.uint64)
    counts = np.zeros((2, size), np.int32)
    for side, values in enumerate((first, second)):
        for value in values:
            slot = find_slot(table, U64(value))
            table[slot] = value
            counts[side, slot] += 1
    return table, counts[0], counts[1]


@inner
def equal(first: Array, second: Array) -> bool:
    if len(first) != len(second):
        return False
    at = 0
    while at < len(first) and first[at] == second[at]:
        at += 1
    return at == len(first)


@kernel
def bit_count(value: Any) -> int:
    count = 0
    while value:
        value &= value - U64(1)
        count += 1
    return count


@inner
def _copy_ranges(source: Array, starts: Array, ends: Array, target: Array) -> None:
    filled = 0
    for number in range(len(starts)):
        piece = source[starts[number] : ends[number]]
        space = target[filled:]
        for at in range(len(piece)):
            space[at] = piece[at]
        filled += len(piece)


def joined_ranges(source: Array, starts: Array, ends: Array) -> Array:
    """The slices `source[start:end]` of an array of bytes, end to end."""
    target = np.empty(int((ends - starts).sum()), np.uint8)
    _copy_ranges(read_only(source), np.array(starts, np.int64), np.array(ends, np.int64), target)
    return target


def read_only(array: Array) -> Array:
    """numba compiles anew for writable arrays, and Arrow's buffers are not."""
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view


def bounds_of(lengths: Any) -> Array:
    """Where pieces of these lengths start when laid end to end, and where the last ends."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def joined(arrays: Iterable[Array], kind: type) -> Array:
    """Flat arrays, end to end. There may be none."""
    return np.concatenate([np.empty(0, kind), *arrays])
