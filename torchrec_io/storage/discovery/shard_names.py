"""How a set of shards is named: `train-00000-of-00010` and so on, or `train@10` for all."""

import re

NUMBERING = re.compile(r"-(\d{5,})-of-(\d{5,})")
COUNTED = re.compile(r"(.*)@(\d+)(\..*)?")
"""The groups are the prefix, the count, and any suffix."""


def shard_name(prefix: str, number: int, count: int) -> str:
    return f"{prefix}-{number:05d}-of-{count:05d}"
