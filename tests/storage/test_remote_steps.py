"""`Steps` over episodes in a bucket, through each store's real client."""

import io

import numpy as np
import PIL.Image
import pytest

import torchrec_io as tio
from tests.storage import imitations
from tests.storage.servers import serve
from tests.support import example, floats, plain, strings, write

LENGTHS = [3, 0, 1, 4]
SAMPLES = [(episode, t) for episode, n in enumerate(LENGTHS) for t in range(n)]
WINDOWS = {"steps/front": [-1, 0], "steps/action": range(2)}
FEATURES = {"steps/front": tio.VarLen(tio.Image()), "steps/action": tio.VarLen("float32")}


def pixels(episode, t):
    return np.random.default_rng([episode, t]).integers(256, size=(16, 16, 3), dtype=np.uint8)


def png(array):
    PIL.Image.fromarray(array).save(out := io.BytesIO(), "PNG")
    return out.getvalue()


def write_episodes(path):
    """The camera "wrist" is never asked for."""
    records = [
        {
            "steps/front": strings(*(png(pixels(episode, t)) for t in range(n))),
            "steps/wrist": strings(*[png(pixels(9, 9))] * n),
            "steps/action": floats(*(10 * episode + t for t in range(n))),
        }
        for episode, n in enumerate(LENGTHS)
    ]
    return write(path, list(map(example, records)))


def check_epoch(loader):
    seen = []
    for batch in map(plain, loader):
        places = zip(batch["window"]["episode"], batch["window"]["step"], strict=True)
        for row, (episode, t) in enumerate(places):
            frames = [pixels(episode, max(t - 1, 0)), pixels(episode, t)]
            assert batch["steps/front"][row] == np.stack(frames).transpose(0, 3, 1, 2).tolist()
            later = min(t + 1, LENGTHS[episode] - 1)
            assert batch["steps/action"][row] == [10 * episode + t, 10 * episode + later]
            seen.append((episode, t))
    assert sorted(seen) == SAMPLES


def open_steps(url, options, cache=False):
    episodes = tio.TFRecordDataset(url, FEATURES, storage_options=options, cache=cache)
    return tio.Steps(episodes, WINDOWS)


@pytest.fixture(params=["gs", "s3"])
def bucket(request, tmp_path):
    """A server of `tmp_path`, with the `episodes` URL and the `options` that lead there."""
    pytest.importorskip({"gs": "gcsfs", "s3": "s3fs"}[request.param])
    write_episodes(tmp_path / "episodes")
    with serve(tmp_path, {"gs": imitations.Gcs, "s3": imitations.S3}[request.param]) as server:
        keys = {"gs": {"token": "anon"}, "s3": {"key": "dummy", "secret": "dummy"}}[request.param]
        server.episodes = f"{request.param}://bucket/episodes"
        server.options = keys | {"endpoint_url": server.url}
        yield server


@pytest.mark.parametrize("workers", [0, 2])
def test_an_epoch_gives_each_step_with_its_windows(bucket, workers):
    steps = open_steps(bucket.episodes, bucket.options)
    check_epoch(tio.Loader(steps, 3, shuffle=True, num_workers=workers))


def test_a_sample_downloads_only_its_own_frames(bucket, tmp_path):
    tio.build_index(tmp_path / "episodes", steps=True)
    steps = open_steps(bucket.episodes, bucket.options)
    bucket.sent = 0
    assert plain(steps[SAMPLES.index((3, 2))]["steps/action"]) == [32, 33]
    frames = len(png(pixels(3, 1)) + png(pixels(3, 2)))
    assert frames <= bucket.sent < frames + 16  # The second frame's tag and length lie between.


def test_a_cached_epoch_downloads_nothing(bucket):
    loader = tio.Loader(open_steps(bucket.episodes, bucket.options, cache=True), 3, shuffle=True)
    check_epoch(loader)
    bucket.requests.clear()
    check_epoch(loader)
    assert not bucket.requests


def test_a_step_index_that_is_built_in_a_bucket_serves_another_machine(
    s3_options, tmp_path, monkeypatch
):
    import s3fs

    store = s3fs.S3FileSystem(**s3_options, skip_instance_cache=True)
    store.mkdir("robots")
    store.put_file(write_episodes(tmp_path / "episodes"), "robots/episodes")
    built = tio.build_index("s3://robots/episodes", steps=True, storage_options=s3_options)
    assert built == ["s3://robots/.torchrec_io/episodes.steps"]

    monkeypatch.setenv("TORCHREC_IO_CACHE", str(tmp_path / "another cache"))
    monkeypatch.delattr("torchrec_io.records.index.steps.build.build")  # A scan would now fail.
    check_epoch(tio.Loader(open_steps("s3://robots/episodes", s3_options), 3, shuffle=True))
