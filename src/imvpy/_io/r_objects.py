"""Access the objects in rdata's parse tree.

rdata's own conversion fails for an entire file if one column or attribute is unusual, merges
columns that have the same name, and returns the storage of a class that it does not know.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
lazy import rdata

lazy from imvpy._io.r_parser import parse_rds_file

if TYPE_CHECKING:
    from rdata.parser import RObject, RObjectInfo

# The result of R's typeof() for each of rdata's type names. Other types are not vectors.
_STORAGE_TYPES = {
    "LGL": "logical",
    "INT": "integer",
    "REAL": "double",
    "CPLX": "complex",
    "STR": "character",
    "VEC": "list",
}
# The bits of a string's general-purpose field that declare UTF-8, Latin-1, ASCII and raw bytes.
_ENCODING_BITS = {1 << 3: "utf-8", 1 << 2: "latin-1", 1 << 6: "ascii", 1 << 1: "ascii"}
_ENCODING_MASK = sum(_ENCODING_BITS)


def parse_rds(path: Path, encoding: str | None) -> RValue:
    """Parse an .rds file. `encoding` overrides the default encoding that the file declares."""
    constructors = {**rdata.parser.DEFAULT_ALTREP_MAP, b"deferred_string": _expand_deferred_string}
    parsed = parse_rds_file(path, constructors)
    return RValue(parsed.object, encoding or parsed.extra.encoding)


def _expand_deferred_string(state: RObject) -> tuple[RObjectInfo, list[RObject]]:
    """Expand as.character(x), which R saves as the numbers `x`. rdata formats NA as a number."""
    numbers, scipen = state.value
    floats = np.ma.filled(numbers.value.astype(np.float64), np.nan)
    expand_state = rdata.parser.DEFAULT_ALTREP_MAP[b"deferred_string"]
    info, strings = expand_state(replace(state, value=(replace(numbers, value=floats), scipen)))
    for index in np.flatnonzero(np.isnan(floats)):
        strings[index].value = None
    return info, strings


@dataclass(frozen=True)
class RValue:
    """An R object. `encoding` applies to the strings that do not declare theirs."""

    node: RObject
    encoding: str | None

    @property
    def storage_type(self) -> str:
        """The type of a vector as R's typeof() gives it, or rdata's name for any other type."""
        type_name = self.node.info.type.name
        return _STORAGE_TYPES.get(type_name, type_name)

    @cached_property
    def attributes(self) -> dict[str, RValue]:
        """The object's attributes by name."""
        attributes = {}
        pair = self.node.attributes
        while pair is not None and pair.tag is not None:
            # A symbol is stored once, and is a reference after that.
            symbol = pair.tag.referenced_object or pair.tag
            value, pair = pair.value
            attributes[symbol.value.value.decode(errors="replace")] = RValue(value, self.encoding)
        return attributes

    def get_strings(self, attribute_name: str) -> list[str]:
        """Return a character attribute, with "" for NA. The list is empty if it is absent."""
        if attribute_name not in self.attributes:
            return []
        return list(self.attributes[attribute_name].convert_storage().fillna(""))

    def list_elements(self) -> list[RValue]:
        """Return the elements of a list."""
        return [RValue(element, self.encoding) for element in self.node.value]

    def convert_storage(self) -> pd.Series:
        """Convert a logical, integer, double or character vector, ignoring its attributes."""
        values = self.node.value
        if self.storage_type == "character":
            return self._decode_strings(values)
        if self.storage_type == "double":
            return pd.Series(values, dtype=np.float64)
        dtype = "boolean" if self.storage_type == "logical" else "Int32"
        return pd.Series(np.ma.getdata(values), dtype=dtype).mask(np.ma.getmaskarray(values))

    def _decode_strings(self, elements: list[RObject]) -> pd.Series:
        """Decode each distinct object once."""
        codes, _ = pd.factorize(np.fromiter(map(id, elements), np.uintp, len(elements)))
        example_indices = np.empty(codes.max(initial=-1) + 1, np.intp)
        example_indices[codes] = np.arange(len(codes))
        strings = [self._decode_string(elements[index]) for index in example_indices.tolist()]
        return pd.Series(pd.array(strings, dtype="string").take(codes))

    def _decode_string(self, element: RObject) -> str | None:
        value: bytes | None = element.value
        if value is None:
            return None
        encoding = _ENCODING_BITS.get(element.info.gp & _ENCODING_MASK, self.encoding or "ascii")
        try:
            return value.decode(encoding)
        except UnicodeDecodeError:
            raise UnicodeError(
                f"the undecodable string {value!r}, which may need --encoding"
            ) from None
