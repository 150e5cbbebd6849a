"""The interface of a command, exit codes, and helpers for arguments and output."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

OK, BAD_DATA, BAD_USE = 0, 1, 2


class Command(Protocol):
    """A command is a module. Its docstring is its help: a summary, then examples."""

    def add_arguments(self, parser: ArgumentParser) -> None: ...

    def run(self, args: Namespace) -> tuple[Any, int]:
        """Return a JSON-safe report, and the exit code."""

    def lines(self, report: Any) -> Iterator[str]:
        """Format a report as lines of text. The caller escapes control characters."""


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
