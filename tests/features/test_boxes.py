"""Boxes and points, against shapes that are drawn into the images and found again."""

import itertools
import pickle
import shutil
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import torchrec_io as tio
from tests.images import encoded
from tests.support import FIXTURES, example, floats, plain, strings, write
from torchrec_io.cli import main

SIDES = [f"image/object/bbox/{side}" for side in ("ymin", "xmin", "ymax", "xmax")]
JITTER = tio.Crop.fit((0.3, 2), flip=True)
CROPS = [None, tio.Crop.center(0.6), tio.Crop.random(flip=True), tio.Crop.fit(), JITTER]
numbers = itertools.count()


def drawn(width, height, box, file_format="PNG"):
    """A black image with a white box of whole pixels."""
    pixels = np.zeros((height, width), np.uint8)
    pixels[box[1] : box[3], box[0] : box[2]] = 255
    return encoded(pixels, file_format, quality=100)


def record(boxes, width=40, height=20, **more):
    """A record as the Object Detection API writes it, with its first box drawn."""
    shares = np.reshape(boxes, (-1, 4)) / [width, height, width, height]
    sides = {key: floats(*shares[:, at]) for key, at in zip(SIDES, (1, 0, 3, 2), strict=True)}
    image = drawn(width, height, boxes[0] if boxes else (0, 0, 0, 0))
    return example((sides if boxes else {}) | {"image": strings(image)} | more)


def outline(image):
    rows, columns = np.nonzero(np.asarray(image[0]) > 127)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def assert_covers(box, image, reach=1):
    """All is white from `reach` inside the box on, and black from `reach` outside it."""
    y, x = np.indices(image.shape[1:]) + 0.5
    x0, y0, x1, y1 = box.tolist()
    depth = np.minimum.reduce([x - x0, x1 - x, y - y0, y1 - y])
    is_white = np.asarray(image[0]) > 127
    assert is_white[depth > reach].all() and not is_white[depth < -reach].any()


@st.composite
def scenes(draw):
    width, height = (draw(st.sampled_from([1, 2, 3, 17, 64, 150])) for _ in range(2))
    x0, y0 = draw(st.integers(0, width - 1)), draw(st.integers(0, height - 1))
    box = x0, y0, draw(st.integers(x0 + 1, width)), draw(st.integers(y0 + 1, height))
    return width, height, box


@pytest.mark.parametrize("resample", ["nearest", "bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("crop", CROPS, ids=repr)
def test_each_box_and_point_is_within_a_pixel_of_its_shape(tmp_path, engine, crop, resample):
    @settings(max_examples=8)
    @given(
        st.lists(st.tuples(scenes(), st.sampled_from(["PNG", "JPEG"])), min_size=6, max_size=6),
        st.sampled_from([(1, 1), (2, 5), (16, 16), (33, 20), (48, 64)]),
        st.booleans(),
    )
    def check(samples, size, draft):
        payloads = [
            example(image=strings(drawn(*scene, file_format)), box=floats(*scene[2]))
            for scene, file_format in samples
        ]
        features = {
            "image": tio.Image("L", size=size, crop=crop, resample=resample, draft=draft),
            "box": tio.Boxes("image", order="xyxy", normalized=False),
            "matrix": tio.Geometry("image", normalized=False),
        }
        dataset = tio.TFRecordDataset(write(tmp_path / str(next(numbers)), payloads), features)
        (batch,) = tio.Loader(dataset, 6, seed=len(payloads[0]), threads=0)
        for row, ((_, _, (x0, y0, x1, y1)), _) in enumerate(samples):
            image, matrix, (box,) = batch["image"][row], batch["matrix"][row], batch["box"][row]
            corners = matrix @ torch.tensor([[x0, x1], [y0, y1], [1.0, 1]])
            corners = corners[:2].sort().values.T.flatten()
            # An enlarged pixel is a blur, whose corners are rounded off by a part of its size.
            zoom = 0 if resample == "nearest" else matrix.diagonal().abs().max().item()
            assert_covers(corners, image, max(1, zoom / 3))
            assert_covers(box, image, max(1, zoom / 3))
            assert box.min() >= 0 and box[2] <= size[1] and box[3] <= size[0]

    check()


def test_enlarged_edges_lie_within_a_pixel_too(tmp_path, engine):
    path = write(tmp_path / "a", [record([(12, 6, 30, 15)])] * 40)
    for resample in ("bilinear", "bicubic", "lanczos"):
        image = tio.Image(size=200, crop=tio.Crop.fit((0.5, 1.3), flip=True), resample=resample)
        dataset = tio.TFRecordDataset(path, {"image": image, "box": tio.Boxes("image", key=SIDES)})
        (batch,) = tio.Loader(dataset, 40)
        found = torch.tensor(list(map(outline, batch["image"])))
        assert (found - batch["box"].values).abs().max() <= 1


@pytest.mark.parametrize(
    ("order", "normalized", "stored"),
    [
        ("yxyx", True, [0.25, 0.1, 0.75, 0.5]),
        ("xyxy", True, [0.1, 0.25, 0.5, 0.75]),
        ("xywh", True, [0.1, 0.25, 0.4, 0.5]),
        ("yxyx", False, [5, 4, 15, 20]),
        ("xywh", False, [4, 5, 16, 10]),
    ],
)
def test_each_layout_gives_corners_in_pixels(tmp_path, engine, order, normalized, stored):
    lists = {name: floats(value) for name, value in zip("abcd", stored, strict=True)}
    path = write(tmp_path / "a", [record([], one=floats(*stored), **lists)])
    options = {"order": order, "normalized": normalized}
    features = {
        "one": tio.Boxes("image", **options),
        "image": tio.Image(size=(60, 80)),
        "whole": tio.Image(key="image"),
        "four": tio.Boxes("whole", key=list("abcd"), **options),
        "plain": tio.Fixed("float32", 4, key="one"),
    }
    sample = tio.TFRecordDataset(path, features)[0]
    torch.testing.assert_close(sample["one"], torch.tensor([[8.0, 15, 40, 45]]))
    torch.testing.assert_close(sample["four"], torch.tensor([[4.0, 5, 20, 15]]))
    assert sample["plain"].tolist() == pytest.approx(stored)


def test_boxes_are_clipped_to_the_picture_and_none_is_dropped(tmp_path, engine):
    boxes = [(0, 0, 4, 4), (-8, 10, 20, 30), (45, 0, 50, 10)]
    missing = record(boxes[:1], image=strings())
    path = write(tmp_path / "a", [record(boxes), record([]), missing])
    features = {
        "image": tio.Image(size=20, crop=tio.Crop.fit(), default=0),
        "boxes": tio.Boxes("image", key=SIDES),
        "padded": tio.Boxes("image", key=SIDES, pad=-1),
        "matrix": tio.Geometry("image"),
    }
    dataset = tio.TFRecordDataset(path, features)
    batch, expected = dataset[:], [[0, 0, 2, 2], [0, 5, 10, 10], [20, 0, 20, 5]]
    assert plain(batch["boxes"].to(torch.float16)) == [expected, [], [[0] * 4]]
    assert batch["padded"].round().tolist()[:2] == [expected, [[-1] * 4] * 3]
    assert batch["matrix"][0].tolist() == [[20, 0, 0], [0, 10, 0], [0, 0, 1]]
    assert torch.equal(batch["matrix"][2], torch.eye(3))
    assert (dataset[1]["boxes"].shape, dataset[1]["boxes"].dtype) == ((0, 4), torch.float32)
    assert dataset[[1, 1]]["padded"].shape == (2, 0, 4) and dataset[2]["boxes"].shape == (1, 4)


def has_boxes(sample):
    return len(sample["boxes"]) > 0


def test_boxes_follow_through_every_way_of_loading(tmp_path):
    payloads = [record([(n, 4, 20 + n, 16)] * (n % 3)) for n in range(12)]
    path = write(tmp_path / "a", [*payloads, record([(0, 0, 1, 1)], image=strings(b"broken"))])
    features = {
        "boxes": tio.Boxes("image", key=SIDES),
        "image": tio.Image(size=32, crop=JITTER, resample="nearest"),
        "matrix": tio.Geometry("image"),
    }
    dataset = pickle.loads(pickle.dumps(tio.TFRecordDataset(path, features, on_error="replace")))
    streams = [tio.TFRecordStream(path, features, filter=has_boxes, on_error="skip") for _ in "ab"]
    loaders = [
        tio.Loader(dataset, 5, shuffle=True, num_workers=1),
        DataLoader(dataset, 5),
        tio.Loader(dataset + dataset, 5, collate_fn=tio.Collate(features=features)),
        tio.Loader(tio.Mixture([dataset, dataset], [1, 1]), 5),
        tio.Loader(tio.Mixture(streams, [1, 1]), 5),
    ]
    for loader in loaders:
        with warnings.catch_warnings(action="ignore"):
            batches = list(loader)
        assert sum(len(batch["boxes"].values) for batch in batches) >= 12
        for batch in batches:
            assert batch["matrix"].shape[1:] == (3, 3)
            for row, image in enumerate(batch["image"]):
                for box in batch["boxes"][row]:
                    assert_covers(box, image)


@pytest.mark.parametrize("key", [None, list("abcd")], ids=["one list", "four lists"])
@pytest.mark.parametrize("prepare", [None, dict])
def test_the_frames_of_a_window_have_their_own_boxes(tmp_path, engine, key, prepare):
    boxes = np.array([(2 * t, t, 20 + 3 * t, 12 + t) for t in range(5)])
    stored = {name: floats(*side) for name, side in zip("abcd", boxes.T, strict=True)}
    stored["steps/box"] = floats(*boxes.ravel())
    stored["steps/image"] = strings(*(drawn(40, 20, box) for box in boxes))
    group = {
        "image": tio.VarLen(tio.Image(size=48, crop=JITTER, resample="nearest")),
        "box": tio.Boxes("image", key=key, order="xyxy", normalized=False),
        "left": tio.VarLen("float32", key="a"),
        "matrix": tio.Geometry("image", normalized=False),
    }
    episodes = tio.TFRecordDataset(write(tmp_path / "a", [example(stored)] * 2), {"steps": group})
    windows = dict.fromkeys(["steps/image", "steps/box"], (-1, 0, 1))
    steps = tio.Steps(episodes, windows, prepare=prepare)
    (batch,) = tio.Loader(steps, 10, shuffle=True)
    found = batch["steps"]
    assert found["box"].shape == (10, 3, 4) and len(found["matrix"].unique(dim=0)) == 10
    for box, frame in zip(found["box"].flatten(0, 1), found["image"].flatten(0, 1), strict=True):
        assert_covers(box, frame)
    for row, step in enumerate(batch["window"]["step"]):
        corners = found["matrix"][row, :2] @ torch.tensor(
            [*boxes[step].reshape(2, 2).T.tolist(), [1.0, 1]]
        )
        assert_covers(corners.sort().values.T.flatten(), found["image"][row, 1])
    with pytest.raises(ValueError, match="follows them"):
        steps.column("steps/box")


def test_a_feature_list_has_any_number_of_boxes_in_each_frame(tmp_path, engine):
    frames = [[(4, 2, 30, 12)] * 2, [], [(10, 8, 38, 20)]]
    lists = {k: [floats(*(box[at] for box in f)) for f in frames] for at, k in enumerate("abcd")}
    lists["image"] = [strings(drawn(40, 20, (f or [(0, 0, 0, 0)])[0])) for f in frames]
    short = lists | {"c": lists["c"][:2]}
    features = {
        "image": tio.FeatureList(tio.Image(size=48, crop=JITTER, resample="nearest")),
        "boxes": tio.FeatureList(
            tio.Boxes("image", key=list("abcd"), order="xyxy", normalized=False)
        ),
    }
    clips = tio.TFRecordDataset(write(tmp_path / "a", [example(lists=lists)] * 2), features)
    assert clips.lengths("boxes").tolist() == [3, 3]
    steps = tio.Steps(clips, dict.fromkeys(features, range(3)), group=None, edge="drop")
    for batch in (clips[:], steps[[0, 1]]):
        for row in range(2):
            assert [len(boxes) for boxes in batch["boxes"][row]] == [2, 0, 1]
            for step in (0, 2):
                assert_covers(batch["boxes"][row][step][-1], batch["image"][row][step])
    with pytest.raises(tio.FeatureError, match=r'record 0 .* has 3 steps, but "c" has 2'):
        tio.TFRecordDataset(write(tmp_path / "b", [example(lists=short)]), features)[0]


def test_boxes_have_lengths_without_their_image_but_no_column(tmp_path):
    stored = [
        record([(0, 0, 4, 4)] * n, image=strings(), x=floats(*[0] * 4 * n)) for n in (2, 0, 3)
    ]
    features = {
        "four": tio.Boxes("image", key=SIDES),
        "one": {"list": tio.Boxes("image", key="x")},
        "image": tio.Image(size=8, crop=JITTER),
        "matrix": tio.Geometry("image"),
    }
    dataset = tio.TFRecordDataset(write(tmp_path / "a", stored), features)
    assert dataset.lengths("four").tolist() == dataset.lengths("one/list").tolist() == [2, 0, 3]
    with pytest.raises(ValueError, match="varies in shape"):
        dataset.column("four")
    for method in (dataset.column, dataset.lengths):
        with pytest.raises(ValueError, match='"matrix" comes from decoding an image'):
            method("matrix")
    with pytest.raises(TypeError, match="cannot be packed"):
        tio.Packed(dataset, 8)
    with pytest.raises(tio.FeatureError, match=r"record 0 .* 5 values"):
        path = write(tmp_path / "b", [record([], x=floats(*[0] * 5))])
        tio.TFRecordDataset(path, features).lengths("one/list")


@pytest.mark.parametrize(
    ("stored", "key", "message"),
    [
        ({SIDES[2]: floats(1, 1)}, SIDES, f'has 1 values, but "{SIDES[2]}" has 2'),
        ({"x": floats(0, 0, 1, 1, 0)}, "x", "holds 5 values, but Boxes needs a multiple of 4"),
        ({"x": floats(0, 0, 1, 1, 0, 0, 17, 1)}, "x", "coordinate 17, .* normalized=False"),
        ({"x": floats(-40, 0, 1, 1)}, "x", "coordinate -40, .* normalized=False"),
        ({"x": floats(0, np.nan, 1, 1)}, "x", r"coordinate nan\."),
        ({"image": strings(drawn(9, 9, [0] * 4), drawn(30, 9, [0] * 4))}, SIDES, "differ in size"),
    ],
)
def test_bad_boxes_are_refused_with_their_record(tmp_path, engine, stored, key, message):
    path = write(tmp_path / "a", [record([(0, 0, 4, 4)], **more) for more in ({}, stored)])
    image = tio.VarLen(tio.Image(size=8, crop=tio.Crop.fit()))
    dataset = tio.TFRecordDataset(path, {"image": image, "boxes": tio.Boxes("image", key=key)})
    with pytest.raises(tio.FeatureError, match=f"record 1 .*{message}"):
        dataset[:]


def test_a_pixel_coordinate_that_is_not_finite_makes_a_bad_sample(tmp_path):
    path = write(tmp_path / "a", [record([], x=floats(0, 0, 9, y)) for y in (np.inf, 7, np.nan)])
    features = {"image": tio.Image(), "x": tio.Boxes("image", order="xywh", normalized=False)}
    with pytest.warns(UserWarning, match=r"coordinate (inf|nan)\."):
        (sample,) = tio.TFRecordStream(path, features, on_error="skip")
    assert sample["x"].tolist() == [[0, 0, 9, 7]]


@pytest.mark.parametrize("kind", [tio.Boxes, tio.Geometry])
def test_a_name_that_is_no_image_is_refused_with_the_nearest(tmp_path, kind):
    path = write(tmp_path / "a", [record([])])
    others = {"photo": tio.Image(), "side": {"mask": tio.Image()}, "photos": tio.Fixed("int64")}
    for name, nearest in [("foto", "photo"), ("photos", "photo"), ("mask", "side/mask")]:
        with pytest.raises(ValueError, match=f'"{name}", which is no Image.* mean "{nearest}"'):
            tio.TFRecordDataset(path, others | {"x": kind(name)})
    with pytest.raises(ValueError, match=r"no Image in features\. Add one"):
        tio.TFRecordDataset(path, {"x": kind("image")})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("Boxes(Image())", "takes the name"),
        ("Geometry(None)", "takes the name"),
        ("Boxes('a', order='cxcywh')", "yxyx, xyxy, xywh"),
        ("Boxes('a', key=['x', 'y'])", "list of four"),
        ("Boxes('a', key=3)", "must be a string"),
        ("Geometry('a', key='x')", "takes no key"),
        ("FeatureList(Geometry('a'))", "spec of a step"),
        ("TFRecordWriter('x', {'a': Image(), 'b': Boxes('a')})", "cannot write.*VarLen"),
    ],
)
def test_bad_arguments_are_refused_at_once(source, message):
    with pytest.raises((TypeError, ValueError), match=message):
        eval(source, {name: getattr(tio, name) for name in tio.__all__})


def test_a_geometry_is_not_written(tmp_path):
    features = {"image": tio.Image(), "matrix": tio.Geometry("image")}
    with tio.TFRecordWriter(tmp_path / "a", features) as writer:
        writer.write({"image": torch.zeros(3, 2, 5), "matrix": torch.eye(3)})
    assert list(tio.TFRecordDataset(tmp_path / "a")[0]) == ["image"]


@pytest.mark.parametrize(
    "source",
    [
        "Boxes('a')",
        "Boxes('a/b', pad=-1, order='xywh', normalized=False, key=('x', 'y', 'w', 'h'))",
        "FeatureList(Boxes('a', key=('x', 'y', 'w', 'h')))",
        "Geometry('a', normalized=False)",
    ],
)
def test_they_print_as_their_source_and_pickle(source):
    spec = eval(source, {name: getattr(tio, name) for name in tio.__all__})
    assert repr(spec) == source and pickle.loads(pickle.dumps(spec)) == spec


def test_plain_coordinates_beside_a_crop_give_one_warning(tmp_path, recwarn):
    path = write(tmp_path / "a", [record([(0, 0, 4, 4)])])
    sides = dict.fromkeys(SIDES, tio.VarLen("float32"))
    cropped = sides | {"image": tio.Image(size=4, crop=JITTER)}
    for spec in (tio.Geometry("image"), tio.Boxes("image", key=SIDES)):
        tio.TFRecordDataset(path, cropped | {"moved": spec})[0]
    tio.TFRecordDataset(path, sides | {"image": tio.Image(size=4)})[0]
    assert not recwarn.list
    tio.TFRecordDataset(path, cropped)[0]
    (warning,) = recwarn.list
    assert repr(tio.Boxes("image", key=SIDES)) in str(warning.message)


def test_inspect_suggests_boxes_for_the_object_detection_api(tmp_path, capsys):
    path = write(tmp_path / "a", [record([(4, 2, 8, 6)])])
    assert main(["inspect", str(path)]) == 0
    output = capsys.readouterr().out
    exec(output[output.index("features = {") :], names := {"tio": tio})
    boxes = eval(output.splitlines()[-1].lstrip("# "), names)
    sample = tio.TFRecordDataset(path, names["features"] | {"boxes": boxes})[0]
    assert output.count("Boxes") == 1 and sample["boxes"].round().tolist() == [[4, 2, 8, 6]]


def test_tfds_boxes_are_recognised_by_their_type(tmp_path, capsys, recwarn):
    folder = shutil.copytree(FIXTURES / "tfds/bbox/1.0.0", tmp_path / "1.0.0")
    image = '"image": {"pythonClassName": "Image", "image": {"dtype": "uint8"}}, "objects":'
    described = (folder / "features.json").read_text().replace('"objects":', image)
    (folder / "features.json").write_text(described.replace("REL_YXYX", "XYWH", 1))
    (shard,) = folder.glob("*.tfrecord*")
    stored = {"box": floats(4, 2, 4, 4), "objects/box": floats(0, 0, 0.5, 1)}
    write(shard, [record([], **stored)] * len(tio.TFRecordDataset(shard, bytes)))

    assert main(["inspect", str(folder)]) == 0
    box, boxes = (eval(line.lstrip("# ")) for line in capsys.readouterr().out.splitlines()[-2:])
    features = {"image": tio.Image(size=20, crop=tio.Crop.fit())}
    tio.TFRecordDataset.from_tfds(folder, "train", features=features)
    assert repr(box) in str(recwarn.pop().message) and not recwarn.list
    features |= {"box": box, "objects/box": boxes, "matrix": tio.Geometry("image")}
    sample = tio.TFRecordDataset.from_tfds(folder, "train", features=features)[0]
    assert sample["box"].tolist() == [[2, 1, 4, 3]] and not recwarn.list
    assert sample["objects"]["box"].tolist() == [[0, 0, 20, 5]]
