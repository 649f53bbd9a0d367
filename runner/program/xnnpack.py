"""What an XNNPACK delegate says of itself. Slots follow the wheel's backends/xnnpack/serialization/schema.fbs."""

import math
import struct
from collections import Counter

from runner.program.flatbuffer import Bytes, Table

BACKEND = "XnnpackBackend"
_TYPES = "invalid fp32 fp16 qint8 quint8 qint32 qcint8 qcint32 qcint4 qdint8 qbint4 qpint8 int32 pfp32 bf16"
_TYPE_NAMES = _TYPES.split()
_QUANTIZED_VALUE = 2


def graph_at(data: Bytes, start: int) -> Table:
    """The XNNGraph of the delegate blob at `start`."""
    has_header = data[start + 4 : start + 8] == b"XH00"
    return Table(data, start + (struct.unpack_from("<I", data, start + 10)[0] if has_header else 0))


def count_outputs(graph: Table) -> int:
    return graph.span(5, 4)[1]


def node_kinds(graph: Table) -> set[int]:
    """Members of XNodeUnion, counted from 1."""
    return {node.scalar(0, "B") for node in graph.tables(1)}


def weight_keys(graph: Table) -> set[str]:
    """The named data that the graph needs, from the program or a data file."""
    return {constant.string(2) for constant in graph.tables(8)} - {""}


def count_weights(graph: Table) -> Counter[str]:
    counts: Counter[str] = Counter()
    for value in graph.tables(2):
        tensor = value.table(1).table(0) if value.scalar(0, "B") == _QUANTIZED_VALUE else value.table(1)
        if tensor.scalar(3, "I"):
            counts[_TYPE_NAMES[tensor.scalar(0, "h")]] += math.prod(tensor.scalars(2, "I"))
    return counts
