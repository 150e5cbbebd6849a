"""Lightning on one rank, where a stream may have no length, so that Lightning prefetches."""

import logging
import pickle
import warnings
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader

import torchrec_io as tio
from tests.support import ID, example, floats, id_batches, ids, ints, numbered, write

lightning = pytest.importorskip("lightning", reason="needs the interop extra")

from tests.interop.fits import (  # noqa: E402
    ENDLESS,
    LOADERS,
    EveryStage,
    Module,
    fit,
    resumes_exactly,
    savers,
    stream,
    trainer,
)

pytestmark = pytest.mark.filterwarnings("error:This (Loader|checkpoint)")


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.WARNING, "lightning.pytorch")
    warnings.filterwarnings("ignore", module="lightning")


@pytest.fixture
def files(tmp_path):
    return numbered(tmp_path / "data", [7, 4])


def epochs(loader, count, limit=None):
    """Return the batches of `count` epochs of a plain loop, without a trainer."""
    batches = []
    for epoch in range(count):
        loader.set_epoch(epoch)
        batches += id_batches(batch for _, batch in zip(range(limit or 99), loader, strict=False))
    return batches


@pytest.mark.parametrize("kind", ["dataset", "stream", "indexed stream", "steps", "mixture"])
@pytest.mark.parametrize("end", [{"max_epochs": 3}, {"max_steps": 8}], ids=str)
def test_each_checkpoint_goes_on_exactly(files, tmp_path, kind, end):
    if kind == "indexed stream":
        tio.build_index(files)
    make = partial(LOADERS[kind.split()[-1]], files)
    whole = resumes_exactly(partial(Module, make), tmp_path, **end)
    assert whole == (epochs(make(), 3) if "max_epochs" in end else epochs(make(), 8)[:8])


@pytest.mark.parametrize("kind", ["dataset", "stream", *ENDLESS])
def test_a_limited_epoch_has_a_new_order_and_resumes(files, tmp_path, kind):
    make = partial(LOADERS[kind], files)
    whole = resumes_exactly(partial(Module, make), tmp_path, max_epochs=4, limit_train_batches=2)
    assert whole == epochs(make(), 4, limit=2)
    assert whole[:2] != whole[2:4]


@pytest.mark.parametrize("kind", ["dataset", "stream"])
@pytest.mark.parametrize("interval", [1.0, 1])
def test_checkpoints_from_validation_go_on_exactly(files, tmp_path, kind, interval):
    class Validating(Module):
        def val_dataloader(self):
            return LOADERS["dataset"](files)

        def validation_step(self, batch):
            pass

    module = partial(Validating, partial(LOADERS[kind], files))
    options = {"val_check_interval": interval, "limit_val_batches": 2, "max_epochs": 2}
    assert resumes_exactly(module, tmp_path, **options) == epochs(LOADERS[kind](files), 2)


@pytest.mark.parametrize("kind", ["dataset", "stream"])
def test_loaders_that_are_made_for_each_epoch_follow_lightnings(files, tmp_path, kind):
    make, options = partial(LOADERS[kind], files), {"reload_dataloaders_every_n_epochs": 1}
    whole = resumes_exactly(partial(Module, make), tmp_path, max_epochs=3, **options)
    assert whole == epochs(make(), 3)


def test_the_shorter_of_two_loaders_goes_round_and_resumes(files, tmp_path):
    def make():
        return [LOADERS["dataset"](files), tio.Loader(tio.TFRecordDataset(files, ID), 2)]

    whole = resumes_exactly(partial(Module, make), tmp_path, max_epochs=2)
    assert [batch[:3] for batch in whole] == [b[:3] for b in epochs(make()[0], 4)]


@pytest.mark.parametrize("options", [{}, {"limit_train_batches": 2}], ids=str)
def test_the_recipe_of_version_0_1_is_right_too(files, tmp_path, options):
    class Recipe(Module):
        def train_dataloader(self):
            data = stream(files)
            data.set_epoch(self.current_epoch)
            self.loader = tio.Loader(data, 4)
            return self.loader

        def on_train_epoch_start(self):
            self.loader.set_epoch(self.current_epoch)

    whole = resumes_exactly(partial(Recipe, None), tmp_path, max_epochs=3, **options)
    assert whole == epochs(LOADERS["stream"](files), 3, *options.values())


@pytest.mark.parametrize("kind", ["dataset", "stream"])
@pytest.mark.parametrize("saver", ["callback", "user"])
def test_a_run_in_stages_of_max_steps_is_the_unbroken_one(files, tmp_path, kind, saver):
    make, seen, checkpoint = partial(LOADERS[kind], files), [], None
    for steps in (2, 3, 4, 9, 11):
        stage = trainer(savers(tmp_path)[1], max_steps=steps)
        stage.fit(module := Module(make), ckpt_path=checkpoint)
        seen += module.seen
        checkpoint = tmp_path / f"epoch-step={steps}.ckpt"
        if saver == "user":
            stage.save_checkpoint(checkpoint)
    assert seen == epochs(make(), 4)[:11]


@pytest.mark.parametrize("kind", ["dataset", "stream"])
def test_a_run_that_is_resumed_after_every_step_is_the_unbroken_one(files, tmp_path, kind):
    make, seen, checkpoint = partial(LOADERS[kind], files), [], None
    for step in range(1, 10):
        folder = tmp_path / str(step)
        seen += fit(Module(make), savers(folder)[0], checkpoint=checkpoint, max_epochs=3)[:1]
        checkpoint = folder / f"step-step={step}.ckpt"
    assert seen == epochs(make(), 3)


@pytest.mark.parametrize("kind", ["dataset", "stream"])
def test_a_step_that_failed_is_taken_again(files, tmp_path, kind):
    class Failing(Module):
        def training_step(self, batch):
            if self.global_step == self.fails_at:
                raise MemoryError
            return super().training_step(batch)

    make, seen, checkpoint = partial(LOADERS[kind], files), [], None
    for step in (1, 2, 3, 7):
        module = Failing(make)
        module.fails_at = step
        saver = lightning.pytorch.callbacks.OnExceptionCheckpoint(tmp_path, f"failed-{step}")
        with pytest.raises(MemoryError):
            trainer(saver, max_epochs=3).fit(module, ckpt_path=checkpoint)
        seen, checkpoint = seen + module.seen, saver.ckpt_path
    assert seen + fit(Module(make), checkpoint=checkpoint, max_epochs=3) == epochs(make(), 3)


def test_an_epoch_that_lightning_abandons_is_warned_of(files, tmp_path):
    make = partial(LOADERS["stream"], files)
    fit(Module(make), savers(tmp_path)[1], max_steps=1)
    with pytest.warns(UserWarning, match="stopped early.*every_n_train_steps"):
        rest = fit(Module(make), checkpoint=tmp_path / "epoch-step=1.ckpt", max_epochs=2)
    assert rest == epochs(make(), 2)[3:]


def test_a_checkpoint_from_another_kind_of_loader_is_warned_of(files, tmp_path):
    stock = partial(torch.utils.data.DataLoader, tio.TFRecordDataset(files, ID), 4)
    fit(Module(stock), savers(tmp_path)[0], max_epochs=2)
    make = partial(LOADERS["dataset"], files)
    with pytest.warns(UserWarning, match="no state of this Loader"):
        rest = fit(Module(make), checkpoint=tmp_path / "step-step=4.ckpt", max_epochs=2)
    assert rest == epochs(make(), 2)[3:5]


def test_overfitting_keeps_its_batches(files):
    make = partial(LOADERS["dataset"], files)
    assert fit(Module(make), max_epochs=3, overfit_batches=2) == 3 * epochs(make(), 1, limit=2)


@pytest.fixture
def ragged(tmp_path):
    """Two batches, with means of 0 and 1. The very first row is far the longest."""
    rows = [example(x=floats(*[0.5] * (1 if n else 9)), id=ints(n // 4)) for n in range(8)]
    features = {"x": tio.VarLen("float32"), **ID}
    return tio.Loader(tio.TFRecordDataset(write(tmp_path / "ragged", rows), features), 4)


class Logging(lightning.LightningModule):
    def validation_step(self, batch):
        self.dtypes = batch["x"].values.dtype, batch["x"].offsets.dtype
        self.log("mean", batch["id"].float().mean())


@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16-true", torch.bfloat16), ("64-true", torch.float64)]
)
def test_a_ragged_is_cast_and_counts_as_its_rows(ragged, precision, dtype):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Trying to infer")
        (logged,) = trainer(precision=precision).validate(
            module := Logging(), ragged, verbose=False
        )
    assert (logged, module.dtypes) == ({"mean": 0.5}, (dtype, torch.int64))


def test_fabric_casts_and_moves_a_ragged(ragged):
    class Model(torch.nn.Module):
        def forward(self, batch):
            return str(batch["x"].values.dtype)

    batch, fabric = next(iter(ragged)), lightning.Fabric(accelerator="cpu", precision="bf16-mixed")
    assert fabric.setup_module(Model())(batch) == "torch.bfloat16"
    assert lightning.fabric.utilities.move_data_to_device(batch, "meta")["x"].offsets.is_meta


class SecondOfThree(lightning.Trainer):
    """A Trainer whose data-parallel rank is not its global one, as with tensor parallelism."""

    @property
    def distributed_sampler_kwargs(self):
        return {"rank": 1, "num_replicas": 3}


def in_order(files, **given):
    return tio.TFRecordStream(files, ID, **given)


SHARDED = {
    "dataset": lambda files, **given: tio.Loader(tio.TFRecordDataset(files, ID), 2, **given),
    "stream": lambda files, **given: tio.Loader(in_order(files, **given), 2),
    "workers": lambda files, **given: tio.Loader(in_order(files, **given), 2, num_workers=2),
    "no length": lambda files, **given: tio.Loader(
        in_order(files, filter=bool, balance="none", **given), 2
    ),
    "stock": lambda files, **given: DataLoader(in_order(files, **given), 2),
    "stock, forked": lambda files, **given: DataLoader(in_order(files, **given), 2, num_workers=2),
}


@pytest.mark.parametrize("kind", SHARDED)
@pytest.mark.parametrize("stage", ["fit", "validate", "test", "predict"])
def test_every_stage_shards_by_the_data_parallel_rank(files, kind, stage):
    expected = id_batches(SHARDED[kind](files, rank=1, world_size=3))
    loader = SHARDED[kind](files)  # Made where no Trainer can be seen.
    run, module = trainer(kind=SecondOfThree, max_epochs=1), EveryStage(lambda: loader)
    getattr(run, stage)(module)
    assert module.seen == expected * (3 if stage == "fit" else 1)  # With two validations.
    assert sorted(ids(SHARDED[kind](files))) == list(range(11))  # The Trainer has finished.


def test_a_length_and_a_late_checkpoint_are_the_data_parallel_ranks(files, tmp_path):
    make = partial(SHARDED["stream"], files)
    first = trainer(kind=SecondOfThree, max_steps=1)
    first.fit(Module(make))
    first.save_checkpoint(tmp_path / "late.ckpt")
    rest = fit(Module(make), checkpoint=tmp_path / "late.ckpt", kind=SecondOfThree, max_steps=2)
    assert (first.num_training_batches, rest) == (2, id_batches(make(rank=1, world_size=3))[1:])


def test_data_can_be_pickled_before_there_is_a_mesh(files):
    class Early(Module):
        def configure_callbacks(self):
            raise SystemExit(ids(pickle.loads(pickle.dumps(in_order(files)))))

    with pytest.raises(SystemExit) as stopped:
        fit(Early(None), strategy=lightning.pytorch.strategies.ModelParallelStrategy())
    assert stopped.value.code == list(range(11))
