"""Says what is wrong with a TFRecord file, where TensorFlow would say only "corrupted record at 0"."""

import os
import struct

import tensorflow as tf

from safetrain._private import datasets

_HEADER_BYTES, _FOOTER_BYTES = 12, 4
# Walking from record to record reads little, but takes about a microsecond each.
_MOST_RECORDS = 1_000_000
_MOST_FILES = 64


def check_record_files(dataset: tf.data.Dataset) -> None:
    """Raise ValueError if a local file that `dataset` reads as plain is compressed or cut short.

    It looks only at the first files and records. TensorFlow's own DataLossError covers the rest.
    """
    budget = _MOST_RECORDS
    for path in datasets.plain_record_files(dataset, _MOST_FILES):
        if os.path.isfile(path):
            budget -= _check_file(path, budget)


def _check_file(path: str, most_records: int) -> int:
    """Check the first `most_records` records of a file, and return how many were checked."""
    size, position, records = os.path.getsize(path), 0, 0
    if size and not _opens_as(path, ""):
        for compression in ("GZIP", "ZLIB"):
            if _opens_as(path, compression):
                raise ValueError(
                    f"{path} is compressed, but is being read as plain. "
                    f'Use tf.data.TFRecordDataset(files, compression_type="{compression}").'
                )
    with open(path, "rb") as file:
        while position < size and records < most_records:
            file.seek(position)
            header = file.read(_HEADER_BYTES).ljust(_HEADER_BYTES, b"\0")
            position += _HEADER_BYTES + struct.unpack_from("<Q", header)[0] + _FOOTER_BYTES
            if position > size:
                raise ValueError(
                    f"{path} is truncated, or is no TFRecord file: it ends inside record {records + 1:,}. Copy or "
                    "write it again, closing the TFRecordWriter; or keep what is whole with dataset.ignore_errors()."
                )
            records += 1
    return records


def _opens_as(path: str, compression: str) -> bool:
    try:
        return next(iter(tf.data.TFRecordDataset(path, compression)), None) is not None
    except tf.errors.OpError:
        return False
