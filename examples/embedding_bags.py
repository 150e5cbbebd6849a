"""Hashed string ids into `EmbeddingBag`, from GZIP shards as Spark leaves them.

Writes its files into the current folder.
"""

import random
from pathlib import Path

import torch
from torch import nn

import torchrec_io as tio

random.seed(0)
torch.manual_seed(0)
for part in range(4):
    with tio.TFRecordWriter(f"clicks/part-r-{part:05}.gz", compression="GZIP") as writer:
        for _ in range(1000):
            viewed = [f"item-{n}" for n in random.sample(range(50), random.randrange(6))]
            country = random.choice(["br", "de", "in", "jp"])
            clicked = any(item.endswith("7") for item in viewed) and country != "de"
            row = {"country": country, "clicked": int(clicked)}
            writer.write(row | ({"viewed": viewed} if viewed else {}))  # Spark leaves out a null.
Path("clicks/_SUCCESS").touch()

BUCKETS = 10_000
features = {
    "viewed": tio.VarLen(tio.Hash(BUCKETS)),
    "country": tio.Hash(BUCKETS),
    "clicked": tio.Fixed(torch.int64),
}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.viewed = nn.EmbeddingBag(BUCKETS, 16, mode="sum", include_last_offset=True)
        self.country = nn.Embedding(BUCKETS, 16)
        self.head = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 2))

    def forward(self, batch):
        viewed = self.viewed(batch["viewed"].values, batch["viewed"].offsets)
        return self.head(torch.cat([viewed, self.country(batch["country"])], dim=1))


model = Model()
optimizer = torch.optim.Adam(model.parameters(), 0.02)
loader = tio.Loader(tio.TFRecordStream("clicks", features, shuffle=True), batch_size=256)
for epoch in range(5):
    right = []
    for batch in loader:
        logits = model(batch)
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits, batch["clicked"]).backward()
        optimizer.step()
        right.append(logits.argmax(dim=1) == batch["clicked"])
    print(f"epoch {epoch}: {100 * torch.cat(right).float().mean():.1f}% right")
