import math
import pickle
import random

import numpy as np
import PIL.Image
import pytest
import torch

import torchrec_io as tio
from tests.images import dataset, encoded, needs_pillow_13, noise, pillow
from tests.support import example, strings, write
from torchrec_io.codec import images as codec

Y, X = np.mgrid[:60, :80].astype(np.uint8)
PLACES = encoded(np.dstack([X, Y, X]), "PNG")  # Each pixel tells where it was.


def boxes(crop, width, height, count=20_000, size=(8, 8)):
    sizes = np.array([[width], [height]]).repeat(count, axis=1)
    return np.vstack(crop._boxes(sizes, size, lambda: np.arange(count, dtype=np.uint64)))


def one_box(width, height, scale, ratio):
    """The algorithm that torchvision's RandomResizedCrop documents, an image at a time."""
    for _ in range(10):
        area = width * height * random.uniform(*scale)
        aspect = math.exp(random.uniform(*map(math.log, ratio)))
        w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < w <= width and 0 < h <= height:
            return random.randint(0, width - w), random.randint(0, height - h), w, h
    w, h = width, height
    if width / height < ratio[0]:
        h = round(width / ratio[0])
    elif width / height > ratio[1]:
        w = round(height * ratio[1])
    return (width - w) // 2, (height - h) // 2, w, h


@pytest.mark.parametrize(
    ("width", "height", "scale", "ratio"),
    [
        (500, 375, (0.08, 1), (3 / 4, 4 / 3)),
        (40, 500, (0.08, 1), (3 / 4, 4 / 3)),  # Most fall back to the centre.
        (300, 100, (0.25, 0.5), (1, 3)),
        (3, 2, (0.08, 1), (3 / 4, 4 / 3)),
    ],
)
def test_random_boxes_follow_torchvisions_distribution(width, height, scale, ratio):
    random.seed(0)
    expected = np.array([one_box(width, height, scale, ratio) for _ in range(20_000)]).T
    *found, flips = boxes(tio.Crop.random(scale, ratio, flip=True), width, height)

    def measures(left, top, w, h):
        return left, top, w, h, w * h, w / h, left + w, top + h, left * top

    for ours, theirs in zip(measures(*found), measures(*expected), strict=True):
        points = np.unique(theirs)  # Kolmogorov and Smirnov's statistic.
        below = [np.sort(each).searchsorted(points, "right") for each in (ours, theirs)]
        assert abs(below[0] - below[1]).max() < 0.02 * len(ours)
    left, top, w, h = found
    assert min(left.min(), top.min(), (width - left - w).min(), (height - top - h).min()) >= 0
    assert flips.mean() == pytest.approx(0.5, abs=0.015)


def test_a_key_gives_the_same_box_in_every_release():
    found = boxes(tio.Crop.random(flip=True), 500, 375, count=3).T.astype(int).tolist()
    assert found == [[188, 7, 269, 356, 0], [24, 0, 349, 375, 1], [105, 105, 276, 232, 1]]


@pytest.mark.parametrize(
    ("image", "size", "fraction", "expected"),
    [
        ((500, 375), (224, 224), 0.875, [86, 23, 328, 328]),
        ((100, 100), (10, 20), 1, [0, 25, 100, 50]),
        ((100, 100), (20, 10), 0.5, [37, 25, 25, 50]),
        ((1, 1), (1, 9), 0.1, [0, 0, 1, 1]),
    ],
)
def test_a_centre_crop_has_the_proportions_of_the_size(image, size, fraction, expected):
    assert boxes(tio.Crop.center(fraction), *image, 1, size)[:, 0].tolist() == expected


def test_an_image_and_its_mask_share_a_draw_unless_their_groups_differ(tmp_path, engine):
    def spec(mode, **options):
        crop = tio.Crop.random(flip=True, **options)
        return tio.Image(mode, size=8, crop=crop, resample="nearest", key="x")

    features = {"a": spec("RGB"), "b": spec("RGBA"), "other": spec("RGB", group=1)}
    (batch,) = tio.Loader(dataset(tmp_path, features, *[PLACES] * 40), 40)
    assert torch.equal(batch["a"], batch["b"][:, :3])
    assert (batch["a"] != batch["other"]).flatten(1).any(1).all()
    assert len(batch["a"].unique(dim=0)) == 40
    assert 10 < (batch["a"][:, 0, 0, 0] > batch["a"][:, 0, 0, -1]).sum() < 30


def test_the_frames_of_a_sample_share_a_draw_and_defaults_shift_none(tmp_path, engine):
    image = tio.Image(size=4, crop=tio.Crop.random(flip=True), default=0)
    records = [PLACES] * 3, [b"", PLACES], [], [PLACES]
    (frames,) = tio.Loader(dataset(tmp_path, tio.VarLen(image), *records), 4, seed=1)
    (singles,) = tio.Loader(dataset(tmp_path, image, *[PLACES] * 4), 4, seed=1)
    first, second, _, last = singles["x"]
    expected = [first, first, first, torch.zeros_like(first), second, last]
    assert torch.equal(frames["x"].values, torch.stack(expected))


def test_boxes_depend_on_the_seed_and_epoch_but_not_on_the_engine_or_batches(tmp_path, monkeypatch):
    spec = tio.Image(size=6, crop=tio.Crop.random(flip=True))
    images = dataset(tmp_path, spec, *(encoded(noise(30 + n, 50, 3)) for n in range(6)))

    def epoch(loader):
        return torch.cat([batch["x"] for batch in loader])

    first = epoch(loader := tio.Loader(images, 6, seed=3))
    assert not torch.equal(epoch(loader), first)
    assert not torch.equal(epoch(tio.Loader(images, 6, seed=4)), first)
    monkeypatch.setenv("TORCHREC_IO_ENGINE", "python")
    assert torch.equal(epoch(tio.Loader(images, 4, seed=3, threads=0)), first)


def test_a_fit_draws_its_factor_offset_and_flip_evenly():
    found = boxes(tio.Crop.fit((0.5, 2), flip=True), 400, 300, size=(1000, 1000))
    flips, widths, heights, lefts, tops = found[4:]
    quantiles = np.linspace(0, 1, 5)
    assert np.quantile(widths, quantiles) == pytest.approx(500 + 1500 * quantiles, abs=20)
    assert abs(heights - 0.75 * widths).max() < 1
    for sides, cuts in [(widths, lefts), (heights, tops)]:
        shares = cuts[sides > 1000] / (sides[sides > 1000] - 1000)
        assert np.quantile(shares, quantiles) == pytest.approx(quantiles, abs=0.02)
        assert not cuts[sides <= 1000].any()
    assert (flips > 0).mean() == pytest.approx(0.5, abs=0.015)


@needs_pillow_13
@pytest.mark.parametrize("resample", ["nearest", "bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize(
    ("mode", "fill", "channels_last"),
    [
        ("RGB", (9, 99, 199), False),
        ("RGB", (9, 99, 199), True),
        ("L", 114, False),
        ("RGBA", 0, True),
    ],
)
def test_a_fit_is_pillows_flip_resize_crop_and_paste(
    tmp_path, engine, resample, mode, fill, channels_last
):
    shapes = [(1, 1), (3, 90), (80, 7), (75, 130), (60, 48)]
    contents = [encoded(noise(*shape, 4), "PNG") for shape in shapes]
    contents += [encoded(noise(*shape, 3), mode=mode[:3]) for shape in shapes]
    crop = tio.Crop.fit((0.1, 2.5), flip=True)
    options = {"resample": resample, "fill": fill, "channels_last": channels_last}
    image = tio.Image(mode, size=(36, 44), crop=crop, **options)
    features = {"x": image, "matrix": tio.Geometry("x")}
    (batch,) = tio.Loader(dataset(tmp_path, features, *contents * 3), 30, seed=len(resample))
    for content, found, matrix in zip(contents * 3, batch["x"], batch["matrix"], strict=True):
        (width, _, left), (_, height, top), _ = matrix.round().int().tolist()
        whole = pillow(content).convert(mode)
        if width < 0:
            whole, left = whole.transpose(PIL.Image.Transpose.FLIP_LEFT_RIGHT), left + width
        expected = PIL.Image.new(mode, (44, 36), fill)
        method = PIL.Image.Resampling[resample.upper()]
        expected.paste(whole.resize((abs(width), height), method), (left, top))
        assert np.array_equal(found.permute(1, 2, 0), np.atleast_3d(expected))


def test_a_letterbox_fills_the_bottom_or_the_right_at_any_depth(tmp_path, engine):
    white = [encoded(np.full(shape, 255, np.uint8), "PNG") for shape in [(10, 40), (9, 6)]]
    spec = tio.Image("I;16", size=(3, 4), crop=tio.Crop.fit(), fill=300)
    wide, tall = dataset(tmp_path, spec, *white)[:]["x"][:, 0].tolist()
    assert wide == [[65535] * 4, [300] * 4, [300] * 4] and tall == [[65535, 65535, 300, 300]] * 3


@pytest.mark.parametrize(
    "crop",
    [tio.Crop.random(flip=True), tio.Crop.center(0.3), tio.Crop.fit((0.5, 2), flip=True)],
    ids=repr,
)
def test_smaller_masks_show_the_region_of_an_image_that_keeps_its_box(tmp_path, engine, crop):
    y, x = np.mgrid[:167, :250].astype(np.uint8)
    whole = PIL.Image.fromarray(np.dstack([x, y, x]))
    masks = [encoded(whole.getchannel(c).resize((63, 42)), "PNG") for c in (0, 1)]
    stored = {"photo": encoded(whole, "PNG"), "other": encoded(noise(300, 300, 3))}
    payload = example({k: strings(v) for k, v in stored.items()}, masks=strings(*masks))
    path = write(tmp_path / "a", [payload] * 60)
    image = tio.Image(size=24, crop=crop)
    features = {"masks": tio.VarLen(tio.Image("P", size=24, crop=crop), pad=0)}
    features |= {"photo": image, "other": image}
    (batch,) = tio.Loader(tio.TFRecordDataset(path, features), 60)
    # A mask's pixel spans four of the photo's, and the blur at the border moves two more.
    assert (batch["masks"][:, :, 0].int() - batch["photo"][:, :2]).abs().max() <= 5
    for name in stored:
        (alone,) = tio.Loader(tio.TFRecordDataset(path, {name: image}), 60)
        assert torch.equal(alone[name], batch[name])


def test_views_of_one_key_have_the_pixels_that_each_has_alone(tmp_path, engine):
    def view(group, mode="RGB", size=12, **options):
        crop = tio.Crop.random((0.02, 0.5), flip=True, group=group)
        return tio.Image(mode, size=size, crop=crop, key="x", **options)

    views = [view(0), view(1, size=50, channels_last=True), view(2, "L"), view(3, draft=True)]
    views += [view(4, "RGBA", resample="lanczos"), view(5, "RGB;16"), view(6, default=7)]
    views += [tio.Image(key="x", pad=0), tio.VarLen(view(7), pad=0)]
    kinds = [
        {},
        {"subsampling": 0},
        {"progressive": True},
        {"mode": "CMYK"},
        {"file_format": "PNG"},
    ]
    contents = [encoded(noise(100 + n, 150, 3), **kind) for n, kind in enumerate(kinds * 2)]
    features = {str(n): spec for n, spec in enumerate(views)}
    (together,) = tio.Loader(dataset(tmp_path, features, *contents), 10)
    for name, spec in features.items():
        (alone,) = tio.Loader(dataset(tmp_path, spec, *contents), 10)
        assert torch.equal(together[name], alone["x"]), spec


def test_views_of_one_key_share_a_decode(tmp_path, monkeypatch):
    calls, decode = [], codec.reference.decode
    monkeypatch.setattr(codec.reference, "decode", lambda *a: calls.append(a) or decode(*a))
    views = {str(n): tio.Image(size=n, crop=tio.Crop.random(group=n), key="x") for n in (3, 4, 5)}
    dataset(tmp_path, views, PLACES, PLACES)[:]
    assert len(calls) == 2


def test_so_do_the_frames_that_two_windows_of_one_key_both_show(tmp_path, monkeypatch):
    calls, decode = [], codec.reference.decode
    monkeypatch.setattr(codec.reference, "decode", lambda *a: calls.append(a) or decode(*a))
    frames = [encoded(np.full((4, 4), step, np.uint8), "PNG") for step in range(4)]
    views = {name: tio.VarLen(tio.Image("L", size=1, key="frames")) for name in "ab"}
    clips = tio.TFRecordDataset(write(tmp_path / "a", [example(frames=strings(*frames))]), views)
    sample = tio.Steps(clips, {"a": (0, 1), "b": (0, 1, 2)}, group=None)[1]
    assert [sample[name].flatten().tolist() for name in "ab"] == [[1, 2], [1, 2, 3]]
    assert len(calls) == 3


def test_only_a_random_crop_draws_from_torchs_generator(tmp_path):
    state = torch.get_rng_state()
    for crop in (tio.Crop.center(), tio.Crop.fit()):
        dataset(tmp_path, tio.Image(size=4, crop=crop), PLACES)[0]
    assert torch.equal(torch.get_rng_state(), state)
    images = dataset(tmp_path, tio.Image(size=4, crop=tio.Crop.random()), PLACES)
    first, second = images[0]["x"], images[0]["x"]
    torch.set_rng_state(state)
    assert torch.equal(images[0]["x"], first) and not torch.equal(first, second)


@pytest.mark.parametrize(
    "source",
    [
        "Image(size=(2, 2), crop=Crop.center(0.5), resample='lanczos', draft=True)",
        "Image('P', size=(2, 3), crop=Crop.random(scale=(0.25, 1.0), flip=True, group='a'))",
        "Image(size=(2, 2), crop=Crop.fit(scale=(0.1, 2.0), flip=True), fill=(1, 2, 3))",
        "Image('L', size=(2, 2), crop=Crop.fit(), fill=114)",
        "VarLen(Image(None, size=(1, 1), crop=Crop.random(), channels_last=True))",
    ],
)
def test_a_spec_with_a_crop_prints_as_its_source_and_pickles(source):
    spec = eval(source, {name: getattr(tio, name) for name in tio.__all__})
    assert repr(spec) == source and pickle.loads(pickle.dumps(spec)) == spec


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("Crop.random(scale=(1, 0.5))", "scale must be"),
        ("Crop.random(scale=0.5)", "scale must be"),
        ("Crop.random(ratio=(0, 1))", "ratio must be"),
        ("Crop.random(ratio=(1, float('nan')))", "ratio must be"),
        ("Crop.random(group=object())", "group must be"),
        ("Crop.fit(scale=2)", "scale must be"),
        ("Crop.fit(scale=(10, 200))", "factors up to 16"),
        ("Crop.fit(group=0.5)", "group must be"),
        ("Image(fill=256)", "Bad fill"),
        ("Image(fill=None)", "Bad fill"),
        ("Image(fill=(1, 2))", "one for each channel"),
        ("Crop.center(224)", "fraction must be"),
        ("Image(crop=Crop.center())", "needs size="),
        ("Image(size=4, crop=(0, 0, 2, 2))", "crop must be"),
        ("Image(size=4, resample='cubic')", "bicubic"),
        ("Image('P', size=4, resample='bilinear')", "blend class ids"),
    ],
)
def test_bad_arguments_are_refused_at_once(source, message):
    with pytest.raises((TypeError, ValueError), match=message):
        eval(source, {"Crop": tio.Crop, "Image": tio.Image})
