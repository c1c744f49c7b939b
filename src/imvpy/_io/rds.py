"""Read the data frames that R's saveRDS writes, converting each column according to its class."""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from imvpy._io.header import make_column_names
from imvpy._io.r_objects import RValue, parse_rds
from imvpy._io.table import NUMERIC_KINDS, FileTable, ReadOptions, ValueLabels
from imvpy._io.timestamps import DAY, SECOND, TimeScale
from imvpy._io.unsupported_types import make_placeholder_column
from imvpy._io.value_labels import make_labelled_table
from imvpy._validation.errors import InputError, import_optional

_SCALAR_STORAGE_TYPES = {"logical", "integer", "double", "character"}
# Classes that do not change the meaning of the stored values.
_TRANSPARENT_CLASSES = {
    *_SCALAR_STORAGE_TYPES,
    "numeric",
    "matrix",
    "array",
    "table",
    "ts",
    "AsIs",
    "noquote",
    "glue",
    "labelled",
    "vctrs_vctr",
    "hardhat_case_weights",
    "hardhat_frequency_weights",
    "hardhat_importance_weights",
    "ITime",
}
_INTEGER64_NA = np.iinfo(np.int64).min


def open_rds(path: Path, name: str, options: ReadOptions) -> FileTable:
    """Load an .rds file that contains a data frame."""
    import_optional("rdata", "files", name)
    # rdata warns about each string whose encoding is unknown or wrong.
    with warnings.catch_warnings(action="ignore"):
        data_frame = parse_rds(path, options.encoding)
        if "data.frame" not in data_frame.get_strings("class"):
            raise InputError(
                name, "it contains no data frame. Save one with saveRDS(as.data.frame(x))."
            )
        frame, value_labels = _convert_data_frame(data_frame)

    is_string_by_variable = {
        variable: frame[variable].dtype.kind not in NUMERIC_KINDS for variable in frame
    }
    return make_labelled_table(
        name,
        options,
        is_string_by_variable=is_string_by_variable,
        value_labels=value_labels,
        load_variables=lambda variables: frame[variables],
    )


def _convert_data_frame(data_frame: RValue) -> tuple[pd.DataFrame, dict[str, ValueLabels]]:
    """Return the columns under unique names, and the value labels of those that have any."""
    row_count = _count_rows(data_frame)
    names = make_column_names(data_frame.get_strings("names"))
    columns = {}
    value_labels = {}
    for name, vector in zip(names, data_frame.list_elements(), strict=True):
        convert_vector = _select_converter(vector, row_count)
        if convert_vector is None:
            columns[name] = make_placeholder_column(_describe_type(vector), row_count)
            continue
        try:
            columns[name] = convert_vector(vector)
            if "haven_labelled" in vector.get_strings("class"):
                value_labels[name] = _get_value_labels(vector)
        except (OverflowError, UnicodeError) as error:
            type_name = f"{_describe_type(vector)} with {error}"
            columns[name] = make_placeholder_column(type_name, row_count)
    return pd.DataFrame(columns), value_labels


def _count_rows(data_frame: RValue) -> int:
    row_names = data_frame.attributes["row.names"].node.value
    # R stores the row names 1:n as c(NA, -n) or c(NA, n).
    if np.ma.is_masked(row_names):
        return abs(int(row_names[1]))
    return len(row_names)


def _select_converter(vector: RValue, row_count: int) -> Callable[[RValue], pd.Series] | None:
    """Return the converter of the most specific class that has one, or None if there is none."""
    # The length admits a matrix with one column, such as the result of scale().
    if vector.storage_type not in _SCALAR_STORAGE_TYPES or len(vector.node.value) != row_count:
        return None
    classes = vector.get_strings("class")
    for class_name in classes:
        if class_name in _CONVERTERS_BY_CLASS:
            return _CONVERTERS_BY_CLASS[class_name]
    if _TRANSPARENT_CLASSES.issuperset(classes):
        return RValue.convert_storage
    return None


def _describe_type(vector: RValue) -> str:
    implicit_class = "matrix" if "dim" in vector.attributes else vector.storage_type
    return f"R class {'/'.join(vector.get_strings('class')) or implicit_class}"


def _convert_factor(vector: RValue) -> pd.Series:
    levels = vector.attributes["levels"].convert_storage()
    # addNA() makes NA a level, whose code here is -1.
    level_codes, categories = levels.factorize()
    level_numbers = vector.convert_storage().to_numpy(np.intp, na_value=0)
    codes = np.append(-1, level_codes)[level_numbers]
    is_ordered = "ordered" in vector.get_strings("class")
    return pd.Series(pd.Categorical.from_codes(codes, categories.tolist(), ordered=is_ordered))


def _convert_timestamps(vector: RValue, time_scale: TimeScale) -> pd.Series:
    offsets = vector.convert_storage().to_numpy(np.float64, na_value=np.nan)
    return pd.Series(time_scale.convert_offsets(offsets))


def _convert_integer64(vector: RValue) -> pd.Series:
    """Convert a bit64 vector, which stores the bits of each integer in a double."""
    integers = np.asarray(vector.node.value, np.float64).view(np.int64)
    return pd.Series(pd.arrays.IntegerArray(integers, integers == _INTEGER64_NA))


def _convert_labelled_spss(vector: RValue) -> pd.Series:
    """Convert the codes, of which those that SPSS declares as user-missing become missing."""
    codes = vector.convert_storage()
    if "na_values" in vector.attributes:
        codes = codes.mask(codes.isin(vector.attributes["na_values"].convert_storage()))
    if "na_range" in vector.attributes:
        lower, upper = vector.attributes["na_range"].convert_storage()
        codes = codes.mask(codes.between(lower, upper).fillna(False))
    return codes


def _get_value_labels(vector: RValue) -> ValueLabels:
    """Return haven's labels, except those of tagged missing values such as Stata's .a."""
    labelled_codes = vector.attributes.get("labels")
    if labelled_codes is None:
        return {}
    codes = labelled_codes.convert_storage().tolist()
    labels = labelled_codes.get_strings("names")
    return {code: label for code, label in zip(codes, labels, strict=True) if pd.notna(code)}


_CONVERTERS_BY_CLASS: dict[str, Callable[[RValue], pd.Series]] = {
    "factor": _convert_factor,
    "Date": partial(_convert_timestamps, time_scale=TimeScale("1970-01-01", DAY)),
    "POSIXct": partial(_convert_timestamps, time_scale=TimeScale("1970-01-01", SECOND)),
    # A number of the vector's own units, as write.csv gives it.
    "difftime": RValue.convert_storage,
    "integer64": _convert_integer64,
    "haven_labelled": RValue.convert_storage,
    "haven_labelled_spss": _convert_labelled_spss,
}
