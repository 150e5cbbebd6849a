"""The script that test_trainers.py runs on each rank. A failed check raises."""

import logging
import os
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, suppress
from functools import partial
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

import torchrec_io as tio
from tests.support import ID, id_batches, ids, numbered, plain
from tests.test_docs import DOCS, blocks

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
FILES, SIZES = Path("data").absolute(), [41, 1, 0, 19]
TOKENS = ID | {"tokens": tio.VarLen("int64")}
HELD_OUT = Path("held-out").absolute()  # Of 17 records: in batches of 8, the last step has one.
LIGHTNING, FABRIC, ACCELERATE, EVALUATION, TRANSFORMERS = (
    code for code, _ in blocks(DOCS / "trainers.md")
)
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
        torch.nn.init.zeros_(self.linear.weight)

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
    names |= {"held_out_files": HELD_OUT, "scores_of": lambda model, batch: batch["id"]}
    with chdir(folder), suppress(Stop):
        exec(code, names)
    from_all_ranks(None)  # Rank 0 has finished saving.
    return model, names


def the_recipes_resume_exactly():
    for number, code in enumerate([LIGHTNING, FABRIC, TRANSFORMERS]):
        whole = run_recipe(code, Path(f"whole-{number}"))[0].seen
        check_epochs(whole, repeats=RANKS - 1)
        # Each recipe saves after every third step. One stop is in each epoch.
        stops = [3, 9 // RANKS // 3 * 3, None]
        parts = [run_recipe(code, Path(f"parts-{number}"), stop)[0].seen for stop in stops]
        assert len(parts[0] + parts[1]) > len(whole) // 2 and parts[2], code
        assert parts[0] + parts[1] + parts[2] == whole, (code, parts, whole)


def weight_after(batches):
    """Return the weight that Accelerate's recipe should reach. A gradient is a batch's mean id."""
    means = [fmean(map(fmean, step)) for step in zip(*from_all_ranks(batches), strict=True)]
    epochs = means[: len(means) // 2], means[len(means) // 2 :]
    gradients = [fmean(each[i : i + 3]) for each in epochs for i in range(0, len(each), 3)]
    return -sum(0.01 * (1 - n / len(gradients)) * each for n, each in enumerate(gradients))


def accelerate_accumulates_on_schedule_through_a_resume():
    dataset = "tio.Loader(dataset, 8, shuffle=True,"
    streamed = "tio.Loader(tio.TFRecordStream(files, features, shuffle=True), 8,"
    assert dataset in ACCELERATE
    from_all_ranks(RANK == 0 and bool(tio.build_index(FILES)))
    for number, code in enumerate([ACCELERATE, ACCELERATE.replace(dataset, streamed)]):
        whole, _ = run_recipe(code, Path(f"unbroken-{number}"))
        check_epochs(whole.seen, repeats=RANKS - 1)
        # The first stop is after one update. The second is in the next epoch's first, so is undone.
        epoch = len(whole.seen) // 2
        parts = [run_recipe(code, Path(f"broken-{number}"), n)[0] for n in (3, epoch - 2, None)]
        assert parts[0].seen + parts[1].seen[:-1] + parts[2].seen == whole.seen
        expected = pytest.approx(weight_after(whole.seen), rel=1e-5)
        assert whole.linear.weight.item() == expected
        assert parts[2].linear.weight.item() == expected


def accelerate_evaluates_each_sample_once():
    import accelerate

    _, names = run_recipe(ACCELERATE + EVALUATION, Path("evaluated"))
    assert sorted(names["scores"]) == list(range(17))
    for data in (tio.TFRecordDataset(HELD_OUT, ID), tio.TFRecordStream(HELD_OUT, ID)):
        accelerator = accelerate.Accelerator()
        loader = accelerator.prepare(DataLoader(data, 8))
        assert ids(map(accelerator.gather_for_metrics, loader)) == list(range(17))


def accelerates_tensor_parallel_peers_get_equal_batches():
    import accelerate

    state = accelerate.Accelerator().state
    for sizes in ({"tp_size": RANKS}, {"cp_size": RANKS}):
        # An Accelerator refuses such a config on CPUs.
        with patch.object(state, "parallelism_config", accelerate.ParallelismConfig(**sizes)):
            for data in (tio.TFRecordDataset(HELD_OUT, ID), tio.TFRecordStream(HELD_OUT, ID)):
                assert ids(tio.Loader(data, 4)) == list(range(17))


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


class Threaded(Wrapper):
    def __iter__(self):
        with ThreadPoolExecutor(1) as thread:
            yield from thread.submit(list, self.inner).result()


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
            DataLoader(Threaded(stream(world_size=1)), 4),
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


def prepare_warns_of_a_thread_that_shards_too():
    hidden = [Threaded(stream(batch_size=4)), Wrapper(tio.Loader(stream(), 4))]
    for data in hidden:
        with pytest.warns(UserWarning, match="give its stream or Loader world_size=1"):
            list(prepare(DataLoader(data, 1, collate_fn=itemgetter(0)), dispatch_batches=False))
    for _ in prepare(DataLoader(tio.TFRecordDataset(HELD_OUT, ID), 8)):
        list(tio.Loader(stream(), 4))  # It cannot be feeding a map-style dataset.


def prepare_refuses_to_save_a_dispatched_stream():
    for data, options in [
        (stream(), {}),
        (stream(world_size=1), {}),
        (stream(), {"num_workers": 1}),
        (stream(), {"num_workers": 1, **SPAWNED}),
    ]:
        with pytest.raises(ValueError, match="Set dispatch_batches=False"):
            prepare(DataLoader(data, 4, **options), use_stateful_dataloader=True)


def a_prepared_loader_saves_its_place():
    def loader(workers, epoch):
        options = {"use_stateful_dataloader": True, "dispatch_batches": RANKS == 1}
        (data := stream()).set_epoch(epoch)  # `prepare` begins the first pass.
        prepared = prepare(DataLoader(data, 4, num_workers=workers), **options)
        prepared.set_epoch(epoch)
        return prepared

    for workers, epoch in [(0, 0), (0, 1), (2, 1)]:
        whole, first, second = (loader(workers, epoch) for _ in range(3))
        check_epoch(whole := id_batches(whole), 4 * RANKS - 1)
        seen = id_batches(islice(first, 3))
        second.load_state_dict(first.state_dict())
        assert seen + id_batches(second) == whole, (workers, epoch)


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


def transformers_predicts_each_record_once():
    import transformers

    class Echo(Model):
        def forward(self, id):
            return {"logits": id}

    arguments = transformers.TrainingArguments("plain", per_device_eval_batch_size=8, use_cpu=True)
    for data in (tio.TFRecordDataset(HELD_OUT, ID), tio.TFRecordStream(HELD_OUT, ID)):
        found = transformers.Trainer(Echo(), arguments).predict(data).predictions
        assert found.tolist() == list(range(17))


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
    warnings.filterwarnings("error", "This (Loader|checkpoint)|A thread is reading")
    torch.multiprocessing.set_forkserver_preload(["__main__", "torchrec_io.data"])
    if RANKS > 1:
        dist.init_process_group("gloo")
    if RANK == 0:
        numbered(FILES, SIZES)
        numbered(HELD_OUT, [17])
    from_all_ranks(None)
    if RANKS > 1:
        lightning_resumes_all_ranks_from_any_checkpoint()
        lightning_gives_each_replica_all_the_data()
        prepare_refuses_a_stream_that_is_told_to_shard()
        prepare_warns_of_a_thread_that_shards_too()
        prepare_refuses_to_save_a_dispatched_stream()
        accelerates_tensor_parallel_peers_get_equal_batches()
    a_prepared_loader_saves_its_place()
    the_recipes_resume_exactly()
    accelerate_accumulates_on_schedule_through_a_resume()
    accelerate_evaluates_each_sample_once()
    prepare_gives_each_record_once()
    prepare_leaves_the_stream_as_it_was()
    transformers_takes_workers_and_unused_columns()
    transformers_predicts_each_record_once()
    transformers_takes_a_ragged()
    a_padding_collator_takes_our_samples()
    if RANKS > 1:
        dist.destroy_process_group()
    print("All is well.")
