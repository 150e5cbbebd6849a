"""A slice of a split, such as `train[:90%]`. The syntax and rounding are TFDS's."""

import re

_BOUND = r"(?:(-?[\d_.]+)(%|shard)?)?"
_SLICE = re.compile(rf"([\w-]+)(?:\[\s*{_BOUND}\s*(:)?\s*{_BOUND}\s*\])?")


def split_name(text: str) -> str:
    return _match(text)[1]


def bounds(text: str, lengths: list[int]) -> tuple[int, int]:
    """Return the slice's first record and its end, in a split whose shards have these lengths."""
    name, low, low_unit, colon, high, high_unit = _match(text).groups()
    unit, total = low_unit or high_unit, sum(lengths)
    is_one_shard = unit == "shard" and not colon and not high
    if not (text == name or colon or is_one_shard) or high_unit not in (None, unit):
        raise _unreadable(text)

    def number(digits: str | None) -> int | None:
        if digits is None:
            return None
        try:
            return round(float(digits) * total / 100) if unit == "%" else int(digits)
        except ValueError:
            raise _unreadable(text) from None

    start, stop = number(low) or 0, number(high)
    if unit == "shard":
        if is_one_shard:
            stop = start + 1
        # TFDS counts a stop of 0 from the end.
        return sum(lengths[:start]), sum(lengths[: stop or None])
    if max(abs(start), abs(stop or 0)) > total:
        raise ValueError(f"The split {text!r} reaches past its {total:,} records.")
    start, stop, _ = slice(start, stop).indices(total)
    return start, stop


def _match(text: str) -> re.Match[str]:
    if (match := _SLICE.fullmatch(text)) is None:
        raise _unreadable(text)
    return match


def _unreadable(text: str) -> ValueError:
    return ValueError(
        f'Cannot read the split {text!r}. Examples: "train", "train[:90%]", "train[10:20]", '
        '"train[:2shard]", "train+test", "all".'
    )
