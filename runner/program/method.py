"""One method of a program: its signature, its operators and the state that it keeps between calls."""

import math
import struct
from collections import Counter
from collections.abc import Iterator
from functools import cache, cached_property
from typing import Any, NamedTuple

from runner.program import xnnpack
from runner.program.container import Container
from runner.program.flatbuffer import Table, parsing

# ScalarType in the wheel's scalar_type.fbs: the name, and the struct code of one element.
DTYPES = {
    0: ("uint8", "B"),
    1: ("int8", "b"),
    2: ("int16", "h"),
    3: ("int32", "i"),
    4: ("int64", "q"),
    5: ("float16", "e"),
    6: ("float32", "f"),
    7: ("float64", "d"),
    11: ("bool", "?"),
    15: ("bfloat16", "H"),
    27: ("uint16", "H"),
}
# Members of the unions KernelTypes and InstructionArguments in program.fbs.
_SCALARS = {2: "q", 3: "?", 4: "d"}
_TENSOR, _STRING, _TENSOR_LISTS = 5, 6, (10, 11)
_KERNEL_CALL, _DELEGATE_CALL = 1, 2


class TensorSpec(NamedTuple):
    """A tensor as declared. When `dynamic`, the shape holds upper bounds."""

    dtype: str
    shape: tuple[int, ...]
    dynamic: bool
    initialised: bool = False  # the file stores its contents


class Place(NamedTuple):
    """Where a tensor starts in planned memory. A view is another value at the same place."""

    buffer: int  # an index into `Method.planned_bytes`
    offset: int


class Use(NamedTuple):
    """One appearance of a planned tensor in a method."""

    operator: str  # without its overload. Empty for a delegate, and for the method's own inputs and outputs
    argument: int | None  # its place among those that are read; None where it is written
    place: Place
    spec: TensorSpec


class Method:
    """`inputs` and `outputs` have None for what is not a tensor. Operators are spelt `aten::add.out`."""

    def __init__(self, container: Container, plan: Table) -> None:
        self._container, self._plan, self._values = container, plan, plan.tables(2)
        self.name = plan.string(0)
        self.inputs = [self._spec(index) for index in plan.scalars(3, "i")]
        self.outputs = [self._spec(index) for index in plan.scalars(4, "i")]
        self.operators = [f"{op.string(0)}.{op.string(1)}".rstrip(".") for op in plan.tables(6)]
        self.backends = sorted({delegate.string(0) for delegate in plan.tables(7)})
        self.planned_bytes: tuple[int, ...] = plan.scalars(8, "q")[1:]  # by memory id, from 1

    def constants(self) -> list[Any] | None:
        """The outputs of a metadata method, with tensors flattened. None for a method that computes."""
        if self.inputs or any(len(chain.tables(2)) for chain in self._plan.tables(5)):
            return None
        return [item for index in self._plan.scalars(4, "i") for item in self._constant(self._values[index])]

    @cached_property
    def uses(self) -> list[Use]:
        """In order: the inputs are written, each call reads and then writes, and the outputs are read."""
        with parsing(self._container.path):
            inputs, outputs = (list(self._plan.scalars(slot, "i")) for slot in (3, 4))
            planned = cache(self._planned)
            return [
                Use(operator.partition(".")[0], argument, *tensor)
                for operator, reads, writes in [("", [], inputs), *self._calls(), ("", outputs, [])]
                for argument, index in [*enumerate(reads), *((None, index) for index in writes)]
                if (tensor := planned(index))
            ]

    def state(self) -> list[TensorSpec]:
        """The tensors that keep their contents between calls: those that are read before they are written."""
        first: dict[Place, Use] = {}
        for use in self.uses:
            first.setdefault(use.place, use)
        return [use.spec for use in first.values() if use.argument is not None]

    def operand_types(self, operators: tuple[str, ...], argument: int) -> set[str]:
        """The types of one argument, in the calls of every operator whose name starts with one of these."""
        if not any(operator.startswith(operators) for operator in self.operators):
            return set()
        with parsing(self._container.path):
            specs = (self._spec(reads[argument]) for name, reads, _ in self._calls() if name.startswith(operators))
            return {spec.dtype for spec in specs if spec}

    def external_tensors(self) -> set[str]:
        """The keys of the tensors that a data file must hold."""
        with parsing(self._container.path):
            extras = (value.table(1).optional(9) for value in self._values if value.scalar(0, "B") == _TENSOR)
            return {extra.string(1) for extra in extras if extra and extra.scalar(2, "b") == 1}

    def delegate_weights(self) -> Counter[str]:
        """How many constant elements of each XNNPACK type (`qbint4`, `qcint8`, `fp32`...) the delegates hold."""
        with parsing(self._container.path):
            return sum((xnnpack.count_weights(graph) for graph in self.graphs() if graph), Counter())

    def delegate_nodes(self) -> set[int]:
        """The kinds of XNNPACK node that the delegates hold, as members of XNodeUnion."""
        with parsing(self._container.path):
            return {kind for graph in self.graphs() if graph for kind in xnnpack.node_kinds(graph)}

    def has_quantized_weights(self) -> bool:
        with parsing(self._container.path):
            return any(
                kind.startswith("q") for graph in self.graphs() if graph for kind in xnnpack.count_weights(graph)
            )

    def graphs(self) -> list[Table | None]:
        """Each delegate's XNNGraph, or None where it is for another backend."""
        data = self._container.data
        return [xnnpack.graph_at(data, span[0]) if span else None for span in self._xnnpack_spans()]

    def xnnpack_blobs(self) -> list[memoryview]:
        with parsing(self._container.path):
            spans = filter(None, self._xnnpack_spans())
            return [memoryview(self._container.data)[start : start + size] for start, size in spans]

    def backend_name_offsets(self) -> set[int]:
        """Where in the file the delegates' backend names are spelt."""
        return {delegate.span(0)[0] for delegate in self._plan.tables(7)}

    def _xnnpack_spans(self) -> Iterator[tuple[int, int] | None]:
        """Where each delegate starts, and its size. None where it is for another backend."""
        container = self._container
        for delegate in self._plan.tables(7):
            in_segment, index = delegate.table(1).scalar(0, "b"), delegate.table(1).scalar(1, "I")
            span = container.segments[index] if in_segment else container.root.tables(3)[index].span(0)
            yield span if delegate.string(0) == xnnpack.BACKEND else None

    def _calls(self) -> Iterator[tuple[str, list[int], list[int]]]:
        """Each call's operator (empty for a delegate), the values that it reads and those that it writes."""
        graphs = self.graphs()
        for instruction in (each for chain in self._plan.tables(5) for each in chain.tables(2)):
            kind, call = instruction.scalar(0, "B"), instruction.table(1)
            if kind == _KERNEL_CALL:
                *arguments, result = call.scalars(1, "i")
                writes = self._unlisted([result])
                # `out` is an argument too, but an operator that works in place does read its first.
                reads = self._unlisted(arguments[:1]) + [at for at in self._unlisted(arguments[1:]) if at not in writes]
                yield self.operators[call.scalar(0, "i")], reads, writes
            elif kind == _DELEGATE_CALL:
                arguments, graph = list(call.scalars(1, "i")), graphs[call.scalar(0, "i")]
                outputs = xnnpack.count_outputs(graph) if graph else 1
                yield "", arguments[:-outputs], arguments[-outputs:]

    def _unlisted(self, indices: list[int]) -> list[int]:
        """The indices, with each list of tensors replaced by its members."""
        flat: list[int] = []
        for index in indices:
            value = self._values[index]
            flat += value.table(1).scalars(0, "i") if value.scalar(0, "B") in _TENSOR_LISTS else [index]
        return [index for index in flat if index >= 0]

    def _planned(self, index: int) -> tuple[Place, TensorSpec] | None:
        value = self._values[index]
        allocation = value.table(1).optional(6) if value.scalar(0, "B") == _TENSOR else None
        if not allocation:
            return None
        memory_id, low, high = (allocation.scalar(slot, "I") for slot in range(3))
        return Place(memory_id - 1, high << 32 | low), _tensor_spec(value.table(1))

    def _spec(self, index: int) -> TensorSpec | None:
        value = self._values[index]
        return _tensor_spec(value.table(1)) if value.scalar(0, "B") == _TENSOR else None

    def _constant(self, value: Table) -> tuple:
        kind = value.scalar(0, "B")
        if kind in _SCALARS:
            return ({"?": bool, "d": float, "q": int}[_SCALARS[kind]](value.table(1).scalar(0, _SCALARS[kind])),)
        if kind == _STRING:
            return (value.table(1).string(0),)
        if kind != _TENSOR or not (index := value.table(1).scalar(5, "I")):
            return ()
        root, tensor = self._container.root, value.table(1)
        if len(inline := root.tables(2)):  # old files keep constants inside the flatbuffer
            start, _ = inline[index].span(0)
        else:
            start = self._container.segments[root.table(5).scalar(0, "I")][0] + root.table(5).scalars(1, "Q")[index]
        _, code = DTYPES[tensor.scalar(0, "b")]
        return struct.unpack_from(f"<{math.prod(tensor.scalars(2, 'i'))}{code}", self._container.data, start)


def _tensor_spec(tensor: Table) -> TensorSpec:
    code, shape = tensor.scalar(0, "b"), tensor.scalars(2, "i")
    if min(shape, default=0) < 0:
        raise ValueError(shape)
    dtype = DTYPES[code][0] if code in DTYPES else f"type {code}"
    return TensorSpec(dtype, shape, dynamic=tensor.scalar(8, "b") != 0, initialised=tensor.scalar(5, "I") != 0)
