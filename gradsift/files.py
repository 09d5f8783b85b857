"""The user's files: their paths, and writing one without damaging what is already there."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from pathlib import Path

from gradsift.errors import GradsiftError

# Known by name, since opening a live database here would drop this process's locks on it.
_DATABASE_ENDINGS = (".db", ".sqlite", ".sqlite3", "-wal", "-shm")


def user_path(path: str | os.PathLike[str]) -> Path:
    """As in a shell, `~` is a home folder if there is such a user, and else part of the name."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or "\0" in text:
        raise GradsiftError(f"{path!r:.60} is not a path. Give the name of a file.")
    return Path(os.path.expanduser(text))  # noqa: PTH111 (pathlib's raises for an unknown user)


def write_text(path: Path, text: str, *, replace: bool) -> None:
    """Write all of the text or none of it. Other content is replaced only if `replace` is set."""
    content = text.encode()
    target = Path(os.path.realpath(path))  # `resolve` raises on a loop of links.
    temporary = target.parent / f".gradsift-{secrets.token_hex(8)}.tmp"
    try:
        if exists := os.path.lexists(target):
            _check_replaceable(path, target, content, replace)
        temporary.write_bytes(content)
        if exists:
            with contextlib.suppress(OSError):  # Some file systems have no modes.
                shutil.copymode(target, temporary)
        temporary.replace(target)
    except OSError as error:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise GradsiftError(
            f"Cannot write {path}: {error.strerror}. Check that its folder exists and is writable."
        ) from None


def _check_replaceable(path: Path, target: Path, content: bytes, replace: bool) -> None:
    if target.name.lower().endswith(_DATABASE_ENDINGS):
        raise GradsiftError(f"{path} looks like a database. Choose another file name.")
    if not target.is_file():
        raise GradsiftError(f"{path} is not a regular file. Give the name of a file.")
    if not replace and (target.stat().st_size != len(content) or target.read_bytes() != content):
        raise GradsiftError(
            f"{path} already exists. Choose another name, or pass --force to replace it."
        )
