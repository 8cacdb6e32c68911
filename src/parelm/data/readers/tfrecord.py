"""Reads TFRecord files of `Example` messages, without TensorFlow. Every checksum is verified."""

import functools
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from parelm.core.errors import UserError
from parelm.data.readers.decoding import opened
from parelm.data.readers.limits import check_expansion, check_record

_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")


def masked_crc(data: bytes) -> int:
    import google_crc32c

    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@functools.cache
def _example_class() -> Any:
    """On the wire a map is a list of entries, so plain messages can describe it."""
    from google.protobuf import descriptor_pb2, message_factory

    field = descriptor_pb2.FieldDescriptorProto
    scalars = {"bytes": field.TYPE_BYTES, "float": field.TYPE_FLOAT, "int64": field.TYPE_INT64}
    messages = {
        "Example": {"features": "Features"},
        "Features": {"values": "Entry"},
        "Entry": {"name": "bytes", "feature": "Feature"},
        "Feature": {"texts": "Texts", "floats": "Floats", "integers": "Integers"},
        "Texts": {"values": "bytes"},
        "Floats": {"values": "float"},
        "Integers": {"values": "int64"},
    }
    file = descriptor_pb2.FileDescriptorProto(name="parelm_example.proto", syntax="proto3")
    for message, fields in messages.items():
        described = file.message_type.add(name=message)
        for number, (name, kind) in enumerate(fields.items(), start=1):
            label = field.LABEL_REPEATED if name == "values" else field.LABEL_OPTIONAL
            typed: Any = {"type": scalars[kind]} if kind in scalars else {"type_name": f".{kind}"}
            described.field.add(name=name, number=number, label=label, **typed)
    return message_factory.GetMessages([file])["Example"]


def read_tfrecord(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each record's place, and its features: lists of numbers, or text."""
    from google.protobuf.message import DecodeError

    for place, payload in _payloads(path):
        try:
            entries = _example_class().FromString(payload).features.values
            yield place, {entry.name.decode(): _value_of(entry.feature) for entry in entries}
        except (DecodeError, UnicodeDecodeError):
            raise UserError(
                f"{place} is no Example of numbers and UTF-8 text. Write the file again."
            ) from None


def _value_of(feature: Any) -> Any:
    if feature.texts.values:
        texts = [text.decode() for text in feature.texts.values]
        return texts[0] if len(texts) == 1 else texts
    return list(feature.integers.values or feature.floats.values)


def _payloads(path: Path) -> Iterator[tuple[str, bytes]]:
    def damaged(what: str) -> UserError:
        return UserError(f"{place} (at byte {offset}) {what}. Copy or write the file again.")

    number = offset = 0
    with opened(path) as file:
        while header := file.read(_HEADER.size):
            number += 1
            place = f"{path}, record {number}"
            if len(header) < _HEADER.size:
                raise damaged("is cut short")
            length, expected = _HEADER.unpack(header)
            if masked_crc(header[:8]) != expected:
                raise damaged("has a length that fails its checksum")
            check_record(place, length)
            check_expansion(path, offset)
            payload, footer = file.read(length), file.read(_FOOTER.size)
            if len(footer) < _FOOTER.size:
                raise damaged("is cut short")
            if masked_crc(payload) != _FOOTER.unpack(footer)[0]:
                raise damaged("fails its checksum")
            yield place, payload
            offset += _HEADER.size + length + _FOOTER.size
