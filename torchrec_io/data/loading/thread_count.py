"""How many threads a Loader has by default.

If Python takes 1/n of a job's time, n threads keep the GIL busy and more would only wait for it.
docs/performance.md works n out for each workload.
"""

from collections.abc import Iterator
from typing import Any

from .. import wrappers
from ..indexed import Indexed
from ..mixture import Mixture
from ..stream import TFRecordStream
from .cores import cores_of_this_rank

_FOR_IMAGES, _FOR_OTHERS = 32, 8


def default_threads(data: Any) -> int:
    """Return this rank's share of the cores, up to the number that the GIL leaves room for."""
    datasets = list(_datasets(data))
    if any(map(_is_foreign, datasets)):
        return 1
    return min(
        cores_of_this_rank(), _FOR_IMAGES if all(map(_decodes_images, datasets)) else _FOR_OTHERS
    )


def _datasets(data: Any) -> Iterator[Any]:
    if isinstance(data, Mixture):
        for member in data._streams:
            yield from _datasets(member)
    else:
        yield from wrappers.leaves(data)


def _is_foreign(dataset: Any) -> bool:
    return not (isinstance(dataset, TFRecordStream) or wrappers.is_ours(dataset))


def _decodes_images(dataset: Indexed | TFRecordStream) -> bool:
    """Whether a job spends most of its time on images, which needs no GIL."""
    if dataset.transform is not None:
        return False
    if isinstance(dataset, TFRecordStream):
        return any(spec._is_image for spec in dataset._maker.specs)
    return any(field.spec._is_image for field in dataset._schema.fields)
