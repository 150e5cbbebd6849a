"""Globbing and recursive listing, for local and remote folders."""

import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from ..files import LocalPath, Location
from . import leftovers

_WILDCARD = re.compile(r"[*?[]")


def glob(pattern: Location) -> Iterator[Location]:
    if not _WILDCARD.search(pattern.name) or pattern.parent.name == pattern.name:
        return
    name, parent = pattern.basename, pattern.parent
    listing = parent.children()
    folders = (
        [(parent, listing)]
        if listing is not None
        else [(folder, folder.children()) for folder in glob(parent)]
    )
    for folder, children in folders:
        if children is None:
            continue
        if name == "**":
            yield folder
            yield from _descendants(folder, children, [])
        elif not name:
            yield from children
        else:
            for child in children:
                if child.basename == name or (
                    fnmatchcase(child.basename, name) and (name[0] in "._" or _is_visible(child))
                ):
                    yield child


def _is_visible(location: Location) -> bool:
    return not location.basename.startswith(".") and not leftovers.is_tool_folder(location)


def tree(location: Location, ancestors: list[str]) -> Iterator[Location]:
    """Yield a location and everything visible below it."""
    if (children := location.children()) is None:
        yield location
    elif not _is_link_cycle(location, ancestors):
        yield location
        yield from _descendants(location, children, ancestors)


def _descendants(
    folder: Location, children: list[Location], ancestors: list[str]
) -> Iterator[Location]:
    """Yield all below a folder, following links. `ancestors` has the real paths entered so far."""
    if isinstance(folder, LocalPath):
        ancestors = [*ancestors, os.path.realpath(folder.path)]
    for child in filter(_is_visible, children):
        yield from tree(child, ancestors)


def _is_link_cycle(folder: Location, ancestors: list[str]) -> bool:
    """Whether a folder is a link to one that the walk is already inside."""
    if not isinstance(folder, LocalPath) or not os.path.islink(folder.path):
        return False
    target = os.path.realpath(folder.path)
    inside = [*ancestors, os.path.realpath(folder.parent.path)]
    return any(Path(each).is_relative_to(target) for each in inside)
