"""Distributed training that checkpoints after each step, and resumes on any number of ranks.

    torchrun --standalone --nproc-per-node 2 examples/ddp.py --stop-after 10
    torchrun --standalone --nproc-per-node 3 examples/ddp.py

Writes its data and ddp.pt into the current folder. Delete that checkpoint to start again.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import torchrec_io as tio

GLOBAL_BATCH, EPOCHS = 24, 2
DATA, CHECKPOINT = Path("lines.tfrecord"), Path("ddp.pt")
features = {"x": tio.Fixed(torch.float32, shape=(3,)), "y": tio.Fixed(torch.float32, shape=(1,))}


def main(stop_after: int | None) -> None:
    torch.manual_seed(0)
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    model = DistributedDataParallel(torch.nn.Linear(3, 1).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)
    if dist.get_rank() == 0 and not DATA.exists():
        with tio.TFRecordWriter(DATA, features) as writer:
            for x in torch.randn(20 * GLOBAL_BATCH, 3):
                writer.write({"x": x, "y": x.sum()})
    dist.barrier()

    # With the same global batch, each step has the same samples on any number of ranks.
    dataset = tio.TFRecordDataset(DATA, features)
    loader = tio.Loader(dataset, GLOBAL_BATCH // dist.get_world_size(), shuffle=True, device=device)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if CHECKPOINT.exists():
        for name, state in torch.load(CHECKPOINT, map_location=device).items():
            parts[name].load_state_dict(state)
    dist.barrier()

    steps = 0
    while loader.epoch < EPOCHS and steps != stop_after:
        for batch in loader:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(batch["x"]), batch["y"]).backward()
            optimizer.step()
            if dist.get_rank() == 0:  # The loader's state is the same on every rank.
                torch.save({name: part.state_dict() for name, part in parts.items()}, "ddp.partial")
                os.replace("ddp.partial", CHECKPOINT)
            if (steps := steps + 1) == stop_after:
                break
    if dist.get_rank() == 0:
        print(f"{steps} steps, weights {[round(w, 4) for w in model.module.weight[0].tolist()]}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--stop-after", type=int, metavar="STEPS", help="stop early, to resume")
    args = parser.parse_args()
    if "LOCAL_WORLD_SIZE" not in os.environ:
        parser.error("start this with torchrun, as --help shows")
    main(args.stop_after)
