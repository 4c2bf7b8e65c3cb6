"""An environment takes its task from a row's columns, so rows that share a stock prompt are told apart by those."""

import json
from collections.abc import Mapping, Sequence

import numpy as np

from data_utils.common.key_sets import among
from data_utils.examples.conversation import Dialogue, Example, Turn
from data_utils.phases.duplicates import Split
from data_utils.phases.scan import ScannedSplit, prompt_hashes, prompt_key
from data_utils.sources.base import columns_as_json

_MOST_DIALOGUES = 16


def most_to_share(dialogues: int) -> int:
    """How many of them may have one opening before it counts as stock."""
    return int(np.clip(dialogues // 4, 2, max(_MOST_DIALOGUES, dialogues // 100)))


def task_of(example: Example) -> Dialogue:
    """Saved models hold hashes of this, so it must never change."""
    filled = {name: value for name, value in json.loads(columns_as_json(example.columns)).items() if value is not None}
    return (*example.subject, Turn("columns", json.dumps(filled, sort_keys=True)))


def by_task(splits: Sequence[Split], seed: int) -> Mapping[Split, ScannedSplit]:
    """Their scans, in which a row with a stock prompt has the key and the hash of its task."""
    scans = {split: split.member.scan.split(split.held_out) for split in splits}
    prompts = np.concatenate([scan.prompts for scan in scans.values()])
    readable = np.concatenate([scan.readable for scan in scans.values()])
    distinct, counts = np.unique(prompts[readable], return_counts=True)
    if not (counts > most_to_share(len(distinct))).any():
        return scans
    examples = (each for member, held_out in splits for _, each in member.source.examples(held_out))
    subjects = (task_of(each) if isinstance(each, Example) else () for each in examples)
    keys, tasks = np.array([(prompt_key(each, seed), prompt_hashes(each)[-1]) for each in subjects], np.uint64).T
    _, first = np.unique(tasks[readable], return_index=True)
    distinct, counts = np.unique(prompts[readable][first], return_counts=True)
    stock = distinct[counts > most_to_share(len(first))]
    if len(first) == 1:  # rows that are all alike stand for as many tasks that the environment draws
        draws = ((Turn(str(tasks[readable][0]), str(row)),) for row in range(len(tasks)))
        keys = tasks = np.array([prompt_key(each, seed) for each in draws], np.uint64)
        stock = distinct
    is_stock = among(prompts, stock) & readable
    own = slice(0, 0)
    for split, scan in scans.items():
        own = slice(own.stop, own.stop + len(scan.keys))
        hashes = scan.hashes.copy()
        hashes[np.cumsum(scan.counts) - 1] = np.where(is_stock[own], tasks[own], prompts[own])
        scans[split] = scan._replace(keys=np.where(is_stock[own], keys[own], scan.keys), hashes=hashes)
    return scans
