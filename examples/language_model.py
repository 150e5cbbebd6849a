"""A small causal language model on two sources of packed text, which resumes on other ranks.

    torchrun --standalone --nproc-per-node 2 examples/language_model.py --stop-after 20
    torchrun --standalone --nproc-per-node 3 examples/language_model.py

It also runs as a plain script. It writes text/ and language_model.pt into the current folder.
Delete that checkpoint to start again.
"""

import argparse
import os
import random
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import torchrec_io as tio

ROW, ROWS_A_STEP, STEPS, WIDTH, HEADS = 64, 12, 60, 48, 4
EOS, VOCABULARY = 256, 257  # A token is a byte. A real tokeniser's ids are stored in the same way.
DATA, CHECKPOINT = Path("text"), Path("language_model.pt")
features = {"input_ids": tio.VarLen(torch.int64)}


def story(rng: random.Random) -> str:
    animals, verbs = ["cat", "dog", "fox", "owl"], ["sees", "feeds", "follows"]
    return " ".join(
        f"The {rng.choice(animals)} {rng.choice(verbs)} the {rng.choice(animals)}."
        for _ in range(rng.randint(1, 6))
    )


def addition(rng: random.Random) -> str:
    a, b = rng.randint(0, 9), rng.randint(0, 9)
    return f"{a} + {b} = {a + b}"


def tokenise() -> None:
    """Write one record for each document, and count their tokens once for all ranks."""
    rng = random.Random(0)
    for source in (story, addition):
        with tio.TFRecordWriter(DATA / source.__name__, features, shard_size=500) as writer:
            for _ in range(2000):
                writer.write({"input_ids": list(source(rng).encode())})
    tio.build_index(DATA, lengths=["input_ids"])


class Model(nn.Module):
    """One transformer block, whose attention stays inside each document."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(ROW, WIDTH)
        self.attention, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, VOCABULARY)
        )

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        x = self.tokens(batch["input_ids"]) + self.positions(batch["position_ids"])
        segments = batch["segment_ids"]
        may_see = (segments[:, :, None] == segments[:, None, :]).tril()[:, None]  # [B, 1, ROW, ROW]
        q, k, v = self.attention(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        seen = functional.scaled_dot_product_attention(q, k, v, attn_mask=may_see)
        return self.head(x + self.mix(seen.transpose(1, 2).flatten(2)))


def loss_of(model: nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    """Predict each token from those before it in its own document. Padding predicts nothing."""
    segments = batch["segment_ids"]
    counts = (segments[:, 1:] == segments[:, :-1]) & (segments[:, 1:] > 0)
    logits, targets = model(batch)[:, :-1], batch["input_ids"][:, 1:]
    losses = functional.cross_entropy(logits.transpose(1, 2), targets, reduction="none")
    return (losses * counts).mean()  # Over all places, so that every rank's weigh the same.


def main(stop_after: int) -> None:
    torch.manual_seed(0)
    model: nn.Module = Model()
    parts = {"model": model, "optimizer": torch.optim.Adam(model.parameters(), lr=0.01)}
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if ranks > 1:
        dist.init_process_group("gloo")
        model = DistributedDataParallel(model)
    if rank == 0 and not DATA.exists():
        tokenise()
    if ranks > 1:
        dist.barrier()

    # Every row has ROW tokens, so the weights count tokens: three quarters are stories. For the
    # last ten steps, additions take over. They are short, so none is ever cut.
    stories = tio.Packed(tio.TFRecordDataset(DATA / "story-*", features), ROW, eos=EOS)
    additions = tio.TFRecordDataset(DATA / "addition-*", features)
    additions = tio.Packed(additions, ROW, split=False, eos=EOS)
    weights = {0: [3, 1], (STEPS - 10) * ROWS_A_STEP: [1, 3]}
    mixture = tio.Mixture([stories, additions], weights, stop="never")
    parts["loader"] = loader = tio.Loader(mixture, ROWS_A_STEP // ranks)

    step = 0
    if CHECKPOINT.exists():
        saved = torch.load(CHECKPOINT)
        step = saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])
    batches = iter(loader)
    while step < min(stop_after, STEPS):
        parts["optimizer"].zero_grad()
        loss = loss_of(model, next(batches))
        loss.backward()
        parts["optimizer"].step()
        if (step := step + 1) % 20 == 0:
            loss = loss.detach() / ranks
            if ranks > 1:
                dist.all_reduce(loss)
            if rank == 0:
                print(f"step {step}: loss {loss:.3f}")
    if ranks > 1:
        dist.barrier()
        dist.destroy_process_group()
    if rank == 0:  # The loader's state is the same on every rank.
        saved = {name: part.state_dict() for name, part in parts.items()}
        torch.save(saved | {"step": step}, partial := CHECKPOINT.with_suffix(".partial"))
        os.replace(partial, CHECKPOINT)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--stop-after", type=int, default=STEPS, metavar="STEP", help="to resume")
    main(parser.parse_args().stop_after)
