"""Records that are one bare value, with no Example around it."""

import numpy as np

from .. import codec
from ..codec.framing import FOOTER, HEADER
from ..codec.interface import Allocate, Column
from ..records.records import Records
from ..records.spans import gathered
from . import explain
from .columns import Columns
from .fields import Field, Schema, flatten
from .fixed import Fixed
from .origin import Origin, places
from .seeds import Seeds
from .spec import Context, Spec, no_sibling
from .values import Misfit, offsets_of

PAYLOADS = Schema([Field((), "", Fixed(bytes))])
"""The schema of `features=bytes`."""


class PayloadDecoder:
    """Gives each record's payload as bytes."""

    features, schema = bytes, PAYLOADS

    def decode(self, records: Records, allocate: Allocate, seeds: Seeds) -> Columns:
        records.load()
        spans = np.stack([records.starts + HEADER, records.ends - FOOTER], axis=1)
        return Columns(PAYLOADS, [codec.active().strings(records.data, spans, False)], records)


class BareDecoder:
    """Decodes each payload by one spec. Its one field has the path `()`."""

    def __init__(self, spec: Spec) -> None:
        self.features, self.schema = spec, Schema(flatten(spec))

    def decode(self, records: Records, allocate: Allocate, seeds: Seeds) -> Columns:
        records.load()
        read = places if isinstance(self.features, Origin) else payloads
        context = Context(allocate, no_sibling, seeds)
        try:
            values = self.features._decode(read(records, allocate), context)
        except Misfit as misfit:
            raise explain.misfit_error(records, self.schema.fields[0], misfit) from None
        return Columns(self.schema, [values], records)


def payloads(records: Records, allocate: Allocate) -> Column:
    """Return the payloads of loaded records, as a feature with one bytes value in each."""
    starts, ends = records.starts + HEADER, records.ends - FOOTER
    bounds = offsets_of(ends - starts)
    data = gathered(records.data, starts, ends, allocate)
    spans = np.stack([bounds[:-1], bounds[1:]], axis=1)
    return Column(spans, data, np.ones(len(records), np.int64), 1)
