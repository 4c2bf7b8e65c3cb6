"""Progress bars that stay out of the way."""

import logging
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

logger = logging.getLogger(__name__)

Item = TypeVar("Item")


def with_progress(items: Iterable[Item], action: str, total: int | None = None, unit: str = "rows") -> Iterator[Item]:
    """Shows a bar on a terminal, once the work has taken a while."""
    shown = logger.isEnabledFor(logging.INFO)
    return iter(tqdm(items, action, total, leave=False, unit=f" {unit}", delay=2, disable=None if shown else True))
