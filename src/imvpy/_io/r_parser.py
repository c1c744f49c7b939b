"""Parse an .rds file with rdata, reading its character vectors in bulk.

rdata parses each string as a general object, which takes some twenty times as long.
"""

import bz2
import gzip
import lzma
import struct
from functools import cache
from pathlib import Path

from rdata.parser import RData, RObject, RObjectType, parse_data
from rdata.parser._parser import AltRepConstructorMap, parse_r_object_info
from rdata.parser._xdr import ParserXDR

_DECOMPRESSORS = {
    b"\x1f\x8b": gzip.decompress,
    b"BZh": bz2.decompress,
    b"\xfd7zXZ": lzma.decompress,
}
_XDR_MAGIC = b"X\n"
# A string's flags, whose last byte is its type, and its length, which is -1 for NA.
_STRING_HEADER = struct.Struct(">ii")


def parse_rds_file(path: Path, constructors: AltRepConstructorMap) -> RData:
    """Return the parse tree, in which the equal strings of a vector may be one object."""
    data = path.read_bytes()
    for magic, decompress in _DECOMPRESSORS.items():
        if data.startswith(magic):
            data = decompress(data)
    if not data.startswith(_XDR_MAGIC):
        return parse_data(data, altrep_constructor_dict=constructors, extension=".rds")
    parser = _BulkStringParser(data, constructors)
    parsed = parser.parse_all()
    parser.check_complete()
    return parsed


class _StringObjects(dict[bytes, RObject]):
    """The parsed form of each serialised string, including its header."""

    def __missing__(self, serialized: bytes) -> RObject:
        flags, length = _STRING_HEADER.unpack_from(serialized)
        value = None if length < 0 else serialized[_STRING_HEADER.size :]
        self[serialized] = parsed = RObject(_parse_flags(flags), value, attributes=None)
        return parsed


_parse_flags = cache(parse_r_object_info)


class _BulkStringParser(ParserXDR):
    def __init__(self, data: bytes, constructors: AltRepConstructorMap) -> None:
        super().__init__(memoryview(data), expand_altrep=True, altrep_constructor_dict=constructors)
        self.file.seek(len(_XDR_MAGIC))
        self._data = data

    def _parse_vector_value(
        self,
        reference_list: list[RObject] | None,
        bytecode_rep_list: list[RObject | None] | None = None,
    ) -> list[RObject]:
        data = self._data
        start = self.file.tell()
        n_elements = self.parse_int()
        offset = self.file.tell()
        if n_elements <= 0 or data[offset + 3] != RObjectType.CHAR.value:
            self.file.seek(start)
            return super()._parse_vector_value(reference_list, bytecode_rep_list)
        objects = _StringObjects()
        elements = []
        read_header = _STRING_HEADER.unpack_from
        header_size = _STRING_HEADER.size
        for _ in range(n_elements):
            _, length = read_header(data, offset)
            stop = offset + header_size + (length if length > 0 else 0)
            elements.append(objects[data[offset:stop]])
            offset = stop
        self.file.seek(offset)
        return elements
