"""What file names say: which are shards, and which are the leftovers of tools.

A set of shards is named `train-00000-of-00010` and so on, or `train@10` for all. Leftovers are
sidecars, work folders and duplicates. Only names and links decide what is left out, never the
content, so a damaged shard is not mistaken for a leftover.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from ...errors import warn
from ..files import LocalPath, Location, Source

NUMBERING = re.compile(r"-(\d{5,})-of-(\d{5,})")
# Other writers spell that `train_0-of-3` or `train.1of3`, or give no count, as in `part-00000`.
_OF_COUNT = re.compile(
    r"(?P<prefix>.*)(?<!\d)(?P<number>\d+)(?P<of_count>[-_. ]?of[-_. ]?(?P<count>\d+))"
    r"(?P<suffix>[^/\\]*)",
    re.IGNORECASE,
)
_LAST_NUMBER = re.compile(r"(?P<prefix>.*)(?<!\d)(?P<number>\d+)(?P<suffix>[^\d/\\]*)")
_DATE = re.compile(r"(?<!\d)(19|20)\d\d(\D?\d\d)?\D$")  # What comes before a month or a day.
COUNTED = re.compile(r"(.*)@(\d+)(\..*)?")
"""The groups are the prefix, the count, and any suffix."""

_SIDECAR = re.compile(
    r"\..*|_(SUCCESS|DONE|started_.*|committed_.*|(common_)?metadata)|.*_\$folder\$"
    r"|README|LICEN[CS]E|NOTICE|METADATA|MANIFEST|(MD5|SHA\d+)SUMS|Thumbs\.db|nohup\.out"
    r"|.*:Zone\.Identifier|(.*[._-])?(schema|stats|statistics)\.pb"
    r"|.*\.(idx|index|tfindex|tfidx|tfrecords?_(idx|index)|crc|md5|sha\d+|lock|aria2|dvc"
    r"|jsonl?|spec|txt|md|rst|pbtxt|[ct]sv|ya?ml|toml|ini|cfg|cff|xml|html|pdf|log|metadata"
    r"|labels|names|vocab|py|sh|ipynb|np[yz]|png|jpe?g)",
    re.IGNORECASE | re.DOTALL,
)
_BOOKKEEPING = re.compile(
    r"_spark_metadata|_delta_log|_logs|__MACOSX|__pycache__|lost\+found|@eaDir|\$RECYCLE\.BIN"
)
# The temporary output folders of Hadoop, Spark, Beam and TFDS.
_WORK_FOLDER = re.compile(
    r"_temporary|_tmp\..*|__magic.*|beam-temp-.*|\d+\.\d+\.\d+\.incomplete.*|incomplete\..*"
)
_UNFINISHED = re.compile(
    r"(.+?)(_?\.gstmp|\._COPYING_|(\.[0-9a-f]{8})?\.partial|\.tempstate\d+"
    r"|\.(te?mp|part|filepart|crdownload|download|incomplete|inprogress))",
    re.IGNORECASE,
)
_BACKUP = re.compile(r"(.+?)(~|\.(bak|backup|orig|old))", re.IGNORECASE)
# What browsers, file managers, wget, the AWS client and compressors add to a name.
_COPY = re.compile(
    r" ?\(\d+\)| - Copy| copy( \d+)?|\.[0-9a-fA-F]{8}$|\.\d$|\.(?P<compressed>gz|gzip|zlib|zz)$"
)


def shard_name(prefix: str, number: int, count: int) -> str:
    return f"{prefix}-{number:05d}-of-{count:05d}"


def is_partition(name: str) -> bool:
    """Whether a folder is named as Hive and Spark name a partition: `day=2`."""
    return "=" in name[1:]


def has_shards(folder: Location) -> bool:
    """Whether a folder is a partition, or has a file that is named like a shard."""
    with suppress(OSError):
        return is_partition(folder.basename) or any(
            (".tfrec" in name or _OF_COUNT.match(name)) and not _SIDECAR.fullmatch(name)
            for name in (child.basename for child in folder.children() or ())
        )
    return False


def is_tool_folder(location: Location) -> bool:
    """Whether a folder is a tool's own, which wildcards skip. Warns if a job left data in it."""
    if _BOOKKEEPING.fullmatch(location.basename):
        return True
    if not _WORK_FOLDER.fullmatch(location.basename) or location.children() is None:
        return False
    if file := _first_file(location, depth=8):
        warn(
            f"{file.name} is passed over, with all else in {location.basename}: it is from a job "
            "that is running or did not finish, so the shards beside it may not be complete."
        )
    return True


def _first_file(location: Location, depth: int) -> Location | None:
    if (children := location.children()) is None:
        return None if _SIDECAR.fullmatch(location.basename) else location
    if depth:
        for child in children:
            if file := _first_file(child, depth - 1):
                return file
    return None


def without_copies(matches: list[Location]) -> list[Location]:
    """Leave out sidecars, and each temporary copy or backup of another match."""
    matches = [match for match in matches if not _SIDECAR.fullmatch(match.basename)]
    names, kept = {match.name for match in matches}, []
    for match in matches:
        unfinished = _UNFINISHED.fullmatch(match.name)
        copy = unfinished or _BACKUP.fullmatch(match.name)
        if copy and copy[1] in names:
            kind = "a temporary copy" if unfinished else "a backup"
            warn(
                f"{match.name} is passed over, as {kind} of {copy[1]}. Delete it, or give it by "
                "name to read it."
            )
            continue
        if unfinished and match.children() is None:
            warn(
                f"{match.name} is named as an unfinished download or copy, so it may lack records. "
                "It is read all the same. Rename it if it is complete."
            )
        kept.append(match)
    return kept


def without_aliases(sources: list[Source]) -> list[Source]:
    """Drop extra paths that links give to one file, keeping the path with the fewest links."""
    real_folder, by_file = cache(os.path.realpath), defaultdict(list)
    for source in sources:
        if isinstance(source.location, LocalPath):
            folder, name = os.path.split(path := source.location.path)
            is_link = os.path.islink(path)
            real = os.path.realpath(path) if is_link else os.path.join(real_folder(folder), name)
            by_file[real].append((Path(path), source))
    aliases: set[Source] = set()
    for names in (names for names in by_file.values() if len(names) > 1):
        names.sort(key=lambda each: sum(map(Path.is_symlink, (each[0], *each[0].parents))))
        (first, _), *others = names
        aliases.update(source for path, source in others if not _are_sibling_shards(first, path))
    return [source for source in sources if source not in aliases]


def _are_sibling_shards(a: Path, b: Path) -> bool:
    """Whether two paths differ only in their shard numbers."""
    # Both are read, since content-addressed stores link equal shards to one file.
    return a.parent == b.parent and NUMBERING.sub("/", a.name) == NUMBERING.sub("/", b.name)


def warn_of_copies(sources: list[Source]) -> None:
    """Warn of files that are named like copies of others. Names are no proof, so all are read."""
    by_name = {source.name: source for source in sources}
    for source in sources:
        name = source.location.basename
        if not (mark := _COPY.search(name)):
            continue
        original = source.name.removesuffix(name) + name[: mark.start()] + name[mark.end() :]
        if other := by_name.get(original):
            begins_alike = source.size and other.head.startswith(source.head)
            if begins_alike or mark["compressed"]:
                warn(
                    f"{source.name} seems to be a copy of {original}. Both are read, so its "
                    "records may come twice. Delete one, or use a pattern that matches only one."
                )


def warn_of_gaps(sources: list[Source]) -> None:
    """Warn of numbered sets of shards that are incomplete, or mixed with another run's."""
    names, counts = {source.name for source in sources}, defaultdict(list)
    for shards in _sets_with_count(sources):
        counts[shards[0]["prefix"], shards[0]["suffix"]].append(str(int(shards[0]["count"])))
        _warn_if_incomplete(shards)
    for (prefix, suffix), found in counts.items():
        if (single := re.sub("[-_.]$", "", prefix) + suffix) in names:
            warn(
                f"{single} lies beside the shards {prefix}*. If either is left over from an "
                "earlier run, its records are read too."
            )
        if len(found) > 1:
            warn(
                f"{prefix}* holds sets of {' and of '.join(found)} shards. If one is left over "
                "from an earlier run, its records are read too."
            )
    _warn_of_skipped_numbers([source for source in sources if not _OF_COUNT.fullmatch(source.name)])


def _sets_with_count(sources: list[Source]) -> Iterator[list[re.Match[str]]]:
    """Yield the matches of `_OF_COUNT` for each set of shards."""
    groups, suffix = defaultdict(list), itemgetter("suffix")
    for source in sources:
        if match := _OF_COUNT.fullmatch(source.name):
            groups[match["prefix"], match["of_count"]].append(match)
    for matches in groups.values():
        # Suffixes tell sets apart only if a number repeats, since each shard may end with its hash.
        if len({match["number"] for match in matches}) == len(matches):
            yield matches
        else:
            yield from (list(own) for _, own in groupby(sorted(matches, key=suffix), suffix))


def _warn_if_incomplete(shards: list[re.Match[str]]) -> None:
    prefix, lowest, of_count, count, suffix = min(shards, key=lambda m: int(m["number"])).groups()
    present, start, stop = {int(match["number"]) for match in shards}, 0, int(count)
    if stop in present:  # Some writers count from 1, and some give the last number as the count.
        start, stop = min(int(lowest), 1), stop + 1
    if len(present) < stop - start:
        first = next(number for number in range(start, stop) if number not in present)
        suffix = suffix if all(match["suffix"] == suffix for match in shards) else "*"
        warn(
            f"Only {len(present)} of {stop - start} shards were found; the first one missing is "
            f"{prefix}{first:0{len(lowest)}}{of_count}{suffix}."
        )


def _warn_of_skipped_numbers(sources: list[Source]) -> None:
    """Warn of gaps among shards whose names give no count."""
    sets: dict[tuple[str, str], dict[str, Location]] = defaultdict(dict)
    for source in sources:
        if (match := _LAST_NUMBER.fullmatch(source.name)) and not _DATE.search(match["prefix"]):
            sets[match["prefix"], match["suffix"]][match["number"]] = source.location
    for (prefix, suffix), shards in sets.items():
        present, lowest = set(map(int, shards)), min(shards, key=int)
        start, last = int(lowest), max(present)
        skipped = last + 1 - start - len(present)
        # Numbers that start high, or leave out every other one, are more likely ids or offsets.
        if start > 1 or not 0 < skipped < len(present) - 1:
            continue
        missing = f"{prefix}{min(set(range(start, last)) - present):0{len(lowest)}}{suffix}"
        # A pattern may leave a file out on purpose, as for cross-validation.
        if all(child.name != missing for child in shards[lowest].parent.children() or ()):
            warn(
                f"{missing} seems to be missing, since the shards beside it are numbered up to "
                f"{last}. If there is no such shard, give the files as a list."
            )
