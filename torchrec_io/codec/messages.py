"""Protobuf classes for Example, SequenceExample and TensorProto, with the fields we use.

They live in a private descriptor pool, so that they clash with neither TensorFlow nor TensorBoard,
and are built at import, so that no generated code ties them to a protobuf release. Maps are spelled
as repeated entries, which is the same on the wire: protobuf's runtimes disagree with each other
about a map entry that holds an unknown field.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from .interface import Array, Kind

_KINDS = {str(kind): kind for kind in Kind}
# Each field is "[repeated] type name number". In Feature, the three lists are a oneof.
_SCHEMA = {
    "BytesList": ["repeated bytes value 1"],
    "FloatList": ["repeated float value 1"],
    "Int64List": ["repeated int64 value 1"],
    "Feature": ["BytesList bytes_list 1", "FloatList float_list 2", "Int64List int64_list 3"],
    "FeatureList": ["repeated Feature feature 1"],
    "FeatureEntry": ["bytes key 1", "Feature value 2"],
    "FeatureListEntry": ["bytes key 1", "FeatureList value 2"],
    "Features": ["repeated FeatureEntry entry 1"],
    "FeatureLists": ["repeated FeatureListEntry entry 1"],
    "Example": ["Features features 1"],
    "SequenceExample": ["Features features 1", "FeatureLists feature_lists 2"],
    "Dim": ["int64 size 1"],
    "TensorShape": ["repeated Dim dim 2", "bool unknown_rank 3"],
    "TensorProto": [
        "int32 dtype 1",
        "TensorShape tensor_shape 2",
        "bytes tensor_content 4",
        "repeated float float_val 5",
        "repeated double double_val 6",
        "repeated int32 int_val 7",
        "repeated bytes string_val 8",
        "repeated float scomplex_val 9",
        "repeated int64 int64_val 10",
        "repeated bool bool_val 11",
        "repeated double dcomplex_val 12",
        "repeated int32 half_val 13",
        "repeated uint32 uint32_val 16",
        "repeated uint64 uint64_val 17",
    ],
}


def _build() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="tio.proto", package="tio", syntax="proto3")
    for name, fields in _SCHEMA.items():
        message = file.message_type.add(name=name)
        if name == "Feature":
            message.oneof_decl.add(name="kind")
        for line in fields:
            *repeated, type_name, field_name, number = line.split()
            field = message.field.add(name=field_name, number=int(number))
            field.label = field.LABEL_REPEATED if repeated else field.LABEL_OPTIONAL
            if type_name in _SCHEMA:
                field.type, field.type_name = field.TYPE_MESSAGE, f".tio.{type_name}"
            else:
                field.type = getattr(field, f"TYPE_{type_name.upper()}")
            if name == "Feature":
                field.oneof_index = 0
    pool = descriptor_pool.DescriptorPool()
    types = pool.AddSerializedFile(file.SerializeToString()).message_types_by_name
    return {name: message_factory.GetMessageClass(types[name]) for name in _SCHEMA}


_CLASSES = _build()
BytesList = _CLASSES["BytesList"]
Example = _CLASSES["Example"]
Int64List = _CLASSES["Int64List"]
SequenceExample = _CLASSES["SequenceExample"]
TensorProto = _CLASSES["TensorProto"]


def entries(payload: Array | bytes, sequence: bool) -> dict[tuple[bytes, bool], Any] | None:
    """Map each `(name, is_list)` in a payload to its Feature messages: one, or one a step.

    Returns None for a malformed payload.
    """
    try:
        message = (SequenceExample if sequence else Example).FromString(bytes(payload))
    except DecodeError:
        return None
    found = {(entry.key, False): [entry.value] for entry in message.features.entry}
    if sequence:
        found |= {(entry.key, True): entry.value.feature for entry in message.feature_lists.entry}
    return found


def contents(feature: Any) -> tuple[Kind | None, Any]:
    """Return a Feature message's kind and values."""
    field = feature.WhichOneof("kind")
    return (None, ()) if field is None else (_KINDS[field], getattr(feature, field).value)
