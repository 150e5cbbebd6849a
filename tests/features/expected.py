"""Comparing with what fixtures/generate.py saved."""

import base64

import torch

import torchrec_io as tio

NUMERIC = (
    "float32 float64 int32 uint8 int16 int8 complex64 int64 bool bfloat16 uint16 complex128 "
    "float16 uint32 uint64"
)
SPECS = {
    "int": tio.Fixed(torch.int64),
    "matrix": tio.Fixed(torch.float32, (2, 3)),
    "text": tio.Fixed(str),
    "optional": tio.Fixed(torch.int64, default=-1),
    "tokens": tio.VarLen(torch.int64),
    "pairs": tio.VarLen(torch.int64, (2,), pad=-1, key="tokens"),
    "words": tio.VarLen(bytes),
    "raw": tio.Raw(torch.float32, (-1, 2)),
    "big": tio.Raw(torch.int16, byteorder="big"),
    "strings": tio.SerializedTensor(bytes),
    "jpeg": tio.Image(),
    "gray": tio.Image(),
    "png": tio.Image("RGBA"),
    "palette": tio.Image(),
    "shallow": tio.Image("L", key="deep"),
    "shallow_rgb": tio.Image(key="deep_rgb"),
    "deep": tio.Image("I;16"),
    "deep_rgb": tio.Image("RGB;16"),
    "steps": tio.FeatureList(tio.Fixed(torch.float32, (2,)), pad=0),
    "sets": tio.FeatureList(tio.VarLen(torch.int64)),
    **{f"tensor/{name}": tio.SerializedTensor(name, (2, 3)) for name in NUMERIC.split()},
    **{f"repeated/{name}": tio.SerializedTensor() for name in NUMERIC.split()},
}


def describe(value):
    if isinstance(value, dict):
        return {name: describe(item) for name, item in value.items()}
    if isinstance(value, list | tio.Ragged):
        return [describe(row) for row in value]
    if isinstance(value, bytes | str):
        return (value.encode() if isinstance(value, str) else value).decode("latin-1")
    content = value.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
    name = str(value.dtype).removeprefix("torch.")
    return f"{name} {list(value.shape)} {base64.b64encode(content.numpy()).decode()}"
