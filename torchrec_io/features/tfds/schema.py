"""Turns a TFDS `features.json`, in the old or the current dialect, into specs."""

import json
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ...errors import printable
from ...records.reader import read_all
from ...records.scanner import MAX_RECORD_BYTES
from ...storage.discovery.patterns import Selection
from .. import dtypes
from ..blob import Blob
from ..boxes import Boxes
from ..fields import Field, Path
from ..fixed import Fixed
from ..image import Image
from ..infer import Census, Summary
from ..raw import Raw
from ..sequences import VarLen
from ..spec import Spec
from .folder import Folder
from .specs import DeepImage, EncodedTensor, FloatImage, Nested, StepImages, Viewed
from .text import as_text

_FILE = "features.json"
_MAX_DEPTH = 64
_INFER_FROM = 256
# In the current dialect, the field that holds a feature's content says what it is. The old one
# has only the class name.
_CONTENTS = "featuresDict sequence tensor classLabel image video audio boundingBox text translation"
_BOX_FORMATS = ("REL_YXYX", "REL_XYXY", "YXYX", "XYXY", "XYWH")
_MODES: dict[str, dict[int, str]] = {
    "uint8": {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"},
    "uint16": {1: "I;16", 2: "LA;16", 3: "RGB;16", 4: "RGBA;16"},
}

Shape = tuple[int | None, ...]


class _Unsupported(Exception):
    """No spec reads this feature. The message says why."""


class _Place(NamedTuple):
    """Where a feature lies in the tree of features."""

    path: Path
    lengths: Shape
    """The length of each enclosing sequence."""
    in_dataset: bool = False
    """Whether one of those is a Dataset, whose steps need not have one shape."""

    @property
    def key(self) -> str:
        return "/".join(self.path)

    def inside(self, name: str) -> "_Place":
        return self._replace(path=(*self.path, name))

    def repeated(self, length: Any) -> "_Place":
        return self._replace(lengths=(*self.lengths, *_shape([length])))


class Stated(NamedTuple):
    """What `features.json` says about one feature."""

    type: str
    """TFDS's class name."""
    dtype: str
    shape: Shape
    """The shape of a sample, so channels first for an image."""
    classes: int | None


@dataclass
class Description:
    """The features of a TFDS data set."""

    fields: list[Field] = field(default_factory=list)
    label_files: dict[str, str] = field(default_factory=dict)
    """The file that may hold each ClassLabel's names."""
    notes: dict[str, str] = field(default_factory=dict)
    """A warning for each field that has no proper spec, and so gives its stored values."""
    stated: dict[str, Stated] = field(default_factory=dict)
    """What `features.json` says of each field. Without that file, nothing."""
    box_formats: dict[str, str] = field(default_factory=dict)
    """The format of each BBoxFeature that `Boxes` can read, such as "REL_YXYX"."""
    sample_rates: dict[str, int | None] = field(default_factory=dict)
    """The rate, if it is stated, of each Audio feature outside a sequence."""

    def boxes(self, key: str, image: str) -> Boxes | None:
        """Return the spec that has a BBoxFeature follow an image. Other keys give None."""
        if key not in self.box_formats:
            return None
        unit, _, order = self.box_formats[key].lower().rpartition("_")
        return Boxes(image, key=key, order=order, normalized=unit == "rel")

    def add(self, name: str, content: Any, place: _Place, limit: int) -> None:
        """Add a feature of the class `name`, or raise `_Unsupported`."""
        if not place.path:
            raise ValueError(f"it begins with a {name}, not a FeaturesDict")
        if name == "Audio" and not place.lengths:
            rate = int(content.get("sampleRate") or content.get("sample_rate") or 0)
            self.sample_rates[place.key] = rate if rate > 0 else None
        dtype, shape = _dtype_and_shape(name, content)
        spec = _spec(name, content, dtype, shape, place, limit)
        self.fields.append(Field(place.path, place.key, spec))
        if name == "BBoxFeature" and len(place.lengths) < 2:
            stated = content.get("bboxFormat") or content.get("bbox_format")
            self.box_formats[place.key] = stated if stated in _BOX_FORMATS else "REL_YXYX"
        classes = None
        if name == "ClassLabel":
            count = content.get("numClasses") or content.get("num_classes")
            classes = count and int(count)
        self.stated[place.key] = Stated(name, dtype, (*place.lengths, *shape), classes)
        if name in ("ClassLabel", "LabeledImage"):
            stem = "-".join(part.replace("/", ".") for part in place.path)
            self.label_files[place.key] = f"{stem}.labels.txt"

    def add_as_stored(self, place: _Place, reason: str, census: Census) -> None:
        """Read an unsupported feature as flat lists, one for each key under it in the records."""
        summaries = census.summaries
        keys = [key for key, _ in summaries if f"{key}/".startswith(f"{place.key}/")]
        for key in [place.key] if place.key in keys or not keys else keys:
            spec = VarLen(summaries.get((key, False), Summary()).stored_dtype, key=key)
            path = place.path if key == place.key else (*place.path, key[len(place.key) + 1 :])
            self.fields.append(Field(path, key, spec))
            self.notes[key] = printable(f'Feature "{key}" comes as stored: {reason}.')


def read(folder: Folder, selection: Selection, max_inflated_bytes: int) -> Description:
    found, whole = Description(), Selection.whole(selection.shards)
    census = cache(lambda: Census(read_all(whole, _INFER_FROM, MAX_RECORD_BYTES)))
    if (root := folder.json(_FILE)) is None:
        warnings.warn(
            f"{folder.location.name} has no {_FILE}, so specs are inferred from the first "
            f"{_INFER_FROM} records, and arrays are flat. Pass features= to correct any.",
            stacklevel=4,
        )
        features = census().features()
        for key, spec in features.items():
            # A name cannot be both a feature and a group.
            groups = [key[:at] for at, letter in enumerate(key) if letter == "/"]
            path = (key,) if any(group in features for group in groups) else tuple(key.split("/"))
            found.fields.append(Field(path, key, as_text(spec)))
            found.label_files[key] = f"{key.replace('/', '-')}.labels.txt"
        return found
    try:
        for name, content, place in _leaves(root, _Place((), ())):
            try:
                found.add(name, content, place, max_inflated_bytes)
            except _Unsupported as reason:
                found.add_as_stored(place, str(reason), census())
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
        raise folder.broken(_FILE, error) from None
    return found


def _leaves(node: Any, place: _Place) -> Iterator[tuple[str, Any, _Place]]:
    """Yield the class name, content and place of each feature that contains no others."""
    if len(place.path) + len(place.lengths) > _MAX_DEPTH:
        raise ValueError(f"its features nest more than {_MAX_DEPTH} deep")
    name, content, is_old = _open(node)
    if name == "FeaturesDict":
        children = content if is_old else content.get("features", {})
        for child, value in sorted(children.items()):
            yield from _leaves(value, place.inside(child))
    elif name in ("Sequence", "Dataset"):
        place = place._replace(in_dataset=place.in_dataset or name == "Dataset")
        length = content.get("length", -1 if is_old else 0)  # A proto leaves out a 0.
        yield from _leaves(content["feature"], place.repeated(length))
    elif name == "Translation":
        for language in sorted(content["languages"]):
            yield "Text", {}, place.inside(language)
    elif name == "TranslationVariableLanguages":
        for child in ("language", "translation"):
            yield "Text", {}, place.inside(child).repeated(None)
    elif name == "Video":
        frames, *frame = _shape(content.get("shape")) or (None, None, None, 3)
        yield "Image", {**content, "shape": frame}, place.repeated(frames)
    else:
        yield name, content, place


def _spec(name: str, content: Any, dtype: str, shape: Shape, place: _Place, limit: int) -> Spec:
    if name in ("Image", "LabeledImage"):
        image = _image(dtype, shape[0])
        if place.in_dataset and len(place.lengths) == 1 and None in shape:
            return StepImages(image)
        return _items(image, place, place.key)
    if name not in ("Tensor", "Scalar", "Audio"):
        # features.json does not record that a Text is optional.
        return _listed(dtype, shape, place, default="" if dtype == "str" else None)

    encoding = (content.get("encoding") or "none").lower()
    default = _missing_value(dtype) if content.get("optional") else None
    if encoding == "none":
        return _listed(dtype, shape, place, default)
    if encoding not in ("bytes", "zlib") or dtype == "bytes":
        raise _Unsupported(f"its encoding is {encoding}")
    stack = None not in shape or (bool(place.lengths) and not place.in_dataset)
    dynamic = shape.count(None) > 1
    if encoding == "bytes" and not dynamic:
        dims = [-1 if dim is None else dim for dim in shape]
        return _items(Raw(dtype, dims, default=default, stack=stack), place, place.key)
    blob = EncodedTensor(
        dtype,
        shape,
        compressed=encoding == "zlib",
        shape_key=_flat_key(f"{place.key}/shape", place) if dynamic else None,
        max_inflated_bytes=limit,
        default=default,
        stack=stack,
    )
    return _items(blob, place, f"{place.key}/value" if dynamic else place.key)


def _open(node: Any) -> tuple[str, Any, bool]:
    """Return a feature's class name and content, and whether the content is in the old dialect."""
    if "type" in node:
        content = node["content"]
        content = json.loads(content) if isinstance(content, str) else content
        return node["type"].rpartition(".")[2], content, "proto_cls" not in node
    name = node["pythonClassName"].rpartition(".")[2]
    if "jsonFeature" in node:
        return name, json.loads(node["jsonFeature"]["json"]), True
    for content in _CONTENTS.split():
        if content in node:
            # A subclass of a container is laid out as its base. Any other may decode its own way.
            if content == "featuresDict":
                name = "FeaturesDict"
            elif content == "sequence" and name != "Dataset":
                name = "Sequence"
            return name, node[content], False
    raise ValueError(f"the feature {name} has no content")


def _dtype_and_shape(name: str, content: Any) -> tuple[str, Shape]:
    """Return the dtype and shape of one item of a feature, with an image's channels first."""
    if name in ("Image", "LabeledImage"):
        shape = _shape(content.get("shape")) or (None, None, 3)
        if len(shape) != 3:
            raise _Unsupported(f"it is an image of shape {shape}")
        return content.get("dtype") or "uint8", (shape[2], *shape[:2])
    if name == "ClassLabel":
        return "int64", ()
    if name == "BBoxFeature":
        return "float32", (4,)
    if name == "Text":
        return ("int64", (None,)) if content.get("use_encoder") else ("str", ())
    if name == "Audio" and content.get("lazyDecode", content.get("lazy_decode")):
        raise _Unsupported("it is an encoded audio file, which Audio() in features= decodes")
    if name not in ("Tensor", "Scalar", "Audio"):
        raise _Unsupported(f"{name} is no feature type that torchrec_io knows")
    if (dtype := content["dtype"]) in ("string", "object", "str"):
        dtype = "bytes"
    elif dtype not in dtypes.DTYPES:
        raise _Unsupported(f"its dtype is {dtype}")
    return dtype, _shape(content.get("shape"))


def _shape(shape: Any) -> Shape:
    dims = shape.get("dimensions", []) if isinstance(shape, dict) else shape or []
    return tuple(None if dim is None or int(dim) < 0 else int(dim) for dim in dims)


def _missing_value(dtype: str) -> Any:
    """Return what TFDS gives for an optional tensor that is absent."""
    if dtype in ("bytes", "bool"):
        return b"" if dtype == "bytes" else False
    if dtype == "bfloat16":
        return -(2 - 2**-7) * 2**127
    return float(np.finfo(dtype).min) if "float" in dtype else int(np.iinfo(dtype).min)


def _image(dtype: str, channels: int | None) -> Blob:
    if dtype == "float32":
        return FloatImage()
    if not channels and dtype in _MODES:
        return Image(None) if dtype == "uint8" else DeepImage()
    if (mode := _MODES.get(dtype, {}).get(channels or 0)) is None:
        raise _Unsupported(f"it is a {dtype} image with {channels} channels")
    return Image(mode)


def _flat_key(key: str, place: _Place) -> str:
    return f"{key}/ragged_flat_values" if len(place.lengths) > 1 else key


def _in_sequences(items: Spec, place: _Place, key: str) -> Spec:
    """Given a spec for all of a feature's items end to end, put them in their sequences."""
    if len(place.lengths) > 1:
        lengths = tuple(f"{key}/ragged_row_lengths_{i}" for i in range(len(place.lengths) - 1))
        return Nested(items, lengths, key=_flat_key(key, place))
    return items if key == place.key else replace(items, key=key)


def _items(blob: Blob, place: _Place, key: str) -> Spec:
    """Return the spec for a feature that has a bytes value for each item."""
    spec: Spec = VarLen(blob) if place.lengths else blob
    if len(place.lengths) == 1 and not isinstance(blob, Image) and None in (blob._shape or ()):
        spec = Nested(spec, ())  # Records may differ in more than length, so a batch is a list.
    return _in_sequences(spec, place, key)


def _listed(dtype: str, shape: Shape, place: _Place, default: Any = None) -> Spec:
    """Return the spec for a tensor whose values are in the feature's own list."""
    outer = (None,) if len(place.lengths) > 1 else place.lengths
    shape, stored = (*outer, *shape), "int64" if dtype == "uint64" else dtype
    if shape.count(None) > 1 or 0 in shape or dtype.startswith("complex"):
        raise _Unsupported(f"it is {dtype} of shape {shape}, in a plain list")
    spec: Spec
    if None not in shape:
        spec = Fixed(stored, shape, default=default)
    elif shape[0] is None:
        spec = VarLen(stored, shape[1:])
    elif dtype in dtypes.DTYPES:
        return Viewed(VarLen(stored, math.prod(filter(None, shape))), dtype, shape)
    else:
        raise _Unsupported(f"it is strings of shape {shape}")
    spec = as_text(spec) if stored == dtype else Viewed(spec, dtype)
    return _in_sequences(spec, place, place.key)
