"""Path resolution and atomic output files."""

import os
import re
import secrets
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

PathArgument = str | os.PathLike[str]

_SIGNATURE_BYTE_COUNT = 1 << 20


@dataclass(frozen=True)
class FileKind:
    """A type of output file, recognised by its content and not by its extension.

    Attributes:
        description: A noun phrase for error messages.
        signature: A regular expression that matches at the start of every file of this kind.
    """

    description: str
    signature: bytes


SAVED_FIT = FileKind("a saved fit", rb'\s*\{\s*"format"\s*:\s*"hurdlemix fit"')
REPORT = FileKind("a hurdlemix report", rb'(?is)\s*<!doctype html>.*<meta name="generator" content="hurdlemix')


def resolve_path(path: PathArgument) -> Path:
    """Return `path` as an absolute path with `~` expanded. Call this once, where a user's path enters the package.

    Symbolic links are kept, because the link's extension selects the format and `/dev/stdout` has no real target.
    """
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ValueError(f"A path must be a non-empty string or a pathlib.Path, not {path!r}.")
    return Path(os.path.expanduser(path)).absolute()


def resolve_output_path(path: PathArgument, kind: FileKind, reserved_paths: Iterable[PathArgument] = ()) -> Path:
    """Resolve `path` and check that writing a file of `kind` there loses no data. Call this before slow work.

    Args:
        path: The output file.
        kind: The only kind of non-empty file that the output may replace.
        reserved_paths: The inputs and other outputs of the same operation.

    Raises:
        ValueError: `path` is reserved, is a directory, has no parent directory, or holds another kind of file.
    """
    target, name = resolve_path(path), os.fspath(path)
    if any(_is_same_file(target, resolve_path(reserved)) for reserved in reserved_paths):
        raise ValueError(f"Writing to '{name}' would overwrite a file that this command uses: choose another name.")
    if target.is_dir():
        raise ValueError(f"'{name}' is a directory: give the name of a file to write.")
    if not target.parent.is_dir():
        raise ValueError(f"The directory '{target.parent}' does not exist: create it, or choose another path.")
    if target.is_file() and target.stat().st_size and not has_signature(target, kind):
        raise ValueError(
            f"'{name}' exists and is not {kind.description}, so it was not overwritten: "
            "choose another name, or delete that file."
        )
    return target


def has_signature(path: PathArgument, kind: FileKind) -> bool:
    """Return whether `path` is a regular file of `kind`. A pipe is not read."""
    if not (target := resolve_path(path)).is_file():
        return False
    with target.open("rb") as file:
        return re.match(kind.signature, file.read(_SIGNATURE_BYTE_COUNT)) is not None


def write_output(path: PathArgument, content: str | bytes, kind: FileKind) -> Path:
    """Write `content` atomically, subject to the checks of `resolve_output_path`, and return the resolved path."""
    target = resolve_output_path(path, kind)
    write_atomically(target, content)
    return target


def write_atomically(path: PathArgument, content: str | bytes) -> None:
    """Replace the file at `path`, whatever it holds, with `content` in one step. Text is written as UTF-8."""
    data = content.encode() if isinstance(content, str) else content
    target = resolve_path(path)
    if target.exists() and not target.is_file():  # a pipe or a device must be written to, never replaced
        target.write_bytes(data)
        return
    target = target.resolve()
    temporary_path = target.with_name(f".hurdlemix-{secrets.token_hex(6)}.tmp")
    try:
        with temporary_path.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None  # report the user's path
    finally:
        temporary_path.unlink(missing_ok=True)


def _is_same_file(first: Path, second: Path) -> bool:
    return first.samefile(second) if first.exists() and second.exists() else first.resolve() == second.resolve()
