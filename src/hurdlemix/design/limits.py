"""The documented size limits. Each is checked before the corresponding memory is allocated."""

from hurdlemix.errors import DataError

MAX_FORMULA_LENGTH = 10_000
MAX_BRACKET_DEPTH = 20
MAX_OPERATOR_COUNT = 100
MAX_TERM_COUNT = 1_000
MAX_PRODUCT_COUNT = 50_000
MAX_INTERACTION_ORDER = 8
MAX_POLYNOMIAL_DEGREE = 20
MAX_SPLINE_DEGREE = 10
MAX_SPLINE_COLUMN_COUNT = 100
MAX_SMOOTH_BASIS_SIZE = 500
MAX_SMOOTH_COLUMN_COUNT = 2_000
MAX_COLUMN_COUNT = 1_000
MAX_CELL_COUNT = 500_000_000
MAX_EFFECT_COUNT = 12
MAX_FACTOR_COUNT = 20
MAX_STRUCTURED_TERM_COUNT = 20
MAX_MATRIX_SIZE = 10_000
MAX_RELATEDNESS_SIZE = 5_000
MAX_CLASS_COUNT = 20
MAX_NODE_COUNT = 200
MAX_TOTAL_WEIGHT = 10**15


def check_cells(row_count: int, column_count: int, advice: str) -> None:
    if row_count * max(column_count, 1) > MAX_CELL_COUNT:
        raise DataError(
            f"The design would have {row_count:,} rows and {column_count:,} columns, past the limit of "
            f"{MAX_CELL_COUNT:,} cells: {advice}."
        )
