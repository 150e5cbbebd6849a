"""Records large enough to travel in slabs, whose every byte can be checked."""

import torch

import torchrec_io as tio
from tests.support import ID, example, ints, strings, write

SIZE = 40_000
FEATURES = ID | {"image": tio.Raw("uint8", (SIZE,))}


def write_images(folder, count=200):
    records = (example(id=ints(n), image=strings(bytes([n]) * SIZE)) for n in range(count))
    return write(folder / "images", records)


def is_intact(batch):
    return torch.equal(batch["image"], batch["id"].to(torch.uint8)[:, None].expand(-1, SIZE))
