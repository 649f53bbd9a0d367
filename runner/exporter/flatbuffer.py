"""Write a flatbuffer from nested dicts, laid out by a schema that the executorch wheel ships.

A table is a dict, a vector a list, an enum its member's name, and a union a (member, table) pair.
"""

import functools
import re
from pathlib import Path
from typing import Any, NamedTuple

import flatbuffers
import numpy as np
from flatbuffers import number_types

from runner.errors import ModelError
from runner.installation import EXECUTORCH_VERSION, executorch_folder

Table = dict[str, Any]

SCALARS = {
    "bool": number_types.BoolFlags,
    "byte": number_types.Int8Flags,
    "ubyte": number_types.Uint8Flags,
    "short": number_types.Int16Flags,
    "int": number_types.Int32Flags,
    "uint": number_types.Uint32Flags,
    "uint32": number_types.Uint32Flags,
    "long": number_types.Int64Flags,
    "int64": number_types.Int64Flags,
    "uint64": number_types.Uint64Flags,
    "float": number_types.Float32Flags,
    "double": number_types.Float64Flags,
}


class Field(NamedTuple):
    slot: int
    type: str


class Schema:
    """The tables, enums and unions of one .fbs file. Every default in the two that we write is zero."""

    def __init__(self, path: Path) -> None:
        text = _source(path)
        self.root = re.findall(r"root_type (\w+)", text)[0]
        self.identifier = re.findall(r'file_identifier "(\w+)"', text)[0].encode()
        self.enums = {
            name: (base, {member: int(number) for member, number in re.findall(r"(\w+)\s*=\s*(\d+)", body)})
            for name, base, body in re.findall(r"enum (\w+)\s*:\s*(\w+)\s*{(.*?)}", text, re.S)
        }
        self.unions = {
            name: {
                member: (tag, table or member)
                for tag, (member, table) in enumerate(re.findall(r"(\w+)(?:\s*:\s*(\w+))?", body), 1)
            }
            for name, body in re.findall(r"union (\w+)\s*{(.*?)}", text, re.S)
        }
        self.tables = {name: self._fields(body) for name, body in re.findall(r"table (\w+)\s*{(.*?)}", text, re.S)}

    def _fields(self, body: str) -> dict[str, Field]:
        fields, slot = {}, -1
        for name, kind in re.findall(r"(\w+)\s*:\s*(\[?\w+\]?)[^;]*;", body):
            slot += 2 if kind in self.unions else 1  # a union's tag takes the slot before its value
            fields[name] = Field(slot, kind)
        return fields

    def enum(self, name: str, member: str) -> int:
        return self.enums[name][1][member]

    def serialize(self, root: Table) -> bytes:
        builder = flatbuffers.Builder()
        builder.Finish(self._table(builder, self.root, root), self.identifier)
        return bytes(builder.Output())

    def _table(self, builder: flatbuffers.Builder, name: str, table: Table) -> int:
        scalars, offsets = [], []
        for key, value in table.items():
            slot, kind = self.tables[name][key]
            if kind in SCALARS:
                scalars.append((SCALARS[kind], slot, value))
            elif kind in self.enums:
                scalars.append((SCALARS[self.enums[kind][0]], slot, self.enum(kind, value)))
            elif kind in self.unions:
                tag, member = self.unions[kind][value[0]]
                scalars.append((number_types.Uint8Flags, slot - 1, tag))
                offsets.append((slot, self._table(builder, member, value[1])))
            else:
                offsets.append((slot, self._object(builder, kind, value)))
        builder.StartObject(max((field.slot + 1 for field in self.tables[name].values()), default=0))
        for slot, offset in offsets:
            builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
        for flags, slot, value in scalars:
            builder.PrependSlot(flags, slot, value, 0)
        return builder.EndObject()

    def _object(self, builder: flatbuffers.Builder, kind: str, value: Any) -> int:
        if kind == "string":
            return builder.CreateSharedString(value)
        if kind in self.tables:
            return self._table(builder, kind, value)
        item = kind.strip("[]")
        if item in SCALARS:
            return builder.CreateNumpyVector(np.array(value, SCALARS[item].name))
        offsets = [self._table(builder, item, table) for table in value]
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()


def _source(path: Path) -> str:
    text = re.sub(r"//.*", "", path.read_text(encoding="utf-8"))
    return re.sub(r'include "(.+)";', lambda match: _source(path.with_name(match[1])), text)


def _from_wheel(name: str) -> Schema:
    if (folder := executorch_folder()) is None:
        raise ModelError(f"Exporting needs the schemas of executorch {EXECUTORCH_VERSION}. Install that version.")
    return Schema(folder / name)


@functools.cache
def program_schema() -> Schema:
    return _from_wheel("schema/program.fbs")


@functools.cache
def xnnpack_schema() -> Schema:
    return _from_wheel("backends/xnnpack/serialization/schema.fbs")
