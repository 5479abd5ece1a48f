"""The file of a saved fit: versioned JSON with a checksum."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from hurdlemix import __version__
from hurdlemix.api.saved import format_1
from hurdlemix.api.saved.schema import SavedFit, decode_fit, encode_fit
from hurdlemix.errors import DataError
from hurdlemix.runtime.files import SAVED_FIT, PathArgument, resolve_path, write_output

FORMAT = "hurdlemix fit"
FORMAT_VERSION = 2

DECODING_ERRORS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)


def write_fit(path: PathArgument, fit: SavedFit) -> None:
    """Write `fit` in the current format."""
    content = encode_fit(fit)
    header = {"format": FORMAT, "format_version": FORMAT_VERSION, "hurdlemix": __version__}
    document = {**header, "sha256": compute_checksum(content), "fit": content}
    write_output(path, json.dumps(document, allow_nan=False), SAVED_FIT)


def read_fit(path: PathArgument) -> SavedFit:
    """Read a file in the current format or an earlier one."""
    data = resolve_path(path).read_bytes()
    with translate_decoding_errors(path):
        document = json.loads(data)
        version = document["format_version"]
        is_newer = document["format"] == FORMAT and version > FORMAT_VERSION
    if is_newer:
        raise DataError(
            f"'{path}' was saved by a newer hurdlemix, in format {version}, and this one ({__version__}) reads "
            f"formats up to {FORMAT_VERSION}: upgrade hurdlemix."
        )
    with translate_decoding_errors(path):
        content = document["fit"]
        if document["format"] != FORMAT or compute_checksum(content) != document["sha256"]:
            raise ValueError("The format name or the checksum does not match.")
        return decode_fit(content if version == FORMAT_VERSION else format_1.migrate_fit(content))


@contextmanager
def translate_decoding_errors(path: PathArgument) -> Iterator[None]:
    """Raise `DataError` for any error that malformed content of `path` causes inside the block."""
    try:
        with np.errstate(all="ignore"):
            yield
    except DECODING_ERRORS as error:
        raise DataError(
            f"'{path}' is damaged or is not a saved fit: write it again with fit.save or `fit --save`."
        ) from error


def compute_checksum(content: Any) -> str:
    """Return the SHA-256 digest of `content` as compact JSON, which does not depend on a file's whitespace."""
    return hashlib.sha256(json.dumps(content, separators=(",", ":")).encode()).hexdigest()
