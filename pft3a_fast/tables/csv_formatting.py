"""Converts any Arrow column to one that CSV can hold."""

import json
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

_FORMULA_PATTERN = r"^(\s*[=@]|\s*[-+]\s*\S|[\t\r\n])"
_SIGNED_NUMBER_PATTERN = r"^\s*[-+][\d.,]+([eE][-+]?\d+)?%?\s*$"
_BINARY_TYPES = (pa.binary(), pa.large_binary(), pa.binary_view())


def format_column(column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Return numbers unchanged, and other types as text in which formulas are escaped."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return column
    return _escape_formulas(_convert_to_text(column))


def _convert_to_text(column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    if pa.types.is_fixed_size_binary(column.type):
        format_value = _format_hexadecimal
    elif _requires_python_formatting(column.type):
        format_value = _format_value
    else:
        return column.cast(pa.string())
    return pa.array([None if value is None else format_value(value) for value in column.to_pylist()], pa.string())


def _requires_python_formatting(data_type: pa.DataType) -> bool:
    """Arrow's cast rejects these types, or drops their meaning: it writes a duration as a count without its unit."""
    is_extension = isinstance(data_type, pa.BaseExtensionType)  # such as UUID
    return (
        is_extension or data_type in _BINARY_TYPES or pa.types.is_nested(data_type) or pa.types.is_duration(data_type)
    )


def _format_value(value: Any) -> str:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=_format_value)
    if isinstance(value, bytes):  # some writers store text without Parquet's string annotation
        text = value.decode("utf-8", "surrogateescape")
        return text if text.isprintable() else _format_hexadecimal(value)
    return str(value)


def _format_hexadecimal(value: bytes) -> str:
    return f"0x{value.hex()}"


def _escape_formulas(texts: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Prefix an apostrophe to each text that a spreadsheet would evaluate."""
    is_signed_number = pc.match_substring_regex(texts, _SIGNED_NUMBER_PATTERN)
    is_formula = pc.and_not(pc.match_substring_regex(texts, _FORMULA_PATTERN), is_signed_number)
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", texts, ""), texts)
