"""A source as plain text, as pre-training reads it."""

from collections.abc import Iterator, Mapping

from data_utils.errors import DataError, listed
from data_utils.readers.records import BadRow
from data_utils.sources.base import Source


class Documents:
    """The texts of the train split, which are counted as they are read."""

    def __init__(self, source: Source, skip_bad_rows: bool) -> None:
        self._source = source
        self._skip_bad_rows = skip_bad_rows
        self.count = 0
        self.bad_rows = 0

    def __iter__(self) -> Iterator[str]:
        for number, sample in enumerate(self._source.samples(held_out=False), start=1):
            text = sample if isinstance(sample, BadRow) else self._text_of(sample, number)
            if isinstance(text, BadRow):
                if not self._skip_bad_rows:
                    raise DataError(f"{text}. Mend it, or pass --skip_bad_rows.")
                self.bad_rows += 1
            elif text.strip():
                self.count += 1
                yield text

    def _text_of(self, sample: object, number: int) -> str | BadRow:
        columns = sample if isinstance(sample, Mapping) else {"text": sample}
        names = [name for name in columns if len(columns) == 1 or str(name).strip().lower() == "text"]
        if not names:
            problem = f'the row has no column "text", only {listed(columns)}'
        elif not isinstance(text := columns[names[0]], str | None):
            problem = f'its "{names[0]}" {getattr(text, "problem", "is not text")}'
        else:
            return (text or "").encode(errors="replace").decode()  # a tokenizer refuses half a surrogate pair
        return BadRow(self._source.place(sample, number, False), problem)
