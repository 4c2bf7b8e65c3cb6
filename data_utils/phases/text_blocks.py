"""Plain text as in pre-training: documents end to end, cut into blocks of equal length."""

from itertools import islice
from pathlib import Path

import pyarrow as pa
from torch import Tensor

from data_utils.errors import DataError
from data_utils.phases import cache
from data_utils.phases.phase_dataset import as_tensor
from data_utils.sources.base import Source, hash_of
from data_utils.sources.documents import Documents
from data_utils.tokenization.chat_format import ChatFormat
from data_utils.tokenization.encoder import Encoder

_DOCUMENTS_AT_ONCE = 1000
_SCHEMA = pa.schema([("input_ids", pa.list_(pa.int32()))])


class TextBlocks:
    """A source's train split, by way of the cache. Text that is shorter than a block makes one short block."""

    def __init__(self, source: Source, chat_format: ChatFormat, length: int, root: Path, skip_bad_rows: bool) -> None:
        self._source = source
        self._format = chat_format
        self._length = length
        self._skip_bad_rows = skip_bad_rows
        identity = [cache.FORMAT_VERSION, source.fingerprint(), chat_format.fingerprint, length, skip_bad_rows]
        self.fingerprint = hash_of(identity)[:24]
        folder = cache.folder_for(root, "text", identity)
        manifest, _ = cache.open_or_build(folder, self._build, rebuild=False)
        self.documents = manifest["documents"]
        self.bad_rows = manifest["bad_rows"]
        self._blocks = cache.read_table(folder, "train").column(0)

    def __len__(self) -> int:
        return len(self._blocks)

    def __getitem__(self, index: int) -> Tensor:
        """[length] ids; the last block may be shorter."""
        return as_tensor(self._blocks[index])

    def _build(self, folder: Path) -> cache.Manifest:
        blocks = 0
        documents = Documents(self._source, self._skip_bad_rows)
        texts = iter(documents)
        encoder = Encoder(self._format)
        waiting: list[int] = []
        with pa.ipc.new_file(str(cache.arrow_file(folder, "train")), _SCHEMA) as writer:
            while batch := list(islice(texts, _DOCUMENTS_AT_ONCE)):
                for ids in encoder.ids(batch):
                    # A document may bring its own.
                    waiting += [] if ids[:1] == self._format.text_opening else self._format.text_opening
                    waiting += ids if ids[-1:] == self._format.text_closing else ids + self._format.text_closing
                full = len(waiting) // self._length
                rows = [waiting[row * self._length : (row + 1) * self._length] for row in range(full)]
                writer.write_table(pa.table([rows], schema=_SCHEMA))
                waiting = waiting[full * self._length :]
                blocks += full
            if len(waiting) > 1:
                writer.write_table(pa.table([[waiting]], schema=_SCHEMA))
                blocks += 1
        if not blocks:
            raise DataError(f"{self._source.name} holds no text.")
        counts = {"rows": blocks, "documents": documents.count, "bad_rows": documents.bad_rows}
        return counts | {"sources": [{"name": self._source.name}]}
