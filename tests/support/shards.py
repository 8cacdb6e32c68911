"""Writes MEAD's shards, with TensorBoard's record frames and a protobuf encoder of its own."""

import json

from tensorboard.summary.writer.record_writer import RecordWriter


def _varint(value):
    value, parts = value % (1 << 64), []
    while value > 127:
        value, low = divmod(value, 128)
        parts.append(low | 128)
    return bytes([*parts, value])


def _field(number, payload):
    return _varint(number << 3 | 2) + _varint(len(payload)) + payload


def write_tfrecord(path, records, packed=True):
    def feature(ids):
        values = (
            _field(1, b"".join(map(_varint, ids)))
            if packed
            else b"".join(b"\x08" + _varint(token_id) for token_id in ids)
        )
        return _field(3, values)

    with path.open("wb") as file:
        for record in records:
            entries = (
                _field(1, _field(1, key.encode()) + _field(2, feature(ids))) for key, ids in record.items()
            )
            RecordWriter(file).write(_field(1, b"".join(entries)))
    return path


def write_folder(folder, kind, records, sizes=None):
    folder.mkdir(exist_ok=True)
    for number, size in enumerate(sizes or [len(records)]):
        some, records, path = records[:size], records[size:], folder / f"part-{number}.{kind}"
        if kind == "json":
            path.write_text("".join(json.dumps(row) + "\n" for row in some))
        else:
            write_tfrecord(path, some)
    return folder
