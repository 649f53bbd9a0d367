"""Writing vectors as they come, as JSON Lines or as one array in NumPy's format."""

import json
from collections.abc import Iterable
from typing import Any, BinaryIO

import msgspec
import numpy as np

EmbeddedTexts = tuple[list[dict[str, Any]], np.ndarray]  # what goes with each of some texts, and their vectors


def write_json_lines(file: BinaryIO, blocks: Iterable[EmbeddedTexts]) -> None:
    for records, vectors in blocks:
        for record, vector in zip(records, vectors.tolist(), strict=True):
            record.pop("embedding", None)
            # msgspec is ten times as fast on the floats, and json takes whatever json has read.
            start = json.dumps(record, ensure_ascii=False)[:-1].encode(errors="backslashreplace")
            file.write(b'%b, "embedding": %b}\n' % (start, msgspec.json.encode(vector)))
        file.flush()


def write_npy(file: BinaryIO, blocks: Iterable[EmbeddedTexts]) -> None:
    """NumPy pads the header so that it can be written again, once the number of rows is known."""
    rows = 0
    for _, vectors in blocks:
        header = np.lib.format.header_data_from_array_1_0(np.ascontiguousarray(vectors))
        rows += len(vectors)
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, header | {"shape": (rows, vectors.shape[1])})
        file.seek(0, 2)
        file.write(vectors.tobytes())
