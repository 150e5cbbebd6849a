"""Exit codes, and helpers for the commands' arguments and output.

A command is a module, whose docstring is its help: a summary, then examples. It has
`add_arguments(parser)`; `run(args)`, which returns a JSON-safe report and the exit code; and
`lines(report)`, which formats the report as text. The caller escapes control characters.
"""

from argparse import ArgumentTypeError
from collections.abc import Iterator, Sequence

OK, BAD_DATA, BAD_USE = 0, 1, 2


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected a positive integer, not {text!r}")
    return int(text)


def position(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"expected a record's number, from 0, not {text!r}")
    return int(text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()
