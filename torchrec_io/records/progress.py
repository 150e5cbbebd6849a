"""Progress bars, shown only on a terminal and only for work that takes a while."""

import threading
from typing import TYPE_CHECKING, NoReturn

from tqdm import tqdm

if TYPE_CHECKING:
    _Base = tqdm[NoReturn]
else:
    _Base = tqdm


class Progress(_Base):
    """Counts bytes."""

    # tqdm would otherwise leave a thread running, and create a multiprocessing lock.
    monitor_interval = 0
    _lock = threading.RLock()

    def __init__(self, action: str, total: int) -> None:
        super().__init__(
            desc=action, total=total, unit="B", unit_scale=True, disable=None, delay=0.5
        )
