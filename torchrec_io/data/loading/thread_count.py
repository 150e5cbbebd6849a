"""How many threads a Loader has by default.

If Python takes 1/n of a job's time, n threads keep the GIL busy and more would only wait for it.
docs/performance.md works n out for each workload.
"""

import os
from typing import Any

from torch.utils.data import Subset

from ...storage.threads import cpu_count
from ..indexed import Indexed
from ..mixture import Mixture
from ..stream import TFRecordStream

_FOR_IMAGES, _FOR_OTHERS = 32, 8


def default_threads(data: Any) -> int:
    """Return this rank's share of the cores, up to the number that the GIL leaves room for."""
    share = cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(1, min(share, _FOR_IMAGES if _mostly_decodes_images(data) else _FOR_OTHERS))


def _mostly_decodes_images(data: Any) -> bool:
    if isinstance(data, Subset):
        return _mostly_decodes_images(data.dataset)
    if isinstance(data, Mixture):
        return all(map(_mostly_decodes_images, data._streams))
    if not isinstance(data, Indexed | TFRecordStream) or data.transform is not None:
        return False
    fields = data._fields() if isinstance(data, Indexed) else data._maker.fields
    return any(field.spec._is_image for field in fields)
