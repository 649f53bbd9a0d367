"""One method of a .pte: a table of values and a straight list of instructions. A value is its index."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from runner.exporter.container import OVERREAD, round_up
from runner.exporter.flatbuffer import Table

SCRATCH, CACHES = 1, 2  # planned buffers; the caches have their own so that two methods can share it
ITEM_BYTES = {"FLOAT": 4, "LONG": 8, "BOOL": 1, "CHAR": 1, "DOUBLE": 8}
SCALARS = {
    bool: ("Bool", "bool_val"),
    int: ("Int", "int_val"),
    float: ("Double", "double_val"),
    str: ("String", "string_val"),
}


class Constant(NamedTuple):
    """A tensor in the file's constant segment."""

    buffer: int
    shape: tuple[int, ...]
    dtype: str


class Plan:
    def __init__(self, name: str) -> None:
        self._name = name
        self._values: list[tuple[str, Table]] = []
        self._constants: dict[Constant, int] = {}
        self._operators: dict[str, int] = {}
        self._delegates: list[Table] = []
        self._instructions: list[Table] = []
        self._buffer_sizes = [0, 0, 0]

    def _add(self, kind: str, table: Table) -> int:
        self._values.append((kind, table))
        return len(self._values) - 1

    def scalar(self, value: Any) -> int:
        if value is None:
            return self._add("Null", {})
        kind, field = SCALARS[type(value)]
        return self._add(kind, {field: value})

    def _tensor(self, shape: Sequence[int], dtype: str, **fields: Any) -> int:
        return self._add("Tensor", {"scalar_type": dtype, "sizes": shape, "dim_order": range(len(shape))} | fields)

    def tensor(self, shape: Sequence[int], dtype: str = "FLOAT", *, dynamic: bool = True, buffer: int = SCRATCH) -> int:
        """A tensor with a place of its own in planned memory. A dynamic one is declared at its largest."""
        high, low = divmod(self._buffer_sizes[buffer], 2**32)
        self._buffer_sizes[buffer] += round_up(math.prod(shape) * ITEM_BYTES[dtype] + OVERREAD)
        place = {"memory_id": buffer, "memory_offset_low": low, "memory_offset_high": high}
        return self._tensor(
            shape, dtype, allocation_info=place, shape_dynamism="DYNAMIC_BOUND" if dynamic else "STATIC"
        )

    def constant(self, constant: Constant) -> int:
        if constant not in self._constants:
            self._constants[constant] = self._tensor(constant.shape, constant.dtype, data_buffer_idx=constant.buffer)
        return self._constants[constant]

    def shape(self, value: int) -> list[int]:
        return list(self._values[value][1]["sizes"])

    def dtype(self, value: int) -> str:
        return self._values[value][1]["scalar_type"]

    def call(self, operator: str, *args: int, outs: int = 1) -> int:
        """Call a kernel with all of its arguments. The last `outs` receive the result, which is returned."""
        if operator.endswith("out"):  # `out` is listed as an argument and again as the result
            args += (args[-1] if outs == 1 else self._add("TensorList", {"items": args[-outs:]}),)
        index = self._operators.setdefault(operator, len(self._operators))
        self._instructions.append({"instr_args": ("KernelCall", {"op_index": index, "args": args})})
        return args[-1]

    def delegate(self, segment: int, args: list[int]) -> None:
        call = {"delegate_index": len(self._delegates), "args": args}
        self._instructions.append({"instr_args": ("DelegateCall", call)})
        blob = {"location": "SEGMENT", "index": segment}
        self._delegates.append({"id": "XnnpackBackend", "processed": blob, "compile_specs": []})

    def finish(self, inputs: list[int], outputs: list[int]) -> Table:
        operators = (operator.partition(".") for operator in self._operators)
        return {
            "name": self._name,
            "container_meta_type": {"encoded_inp_str": "", "encoded_out_str": ""},
            "values": [{"val": value} for value in self._values],
            "inputs": inputs,
            "outputs": outputs,
            "chains": [{"inputs": inputs, "outputs": outputs, "instructions": self._instructions}],
            "operators": [{"name": name, "overload": overload} for name, _, overload in operators],
            "delegates": self._delegates,
            "non_const_buffer_sizes": self._buffer_sizes if self._instructions else [0],
        }


def metadata_plan(name: str, value: Any) -> Table:
    """A method that only returns a constant. A list becomes one output for each item."""
    plan = Plan(name)
    return plan.finish([], [plan.scalar(item) for item in (value if isinstance(value, list) else [value])])
