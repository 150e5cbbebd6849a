"""Records that are one bare value, with no Example around it."""

import numpy as np

from ..codec.interface import FOOTER, HEADER, Allocate, Column
from ..records.records import Records
from ..records.spans import gathered
from . import explain
from .decoder import Decoded
from .fields import flatten
from .origin import Origin, places
from .seeds import Seeds
from .spec import Context, Spec, no_sibling
from .values import Misfit, offsets_of


class BareDecoder:
    """Decodes each payload by one spec. Its one field has the path `()`."""

    def __init__(self, spec: Spec) -> None:
        self.fields = flatten(spec)
        self.features = spec

    def decode(self, records: Records, allocate: Allocate, seeds: Seeds) -> Decoded:
        records.load()
        read = places if isinstance(self.features, Origin) else payloads
        context = Context(allocate, no_sibling, seeds)
        try:
            values = self.features._decode(read(records, allocate), context)
        except Misfit as misfit:
            raise explain.misfit_error(records, self.fields[0], misfit) from None
        return Decoded(records, self.fields, [values])


def payloads(records: Records, allocate: Allocate) -> Column:
    """Return the payloads of loaded records, as a feature with one bytes value in each."""
    starts, ends = records.starts + HEADER, records.ends - FOOTER
    bounds = offsets_of(ends - starts)
    data = gathered(records.data, starts, ends, allocate)
    spans = np.stack([bounds[:-1], bounds[1:]], axis=1)
    return Column(spans, data, np.ones(len(records), np.int64), 1)
