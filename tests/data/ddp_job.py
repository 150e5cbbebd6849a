"""Two epochs of DDP on a stream, saving what each rank saw. test_distributed.py launches it."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import torchrec_io as tio

if __name__ == "__main__":
    context, on_error = sys.argv[1:]
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    features = {"id": tio.Fixed("int64")}
    stream = tio.TFRecordStream("data", features, batch_size=4, shuffle=True, on_error=on_error)
    loader = DataLoader(
        stream, None, num_workers=2, multiprocessing_context=context, persistent_workers=True
    )
    epochs = []
    for epoch in range(2):
        stream.set_epoch(epoch)
        epochs.append([])
        for batch in loader:
            model(batch["id"][:, None].float()).sum().backward()
            epochs[-1].append(batch["id"].tolist())
        assert len(epochs[-1]) == len(loader)
    Path(f"rank-{dist.get_rank()}.json").write_text(json.dumps(epochs))
    dist.barrier()
    dist.destroy_process_group()
