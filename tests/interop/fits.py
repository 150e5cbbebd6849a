"""Lightning runs that are stopped and resumed, on any number of ranks."""

from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import torchrec_io as tio
from tests.support import ID


def stream(files, **options):
    return tio.TFRecordStream(files, ID, shuffle=True, buffer_size=6, **options)


def mixture(files, **options):
    return tio.Mixture([stream(files), stream(files, seed=1)], [2, 1], **options)


def steps(files):
    return tio.Steps(tio.TFRecordDataset(files, ID | {"tokens": tio.VarLen("int64")}), group=None)


LOADERS = {
    "dataset": lambda files: tio.Loader(tio.TFRecordDataset(files, ID), 4, shuffle=True),
    "stream": lambda files: tio.Loader(stream(files), 4),
    "mixture": lambda files: tio.Loader(mixture(files, stop="shortest"), 8),
    "steps": lambda files: tio.Loader(steps(files), 6, shuffle=True),
    "blend": lambda files: tio.Loader(
        tio.Mixture([steps(files), steps(files)], [2, 1], stop="never"), 4
    ),
    "filtered": lambda files: tio.Loader(
        tio.Mixture([stream(files, filter=lambda s: s["id"] % 3)], [1], stop="never"), 4
    ),
    "endless": lambda files: tio.Loader(mixture(files, stop="never"), 8),
}
ENDLESS = ["blend", "filtered", "endless"]


class Module(lightning.LightningModule):
    """Records the ids of each batch that it trains on."""

    def __init__(self, make_loader):
        super().__init__()
        self.model, self.make_loader, self.seen = torch.nn.Linear(1, 1), make_loader, []

    def train_dataloader(self):
        return self.make_loader()

    def training_step(self, batch):
        ids = torch.cat([each["id"] for each in batch]) if isinstance(batch, list) else batch["id"]
        self.seen.append(ids.tolist())
        return self.model(ids[:, None].float()).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0)


class EveryStage(Module):
    """Records the ids of each batch of every stage."""

    val_dataloader = test_dataloader = predict_dataloader = Module.train_dataloader

    def configure_model(self):  # ModelParallelStrategy demands one.
        pass

    def validation_step(self, batch):
        self.seen.append(batch["id"].tolist())

    test_step = predict_step = validation_step


def trainer(*callbacks, kind=lightning.Trainer, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return kind(
        accelerator="cpu",
        callbacks=list(callbacks),
        enable_checkpointing=bool(callbacks),
        **quiet | options,
    )


def fit(module, *callbacks, checkpoint=None, **options):
    trainer(*callbacks, **options).fit(module, ckpt_path=checkpoint)
    return module.seen


def savers(folder):
    """Return callbacks that save a checkpoint after each step, epoch and validation."""
    return [
        ModelCheckpoint(folder, "step-{step}", save_top_k=-1, every_n_train_steps=1),
        EpochSaver(folder, "epoch-{step}", save_top_k=-1, save_on_train_epoch_end=True),
        ValidationSaver(folder, "validation-{step}", save_top_k=-1, save_on_train_epoch_end=False),
    ]


class EpochSaver(ModelCheckpoint):
    pass


class ValidationSaver(ModelCheckpoint):
    pass


def resumes_exactly(make_module, folder, **options):
    """Check that each checkpoint resumes an unbroken run, and return that run's batches."""
    whole = fit(make_module(), *savers(folder), **options)
    if torch.distributed.is_initialized():
        torch.distributed.barrier()  # Rank 0 has finished saving.
    checkpoints = sorted(Path(folder).glob("*.ckpt"))
    assert len(checkpoints) > len(whole)
    for path in checkpoints:
        step = int(path.stem.split("=")[1])
        if step < len(whole):
            rest = fit(make_module(), checkpoint=path, **options)
            assert rest == whole[step:], (path.name, rest, whole[step:])
    return whole
