"""Writing a file for the user without damaging one that is already there."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from gradsift.errors import GradsiftError

# Known by name, since opening a live database here would drop this process's locks on it.
_DATABASE_ENDINGS = (".db", ".sqlite", ".sqlite3", "-wal", "-shm")


def write_text(path: Path, text: str, *, replace: bool) -> None:
    """Write all of the text or none of it. Other content is replaced only if `replace` is set."""
    content = text.encode()
    target = path.resolve()
    draft = target.parent / f".gradsift-{os.getpid()}.tmp"
    try:
        if path.exists():
            if path.name.lower().endswith(_DATABASE_ENDINGS):
                raise GradsiftError(f"{path} looks like a database. Choose another file name.")
            if not path.is_file():
                raise GradsiftError(f"{path} is not a regular file. Give the name of a file.")
            if not replace and (
                path.stat().st_size != len(content) or path.read_bytes() != content
            ):
                raise GradsiftError(
                    f"{path} already exists. Choose another name, or pass --force to replace it."
                )
        draft.write_bytes(content)
        draft.replace(target)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise GradsiftError(
            f"Cannot write {path}: {error.strerror}. Check that its folder exists and is writable."
        ) from None
