"""Conversion of in-memory tables and data files to pandas."""

from hurdlemix.tables.frames import get_column_names, make_snapshot, to_frame, to_series_dict
from hurdlemix.tables.reader import read_table

__all__ = ["get_column_names", "make_snapshot", "read_table", "to_frame", "to_series_dict"]
