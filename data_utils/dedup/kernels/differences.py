"""Judges two similar texts on what differs between them. However much they share, that counts for nothing here."""

import numpy as np

from data_utils.dedup.kernels import forms as form
from data_utils.dedup.kernels.alignment import edits
from data_utils.dedup.kernels.edit_kinds import (
    AROUND_A_REQUEST,
    DECISIVE,
    DOUBTFUL,
    FEW_WORDS,
    NOISE,
    SLIP,
    edit_at,
    has_content,
    is_idle,
    is_watched,
    kind_of,
)
from data_utils.dedup.kernels.hashing import U64, Array, equal, find_slot, kernel
from data_utils.dedup.kernels.sides import PLAIN, Judge, Side, chosen_of, is_related, vocabulary_of
from data_utils.dedup.kernels.writing import differ_in_code, differ_in_writing

# How much two texts share. An EXCERPT may lack the other's start and end. LOOSE ones may differ in idle edits alone.
COPY, CLOSE, EXCERPT, LOOSE = range(4)
_REMEMBERED = 64  # edits


@kernel
def differ(own: Side, other: Side, role: int, likeness: int, judge: Judge) -> bool:
    """Whether `own` says something else than `other`."""
    if own.traits & other.traits & form.STRUCTURED:  # comments would lead the alignment astray
        if differ_in_code(own, other):
            return True
        own = chosen_of(own, own.forms & form.LITERAL == 0)
        other = chosen_of(other, other.forms & form.LITERAL == 0)
    found = edits(own.tokens, other.tokens)
    if differ_in_writing(own, other, found, role, likeness == COPY, judge):
        return True
    doubts = 0
    vocabulary = np.empty(0, np.uint64)
    for number in range(len(found)):
        edit = edit_at(own, other, found[number], role)
        if likeness == EXCERPT and not len(edit.new.tokens) and not (edit.start and edit.to_the_end):
            continue
        kind = kind_of(edit, own, judge)
        if kind == DECISIVE or (likeness == LOOSE and not is_idle(edit, kind, judge)):
            return True
        if kind == NOISE and edit.added and edit.dropped:
            if role == PLAIN and max(edit.added, edit.dropped) > FEW_WORDS:
                vocabulary = vocabulary if len(vocabulary) else vocabulary_of(other.tokens)
                if is_related(_not_in(edit.new, edit.old), vocabulary, judge):
                    return True  # no header or footer, but another question or answer
            is_content = has_content(edit.new, judge) and has_content(edit.old, judge)
            if is_content and is_watched(edit) and _is_repeated(own, other, found, number):
                return True  # a template's slot
        # What differs at the end may follow from the doubtful edit, as an answer does from its question.
        is_scattered = kind == SLIP or (kind == NOISE and edit.to_the_end >= AROUND_A_REQUEST)
        doubts += (kind == DOUBTFUL) - is_scattered
    return doubts > 0


@kernel
def _not_in(side: Side, other: Side) -> Side:
    vocabulary = vocabulary_of(other.tokens)
    is_new = np.empty(len(side.tokens), np.bool_)
    for token in range(len(is_new)):
        is_new[token] = not vocabulary[find_slot(vocabulary, U64(side.tokens[token]))]
    return chosen_of(side, is_new)


@kernel
def _is_repeated(own: Side, other: Side, found: Array, number: int) -> bool:
    """Whether an earlier edit made the same exchange."""
    start, end, other_start, other_end = found[number]
    for earlier in found[max(number - _REMEMBERED, 0) : number if start < end and other_start < other_end else 0]:
        is_same = equal(own.tokens[earlier[0] : earlier[1]], own.tokens[start:end])
        if is_same and equal(other.tokens[earlier[2] : earlier[3]], other.tokens[other_start:other_end]):
            return True
    return False
