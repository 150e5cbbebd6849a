"""Walking folders, local or remote: what a glob matches, and all that lies below a folder."""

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


def tree(location: Location, entered: list[str]) -> Iterator[Location]:
    if (children := location.children()) is None:
        yield location
    elif not _leads_back(location, entered):
        yield location
        yield from _descendants(location, children, entered)


def _descendants(
    folder: Location, children: list[Location], entered: list[str]
) -> Iterator[Location]:
    """Yield all below a folder, through links too. `entered` is the real folders on the way."""
    if isinstance(folder, LocalPath):
        entered = [*entered, os.path.realpath(folder.path)]
    for child in filter(_is_visible, children):
        yield from tree(child, entered)


def _leads_back(folder: Location, entered: list[str]) -> bool:
    """Whether it is a link to a folder that the walk is inside of, which would be a circle."""
    if not isinstance(folder, LocalPath) or not os.path.islink(folder.path):
        return False
    target = os.path.realpath(folder.path)
    inside = [*entered, os.path.realpath(folder.parent.path)]
    return any(Path(each).is_relative_to(target) for each in inside)
