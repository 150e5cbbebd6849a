"""Renaming finished shards into place, so that no reader sees a mix of old and new ones."""

import os
import re
import shutil
import stat
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..storage.cache import partial_path
from ..storage.discovery.shard_names import NUMBERING
from ..storage.kinds import PLACEHOLDER

try:
    import fcntl
except ImportError:  # Windows
    fcntl = None  # type: ignore[assignment]


def target_of(path: Path) -> Path:
    """Return the file that writing to `path` replaces or creates, past any links."""
    with suppress(FileNotFoundError):
        mode = os.stat(path).st_mode
        if stat.S_ISDIR(mode):
            raise IsADirectoryError(f"{path} is a folder. Give the name of a file.")
        if not stat.S_ISREG(mode):
            raise OSError(f"{path} is a pipe or a device. Write to a regular file, and copy that.")
    return Path(os.path.realpath(path))


def replace_all(partials: list[Path], paths: list[Path]) -> None:
    """Rename each partial file to its path. After an error, all paths are as they were.

    Keeps `partials` up to date with where those files are.
    """
    targets = list(map(target_of, paths))
    if len(set(targets)) < len(targets):
        raise OSError(f"Some of {paths[0]} to {paths[-1].name} link to one file. Remove the links.")
    for i, (path, target) in enumerate(zip(paths, targets, strict=True)):
        if path.is_symlink():  # The link may lead to another disk, where no rename can go.
            source, partials[i] = partials[i], partial_path(target.parent)
            try:
                shutil.move(source, partials[i])
            finally:
                source.unlink(missing_ok=True)
        with suppress(OSError):
            shutil.copymode(target, partials[i])
    if len(targets) == 1:
        os.replace(partials[0], targets[0])
    else:
        with _folder_lock(paths[0].parent):
            _swap(partials, targets)


def _swap(partials: list[Path], targets: list[Path]) -> None:
    """Move all old shards aside, then rename the new ones into place. Rolls back on an error.

    Meanwhile the first shard is a placeholder that readers refuse, in case the process is killed.
    """
    placeholder = partial_path(targets[0].parent)
    old = {path: partial_path(path.parent).with_suffix(".old") for path in targets if path.exists()}
    renames = list(old.items())
    # The placeholder takes the first name as soon as that is free.
    renames.insert(1 if targets[0] in old else 0, (placeholder, targets[0]))
    renames += zip(partials[1:], targets[1:], strict=True)
    begun = []
    try:
        placeholder.write_bytes(PLACEHOLDER)
        for rename in renames:
            begun.append(rename)
            os.replace(*rename)
        os.replace(partials[0], targets[0])
    finally:
        if partials[0].exists():
            for source, destination in reversed(begun):
                if not source.exists():
                    os.replace(destination, source)
            placeholder.unlink(missing_ok=True)
        else:
            for aside in old.values():
                aside.unlink()


@contextmanager
def _folder_lock(folder: Path) -> Iterator[None]:
    """Keep other writers from renaming in this folder, where the file system has locks."""
    with ExitStack() as stack:
        if fcntl is not None:
            with suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # A fork may have a copy.
        yield


def warn_of_leftovers(prefix: Path, paths: list[Path]) -> None:
    """Warn of an earlier run's shards that were not replaced."""
    # These are not deleted, since they may be this run's input.
    earlier = re.compile(f"{re.escape(prefix.name)}({NUMBERING.pattern})?")
    written = {path.name for path in paths}
    with suppress(OSError):
        names = sorted(set(filter(earlier.fullmatch, os.listdir(prefix.parent))) - written)
        if names := [name for name in names if (prefix.parent / name).is_file()]:
            which = names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1:,} more"
            exact = f"{prefix}@{len(paths)}" if paths != [prefix] else prefix
            warnings.warn(
                f"{prefix.parent} still holds {which} from an earlier run, which the folder or a "
                f'glob would read too. Delete what is old, or read "{exact}".',
                stacklevel=4,
            )
