"""Finds from the first rows of local files what would stop a run later, by the code that would stop it."""

from collections.abc import Sequence
from contextlib import suppress

from data_utils.common.hub_names import is_missing_folder
from data_utils.phases.corpus import Corpus
from data_utils.phases.splits import Phase
from data_utils.readers.records import BeyondHeadError


def check_first_rows(corpus: Corpus, phases: Sequence[Phase]) -> list[Phase]:
    """Raises DataError for a wrong column or a bad row. Returns those of `phases` that no row can serve.

    Where the heads leave a doubt, the files are scanned. That costs a good run little, as the scan is cached for it.
    """
    with suppress(BeyondHeadError):
        if not _unserved(corpus.heads(), phases):
            return []
    return _unserved(corpus, phases)


def _unserved(corpus: Corpus, phases: Sequence[Phase]) -> list[Phase]:
    members = corpus.members(min(phases))
    local = [member for member in members if member.is_local]
    # The mapping may be meant for any of the sources, also for one that these phases do not read.
    if len(local) == len(corpus.members(Phase.SFT)) and (
        corpus.options.head_only or not all(member.has_cached_scan() for member in local)
    ):
        corpus.check_columns()
    for member in local:
        member.scan  # noqa: B018 (it refuses a bad row)
    return [phase for phase in phases if local == members and corpus.why_unusable(phase)]


def check_encoder(corpus: Corpus, phase: Phase) -> None:
    """Refuses a --dedup_encoder whose folder is missing, unless its verdicts are cached."""
    encoder = corpus.dedup and corpus.dedup.encoder
    if encoder and is_missing_folder(encoder) and all(member.is_local for member in corpus.members(phase)):
        corpus.verdicts(phase)
