"""Guesses which features are raw arrays, and of what dtype and shape."""

from ..features.contents import Shapes
from ..records.records import Records
from .pixels import Layout, guess_shape, raw_layout
from .record import decode


class RawGuesses:
    """The layouts that the first record suggests, for as long as each other one agrees."""

    def __init__(self) -> None:
        self._is_first = True
        self._guesses: dict[str, tuple[str, list[str], Shapes]] = {}
        """By key: the dtype, the features that give the shape, and the shapes so far."""

    def add(self, records: Records) -> None:
        for record in decode(records):
            if not (self._is_first or self._guesses):
                return
            integers = record.integers
            for key in list(record.features if self._is_first else self._guesses):
                dims, names = guess_shape(key, integers)
                layouts = {raw_layout(len(value), dims) for value in record.get(key).blobs}
                if not all(self._agrees(key, names, layout) for layout in layouts):
                    self._guesses.pop(key, None)
            self._is_first = False

    def _agrees(self, key: str, names: list[str], layout: Layout | None) -> bool:
        if layout is None:
            return False
        dtype, sources, shapes = self._guesses.setdefault(key, (layout[0], names, Shapes()))
        shapes.add(layout[1])
        return (dtype, sources) == (layout[0], names) and shapes.common is not None

    def describe(self, key: str) -> str | None:
        if key not in self._guesses:
            return None
        dtype, names, shapes = self._guesses[key]
        return f"raw arrays, perhaps {dtype} {shapes.common}, by {', '.join(names)}"
