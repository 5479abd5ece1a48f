"""Splits delimited text into a grid of cells."""

import re
from collections import Counter, defaultdict
from itertools import dropwhile, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from hurdlemix.arrays import Ints
from hurdlemix.errors import DataError
from hurdlemix.tables.cells import CellColumn, Grid, to_mask
from hurdlemix.tables.numbers import MISSING_MARKERS, is_number

MAX_TEXT_BYTES = 2**31 - 2  # Arrow's strings have 32-bit offsets

_SEPARATORS = "\t,;| "  # in order of preference
_SAMPLE_RECORD_COUNT = 200
_BLOCK_BYTES = 1 << 22
_QUOTED_FIELD = re.compile(r'(?<![^\s,;|])"(?:[^"]++|"")*+"')
_RECORD = re.compile(rf'(?:[^\r\n"]++|{_QUOTED_FIELD.pattern}|")++')
_LETTER = re.compile(r"[^\W\deE]")  # an `e` may be an exponent


def decode_text(content: bytes, encoding: str | None) -> str:
    """Decode `content` by `encoding`, or else by its byte-order mark, as UTF-8 or as Windows-1252."""
    from bs4 import UnicodeDammit

    if encoding or not content:
        text = content.decode(encoding or "utf-8")
    else:
        text = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252", "latin-1"]).unicode_markup or ""
    if "\0" in text[:16]:
        raise DataError("it is binary, or UTF-16 without a byte-order mark; save it as UTF-8, or pass `encoding`")
    return text.removeprefix("\ufeff")


def split_text(text: str, separator: str | None, is_tsv: bool) -> Grid:
    """Split `text` at `separator`, which by default is inferred from the first records."""
    records = [match[0] for match in islice(_RECORD.finditer(text), _SAMPLE_RECORD_COUNT) if not match[0].isspace()]
    if not records:
        raise DataError("it is empty")
    unquoted_records = [_QUOTED_FIELD.sub("q", record) if '"' in record else record for record in records]
    separator = separator or _infer_separator(unquoted_records, is_tsv)
    width = _get_modal_width(unquoted_records, separator)[0]

    content = text.encode()
    columns, field_counts = _parse_records(content, separator, width, [])
    quoted_masks: list[Any] = [None] * len(columns)
    if '"' in text:
        _check_quotes(columns, separator, width)
        # If the writer quoted every field, numbers included, then quotes do not distinguish "NA" from NA.
        quotes_all_fields = all(set(record) <= {"q", separator} for record in unquoted_records[-3:])
        if not quotes_all_fields and any(f'"{marker}"' in text for marker in MISSING_MARKERS[1:]):
            nullable_columns, _ = _parse_records(content, separator, width, list(MISSING_MARKERS))
            quoted_masks = [
                to_mask(pc.and_(nullable.is_valid(), pc.is_in(column, pa.array(MISSING_MARKERS[1:]))))
                for column, nullable in zip(columns, nullable_columns, strict=True)
            ]
    cell_columns = [CellColumn(column, quoted_mask=mask) for column, mask in zip(columns, quoted_masks, strict=True)]
    return Grid(cell_columns, field_counts)


def _get_modal_width(records: list[str], separator: str) -> tuple[int, int]:
    """Return the commonest field count above 1, and how many records have it. Later records win ties."""
    widths = Counter(record.count(separator) + 1 for record in reversed(records) if separator in record)
    return widths.most_common(1)[0] if widths else (1, 0)


def _infer_separator(records: list[str], is_tsv: bool) -> str:
    """Return the separator that gives the most records one width, and among equals the most numeric fields."""

    def is_plausible(separator: str) -> bool:
        if separator in records[0]:
            return True
        # Below a title, it must split a header and most later records: `1,5` in a single column is one number.
        body = list(dropwhile(lambda record: separator not in record, records))
        split_records = [record for record in body if separator in record]
        return separator != " " and 2 * len(split_records) > len(body) and any(map(_LETTER.search, split_records))

    def compute_score(separator: str) -> tuple[int, float]:
        fields = records[-1].split(separator)[:_SAMPLE_RECORD_COUNT]
        return _get_modal_width(records, separator)[1], sum(map(is_number, fields)) / len(fields)

    candidates = list(filter(is_plausible, _SEPARATORS))
    if is_tsv and "\t" in candidates:
        return "\t"
    best = max(candidates, key=compute_score, default=None)
    # A separator that only a title or a column's name contains leaves a single column.
    has_columns = best is not None and (len(records) == 1 or any(best in record for record in records[1:]))
    return best if best and has_columns else "\x1f"


def _select_block_size(content: bytes) -> int:
    """Return a block size that no record exceeds. Arrow converts a small block within the CPU cache."""
    window = _BLOCK_BYTES // 4
    has_short_lines = all(content.find(b"\n", start, start + window) >= 0 for start in range(0, len(content), window))
    return _BLOCK_BYTES if has_short_lines and b'"' not in content else len(content) + 1


def _parse_records(content: bytes, separator: str, width: int, null_values: list[str]) -> tuple[list[pa.Array], Ints]:
    """Return the columns of all records, and each record's field count.

    Records of another width are padded or truncated to `width + 1` columns, the last of which joins the excess fields.
    """
    irregular_rows: dict[int, list[csv.InvalidRow]] = defaultdict(list)

    def defer_row(row: csv.InvalidRow) -> str:
        irregular_rows[row.actual_columns].append(row)
        return "skip"

    def parse_block(data: bytes, field_count: int) -> list[pa.Array]:
        names = [str(index) for index in range(field_count)]
        table = csv.read_csv(
            pa.BufferReader(data),
            # Rows are numbered only without threads.
            csv.ReadOptions(column_names=names, block_size=_select_block_size(data), use_threads=False),
            csv.ParseOptions(
                delimiter=separator, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=defer_row
            ),
            csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                check_utf8=False,
                null_values=null_values,
                strings_can_be_null=bool(null_values),
                quoted_strings_can_be_null=False,
            ),
        )
        return [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]

    def pad_columns(fields: list[pa.Array]) -> list[pa.Array]:
        if len(fields) > width:
            return [*fields[:width], pc.binary_join_element_wise(*fields[width:], "")]
        return fields + [pa.repeat("", len(fields[0]))] * (width + 1 - len(fields))

    columns = parse_block(content, width)
    field_counts = np.full(len(columns[0]) + sum(map(len, irregular_rows.values())), width)
    if not irregular_rows:
        return columns, field_counts
    blocks = {width: pad_columns(columns)}
    for field_count, rows in list(irregular_rows.items()):
        field_counts[[row.number - 1 for row in rows]] = field_count
        blocks[field_count] = pad_columns(parse_block("\n".join(row.text for row in rows).encode(), field_count))
    file_order = np.argsort(np.argsort(field_counts, kind="stable"))
    sorted_blocks = [blocks[field_count] for field_count in sorted(blocks)]
    return [pa.concat_arrays(chunks).take(file_order) for chunks in zip(*sorted_blocks, strict=True)], field_counts


def _check_quotes(columns: list[pa.Array], separator: str, width: int) -> None:
    """Reject a multi-line cell whose lines look like records, which is what a stray quote produces."""
    for column in columns:
        for row_index in np.flatnonzero(to_mask(pc.match_substring_regex(column, r"[\r\n]"))):
            cell = column[row_index].as_py()
            first_line, *later_lines = list(filter(str.strip, cell.splitlines())) or [""]
            if not later_lines or cell.count(separator) < (width - 1) * len(later_lines):
                continue
            has_numbers = any(is_number(field) for line in later_lines for field in line.split(separator))
            if has_numbers or not any(is_number(other[row_index].as_py()) for other in columns):
                raise DataError(
                    f"the quote before {first_line[:40]!r} is not closed on its line, so {len(later_lines):,} more "
                    "line(s) would become part of one cell; close or remove that quote"
                )
