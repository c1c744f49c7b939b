"""Read Stata, SPSS and SAS files with pyreadstat."""

import re
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from imvpy._io.table import FileTable, ReadOptions
from imvpy._io.timestamps import DAY, MILLISECOND, SECOND, TimeScale
from imvpy._io.value_labels import make_labelled_table
from imvpy._validation.errors import InputError, format_value, import_optional

READSTAT_FUNCTION_NAMES = {
    ".dta": "read_dta",
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
}

# The scale of the timestamps that each pattern of display formats denotes. A variable with any other
# format, including a time or a duration, is the number that is stored.
_STATA_TIME_SCALES = {
    r"%-?t?d.*": TimeScale("1960-01-01", DAY),
    r"%-?t[cC].*": TimeScale("1960-01-01", MILLISECOND),
}
_SPSS_TIME_SCALES = {
    r"([AEJS]?DATE|QYR|MOYR|WKYR|DATETIME|YMDHMS)[\d.]*": TimeScale("1582-10-14", SECOND),
}
_SAS_TIME_SCALES = {
    r"(DATE|WEEKDAT[EX]|WORDDAT[EX]|MONYY|(DDMMYY|MMDDYY|YYMMDD)[BCDNPS]?|(IS|[BE])8601DA)[\d.]*": (
        TimeScale("1960-01-01", DAY)
    ),
    r"(DATETIME|DATEAMPM|MDYAMPM|DTDATE|(IS|[BE])8601D[NTZ])[\d.]*": TimeScale(
        "1960-01-01", SECOND
    ),
}
_TIME_SCALES_BY_FUNCTION = {
    "read_dta": _STATA_TIME_SCALES,
    "read_sav": _SPSS_TIME_SCALES,
    "read_sas7bdat": _SAS_TIME_SCALES,
    "read_xport": _SAS_TIME_SCALES,
}


def open_readstat(path: Path, name: str, options: ReadOptions) -> FileTable:
    """Open a Stata, SPSS or SAS file. Only its metadata is read until columns are requested."""
    pyreadstat = import_optional("pyreadstat", "files", name)
    function_name = READSTAT_FUNCTION_NAMES[path.suffix.lower()]
    # pyreadstat's conversion reduces a duration to a time of day, so that 25 hours is 1 hour.
    read_file = partial(
        getattr(pyreadstat, function_name),
        str(path),
        encoding=options.encoding,
        disable_datetime_conversion=True,
    )
    _, metadata = read_file(metadataonly=True)

    value_labels = metadata.variable_value_labels
    catalog_path = _find_sas_catalog(path)
    if catalog_path is not None:
        _, catalog = pyreadstat.read_sas7bcat(str(catalog_path))
        value_labels = {
            variable: catalog.value_labels[format_name]
            for variable, format_name in metadata.variable_to_label.items()
            if format_name in catalog.value_labels
        }
        options.log_message(f"Read the value labels of {name} from {catalog_path.name}.")

    is_string_by_variable = {
        variable: metadata.readstat_variable_types[variable] == "string"
        for variable in metadata.column_names
    }

    def load_variables(variables: list[str]) -> pd.DataFrame:
        frame, _ = read_file(usecols=variables)
        for variable in variables:
            display_format = metadata.original_variable_types[variable] or ""
            time_scale = _find_time_scale(function_name, display_format)
            if time_scale is not None and not is_string_by_variable[variable]:
                frame[variable] = _convert_timestamps(frame[variable], time_scale, name)
        return frame

    return make_labelled_table(
        name,
        options,
        is_string_by_variable=is_string_by_variable,
        value_labels=value_labels,
        load_variables=load_variables,
    )


def _find_time_scale(function_name: str, display_format: str) -> TimeScale | None:
    for pattern, time_scale in _TIME_SCALES_BY_FUNCTION[function_name].items():
        if re.fullmatch(pattern, display_format, re.IGNORECASE):
            return time_scale
    return None


def _convert_timestamps(cells: pd.Series, time_scale: TimeScale, file_name: str) -> pd.Series:
    try:
        return pd.Series(time_scale.convert_offsets(cells.to_numpy(np.float64, na_value=np.nan)))
    except OverflowError as error:
        raise InputError(
            f"{file_name}, column {format_value(cells.name)}",
            f"it has a date format and {error}. Correct the value or the format.",
        ) from None


def _find_sas_catalog(path: Path) -> Path | None:
    """Return the catalog beside a SAS data file, which stores its value labels, or None."""
    if path.suffix.lower() != ".sas7bdat":
        return None
    for catalog_path in (path.with_suffix(".sas7bcat"), path.with_name("formats.sas7bcat")):
        if catalog_path.is_file():
            return catalog_path
    return None
