"""The script that test_trainers.py runs on each rank. A failed check raises."""

import logging
import os
import warnings
from collections import Counter
from contextlib import chdir, suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

import torchrec_io as tio
from tests.support import ID, id_batches, numbered, plain
from tests.test_docs import DOCS, blocks

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
FILES, SIZES = Path("data").absolute(), [41, 1, 0, 19]
TOKENS = ID | {"tokens": tio.VarLen("int64")}
SPAWNED = {"multiprocessing_context": "forkserver", "persistent_workers": True}


def from_all_ranks(value):
    values = [value] * RANKS
    if RANKS > 1:
        dist.all_gather_object(values, value)
    return values


def check_epoch(batches, repeats):
    """All ranks take as many steps, and see each record once, but for a few that fill the last."""
    per_rank = from_all_ranks(batches)
    seen = Counter(i for batches in per_rank for batch in batches for i in batch)
    assert len(set(map(len, per_rank))) == 1, per_rank
    assert set(seen) == set(range(sum(SIZES))), per_rank
    assert seen.total() - len(seen) <= repeats, per_rank


def check_epochs(batches, repeats):
    first, second = batches[: len(batches) // 2], batches[len(batches) // 2 :]
    check_epoch(first, repeats)
    check_epoch(second, repeats)
    assert first != second


class Stop(Exception):
    pass


class Model(torch.nn.Module):
    def __init__(self, stop_after=None):
        super().__init__()
        self.linear, self.seen, self.stop_after = torch.nn.Linear(1, 1), [], stop_after

    def forward(self, id):
        if len(self.seen) == self.stop_after:
            raise Stop
        self.seen.append(id.tolist())
        return {"loss": self.linear(id[:, None].float()).mean()}


def run_recipe(code, folder, stop_after=None):
    folder.mkdir(exist_ok=True)
    model = Model(stop_after)
    names = {"os": os, "torch": torch, "tio": tio, "files": FILES, "features": ID, "ranks": RANKS}
    names |= {"model": model, "loss_of": lambda model, batch: model(batch["id"])["loss"]}
    with chdir(folder), suppress(Stop):
        exec(code, names)
    from_all_ranks(None)  # Rank 0 has finished saving.
    return model.seen


def the_recipes_resume_exactly():
    recipes = [code for code, _ in blocks(DOCS / "trainers.md")]
    assert len(recipes) == 4
    for number, code in enumerate(recipes):
        whole = run_recipe(code, Path(f"whole-{number}"))
        check_epochs(whole, repeats=RANKS - 1)
        # Each recipe saves after every third step. One stop is in each epoch.
        stops = [3, 9 // RANKS // 3 * 3, None]
        parts = [run_recipe(code, Path(f"parts-{number}"), stop) for stop in stops]
        assert len(parts[0] + parts[1]) > len(whole) // 2 and parts[2], code
        assert parts[0] + parts[1] + parts[2] == whole, (code, parts, whole)


def lightning_resumes_all_ranks_from_any_checkpoint():
    from tests.interop.fits import ENDLESS, LOADERS, Module, resumes_exactly

    for kind in ("dataset", "stream", "steps", "mixture", "blend", "filtered"):
        options = {"limit_train_batches": 2} if kind in ENDLESS else {}
        module = partial(Module, partial(LOADERS[kind], sorted(FILES.glob("part-*3"))))
        resumes_exactly(module, f"any-{kind}", max_epochs=2, devices=RANKS, **options)


def stream(features=ID, **options):
    return tio.TFRecordStream(FILES, features, shuffle=True, buffer_size=10, **options)


def lightning_gives_each_replica_all_the_data():
    """Two ranks hold one tensor-parallel model, and then each a whole model of its own."""
    from lightning.pytorch.strategies import ModelParallelStrategy

    from tests.interop.fits import EveryStage, trainer

    loaders = [
        tio.Loader(tio.TFRecordDataset(FILES, ID), 16, shuffle=True),
        tio.Loader(stream(), 16),
        DataLoader(stream(batch_size=16), None, num_workers=1, **SPAWNED),
    ]
    for loader in loaders:
        mesh = ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=RANKS)
        split = trainer(strategy=mesh, devices=RANKS, max_epochs=1, limit_val_batches=0)
        for run in (split.fit, split.predict, trainer(devices=1).test):
            run(module := EveryStage(lambda loader=loader: loader))
            assert sorted(chain(*module.seen)) == list(range(sum(SIZES))), (loader, run)
            assert from_all_ranks(module.seen) == [module.seen] * RANKS
        assert len(loader) == 2  # Outside a Trainer, the two processes share four batches.


class Wrapper(IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        yield from self.inner


def prepare(loader, **options):
    import accelerate

    settings = accelerate.DataLoaderConfiguration(**options)
    return accelerate.Accelerator(dataloader_config=settings).prepare(loader)


def prepare_gives_each_record_once():
    shards = [tio.TFRecordStream(part, ID) for part in sorted(FILES.glob("part-*"))]
    for dispatch in (True, False) if RANKS > 1 else (True,):
        loaders = [
            DataLoader(stream(), 4),
            DataLoader(stream(world_size=1), 4, num_workers=2),
            DataLoader(Wrapper(stream()), 4, num_workers=3),
            DataLoader(tio.Mixture(shards, [1, 1, 1, 1]), 4, num_workers=2),
        ]
        if dispatch:
            loaders.append(DataLoader(stream(batch_size=4), None, num_workers=2))
        if dispatch and RANKS > 1:
            loaders.append(DataLoader(stream(), 4, num_workers=2, **SPAWNED))
        for loader in loaders:
            prepared = prepare(loader, dispatch_batches=dispatch)
            repeats = RANKS - 1 if dispatch else 4 * RANKS - 1
            check_epochs(id_batches(prepared) + id_batches(prepared), repeats)


def prepare_leaves_the_stream_as_it_was():
    import accelerate

    data, share = stream(), -(-sum(SIZES) // RANKS)
    list(prepare(DataLoader(data, 4)))
    assert len(data) == share
    assert len(list(accelerate.skip_first_batches(DataLoader(data, 1), 2))) == share - 2
    assert prepare(loader := tio.Loader(data, 4)) is loader


def prepare_refuses_a_stream_that_is_told_to_shard():
    for dispatch in (True, False):
        loader = DataLoader(stream(rank=RANK, world_size=RANKS), 4)
        with pytest.raises(ValueError, match="give world_size=1"):
            len(prepare(loader, dispatch_batches=dispatch))


def a_prepared_loader_saves_its_place():
    def loader():
        return prepare(DataLoader(stream(), 4, num_workers=2), use_stateful_dataloader=True)

    whole, first, second = id_batches(loader()), loader(), loader()
    seen = id_batches(islice(first, 3))
    second.load_state_dict(first.state_dict())
    assert seen + id_batches(second) == whole


def train(data, model, collator=None, **options):
    import transformers

    arguments = transformers.TrainingArguments(
        "plain", num_train_epochs=2, per_device_train_batch_size=4, use_cpu=True, **options
    )
    trainer = transformers.Trainer(model, arguments, collator, train_dataset=data)
    if "accelerator_config" not in options:
        assert trainer.num_examples(trainer.get_train_dataloader()) == sum(SIZES)
    trainer.train()
    return model.seen


def transformers_takes_workers_and_unused_columns():
    check_epochs(train(stream(TOKENS), Model(), dataloader_num_workers=3), RANKS - 1)
    check_epochs(train(tio.TFRecordDataset(FILES, TOKENS), Model()), 4 * RANKS - 1)


def transformers_takes_a_ragged():
    class Bags(Model):
        def forward(self, tokens, id):
            assert type(tokens) is tio.Ragged
            assert plain(tokens) == [[i] * (i % 4) for i in id.tolist()]
            return super().forward(id)

    options = {"accelerator_config": {"dispatch_batches": False}}
    seen = train(stream(TOKENS), Bags(), tio.Collate(features=TOKENS), **options)
    check_epochs(seen, 4 * RANKS - 1)


def a_padding_collator_takes_our_samples():
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"_": 0}, "_"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_")
    dataset = tio.TFRecordDataset(FILES, {"input_ids": tio.VarLen("int64", key="tokens")})
    collator = transformers.DataCollatorWithPadding(tokenizer)
    stock = DataLoader(dataset, 3, collate_fn=collator)
    for loader in (stock, tio.Loader(dataset, 3, collate_fn=collator, world_size=1)):
        assert next(iter(loader))["input_ids"].tolist() == [[0, 0], [1, 0], [2, 2]]


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "This (Loader|checkpoint)")
    torch.multiprocessing.set_forkserver_preload(["__main__", "torchrec_io.data"])
    if RANKS > 1:
        dist.init_process_group("gloo")
    if RANK == 0:
        numbered(FILES, SIZES)
    from_all_ranks(None)
    if RANKS > 1:
        lightning_resumes_all_ranks_from_any_checkpoint()
        lightning_gives_each_replica_all_the_data()
        prepare_refuses_a_stream_that_is_told_to_shard()
    else:  # On several ranks, Accelerate's state also counts batches that it has yet to send.
        a_prepared_loader_saves_its_place()
    the_recipes_resume_exactly()
    prepare_gives_each_record_once()
    prepare_leaves_the_stream_as_it_was()
    transformers_takes_workers_and_unused_columns()
    transformers_takes_a_ragged()
    a_padding_collator_takes_our_samples()
    if RANKS > 1:
        dist.destroy_process_group()
    print("All is well.")
