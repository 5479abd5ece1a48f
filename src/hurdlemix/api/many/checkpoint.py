"""The results file of `fit_many`, in JSON Lines: a header, then one record for each fitted outcome.

docs/saved-format.md describes it. Records are appended as they arrive, so a killed run loses at most its last line.
"""

import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from hurdlemix.api.fit import NOTE_KINDS
from hurdlemix.api.many.records import PackedTable, Record, TableSchema, compute_digest, pack_table, unpack_tables
from hurdlemix.api.saved.file import DECODING_ERRORS, compute_checksum
from hurdlemix.api.saved.fingerprint import compute_fingerprint, find_table_difference
from hurdlemix.api.saved.values import Json, encode_float, map_values
from hurdlemix.design import Design, Options, describe_options
from hurdlemix.errors import DataError, FitWarning
from hurdlemix.runtime.files import PathArgument, resolve_path, write_atomically

FILE_NAME = "results.jsonl"
FORMAT = "hurdlemix results"
FORMAT_VERSION = 2


@contextmanager
def open_checkpoint(
    output_directory: PathArgument | None, design: Design
) -> Iterator[tuple[dict[str, Record], Callable[[str, Record], Any]]]:
    """Yield the latest stored record of each outcome, and a function that appends a record."""
    if output_directory is None:
        yield {}, lambda name, record: None
        return
    directory = resolve_path(output_directory)
    if directory.exists() and not directory.is_dir():
        raise ValueError(f"folder='{output_directory}' is a file: give a directory.")
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / FILE_NAME
    records, is_appendable = _read_records(path, design) if path.exists() and path.stat().st_size else ({}, False)
    if not is_appendable:
        lines = [_format_line(_make_header(design)), *(_format_record(*item) for item in records.items())]
        write_atomically(path, b"".join(lines))
    with path.open("ab") as file:

        def append_record(name: str, record: Record) -> None:
            file.write(_format_record(name, record))
            file.flush()

        yield records, append_record


def _read_records(path: Path, design: Design) -> tuple[dict[str, Record], bool]:
    """Return the intact records, and whether the file is complete and in the current format."""
    records: dict[str, Record] = {}
    schemas: dict[TableSchema, TableSchema] = {}
    damaged_count = 0
    with path.open("rb") as file:
        line = file.readline()
        header = _read_header(path, line, design)
        is_current = is_appendable = "format" in header
        for line in file:
            if not line.strip():
                continue
            try:
                name, record = _parse_record(line) if is_current else _parse_format_1_record(line, header)
            except DECODING_ERRORS:
                is_appendable = False
                damaged_count += line.endswith(b"\n")  # an unterminated last line is an ordinary interruption
                continue
            # Format 1 fitted an outcome with missing values on the levels and knots of all rows.
            if is_current or record.nobs == design.nobs:
                records[name] = record.intern_schemas(schemas)
    if damaged_count:
        message = f"'{path}' has {damaged_count:,} damaged records, which were discarded: their outcomes are refitted."
        warnings.warn(message, FitWarning, stacklevel=5)
    return records, is_appendable and line.endswith(b"\n")


def _make_header(design: Design) -> Json:
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        **_describe_model(design),
        "data": compute_fingerprint(design),
    }


def _describe_model(design: Design) -> Json:
    spec = design.spec
    couplings = {name: factor.coupling for name, factor in spec.factors.items()}
    couplings |= {name: term.coupling for name, term in spec.structured.items()}
    options = describe_options(spec.options) | {"coupling": couplings}
    return {"options": options, "columns": {name: list(part.columns) for name, part in spec.parts.items()}}


def _read_header(path: Path, line: bytes, design: Design) -> Json:
    """Return the header, or raise `DataError` if it describes anything but `design`."""
    model = _describe_model(design)
    try:
        header = json.loads(line)
        options = asdict(Options(design.spec.options.formula)) | header["options"]  # defaults for later options
        if header.get("format_version", 1) > FORMAT_VERSION:
            cause = "a newer version of hurdlemix"
        elif options != model["options"]:
            cause = "another model"
        elif difference := _find_predictor_difference(header, design):
            cause = f"other predictors ({difference})"
        elif header["columns"] != model["columns"]:
            cause = "another coding of the predictors"
        else:
            return header
    except DECODING_ERRORS as error:
        raise DataError(f"'{path}' is damaged or is not a results file: choose a new folder.") from error
    raise DataError(f"'{path}' holds results for {cause}: choose a new folder.")


def _find_predictor_difference(header: Json, design: Design) -> str | None:
    if "format" in header:
        return find_table_difference(design, header["data"])
    format_1_digest = compute_digest(
        design.row_indices, *(design.frame[name].to_numpy() for name in sorted(design.columns))
    )
    return None if header["data"] == format_1_digest else "their values differ"


def _format_line(node: Json) -> bytes:
    return json.dumps(node, allow_nan=False).encode() + b"\n"


def _encode_number(value: float) -> float | str | None:
    """Return null for NaN and a string for an infinity."""
    return None if np.isnan(value) else value if isinstance(value, int) else encode_float(value)


def _decode_number(node: float | str | None) -> float:
    return np.nan if node is None else float(node) if isinstance(node, str) else node


def _format_record(name: str, record: Record) -> bytes:
    node = {
        "outcome": name,
        "outcome_digest": record.digest,
        "hurdlemix": record.version,
        "status": record.status,
        "message": record.message,
        "problems": record.problems,
        "warning_kinds": list(record.warning_kinds),
        "loglik": _encode_number(record.loglik),
        "aic": _encode_number(record.aic),
        "n_params": _encode_number(record.n_params),
        "nobs": _encode_number(record.nobs),
        "effects": list(record.effects),
        "tables": map_values(_encode_table, record.tables),
    }
    return _format_line(node | {"sha256": compute_checksum(node)})


def _parse_record(line: bytes) -> tuple[str, Record]:
    node = json.loads(line)
    if node.pop("sha256") != compute_checksum(node):
        raise ValueError("The checksum does not match.")
    return node["outcome"], Record(
        digest=node["outcome_digest"],
        status=node["status"],
        message=node["message"],
        problems=node["problems"],
        warning_kinds=tuple(node["warning_kinds"]),
        loglik=_decode_number(node["loglik"]),
        aic=_decode_number(node["aic"]),
        n_params=_decode_number(node["n_params"]),
        nobs=_decode_number(node["nobs"]),
        tables=map_values(_decode_table, node["tables"]),
        effects=tuple(node["effects"]),
        version=node["hurdlemix"],
    )


def _encode_table(table: PackedTable) -> Json:
    dtypes = {name: dtype for name, dtype in table.schema if isinstance(dtype, str)}
    columns = {
        name: list(map(_encode_number, values.tolist())) if name in dtypes else values
        for name, values in unpack_tables([table]).items()
    }
    return {"dtypes": dtypes, "columns": columns}


def _decode_table(node: Json) -> PackedTable:
    dtypes = node["dtypes"]
    return pack_table({name: np.array(values, dtypes.get(name, object)) for name, values in node["columns"].items()})


def _parse_format_1_record(line: bytes, header: Json) -> tuple[str, Record]:
    name, node = json.loads(line)
    tables = {
        table_name: PackedTable(
            tuple((column, item if isinstance(item, str) else tuple(item)) for column, item in schema),
            np.array(numbers, float),
        )
        for table_name, (schema, numbers) in node["tables"].items()
    }
    return name, Record(
        digest=node["digest"],
        status=node["status"],
        message=node["message"],
        problems=node["problems"],
        warning_kinds=tuple(kind for kind in node["problems"].split(", ") if kind and kind not in NOTE_KINDS),
        loglik=node["loglik"],
        aic=2 * node["n_params"] - 2 * node["loglik"],
        n_params=node["n_params"],
        nobs=node["nobs"],
        tables=tables,
        version=f"{header['hurdlemix']} (format 1)",
    )
