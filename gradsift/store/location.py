"""Where runs are stored: an SQLite file, or a PostgreSQL server."""

from __future__ import annotations

import os
import re
import urllib.parse
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa

from gradsift.errors import StoreError

USE_ANOTHER = "Name another database with --db, or with db= in Python."
# The text is never repeated: it may hold a password.
_MALFORMED = (
    "The database URL is malformed. Write sqlite:///PATH or postgresql://USER@HOST/NAME, with any "
    "@ or / in a password as %40 or %2F."
)


@dataclass(frozen=True, repr=False)
class Server:
    """The address of a PostgreSQL database.

    Its text leaves out the password, and the options, which may hold one too.
    """

    url: sa.URL

    def __repr__(self) -> str:
        url = self.url
        shown = sa.URL.create("postgresql", url.username, None, url.host, url.port, url.database)
        return shown.render_as_string()

    def without_secrets(self, text: str) -> str:
        options = self.url.normalized_query
        secrets = [value for key in options if "password" in key for value in options[key]]
        for secret in filter(None, [self.url.password, *secrets]):
            text = text.replace(secret, "***")
        return text


Database = Path | Server
Location = str | os.PathLike[str] | Server | None


def foreign_database_error(path: Database) -> StoreError:
    return StoreError(f"{path} is another program's database, not gradsift's. {USE_ANOTHER}")


def locate(db: Location) -> Database:
    """What a path, a URL or the default stands for."""
    if isinstance(db, Server):
        return db
    if not isinstance(db, str | os.PathLike | None):
        raise StoreError(f"db must be a path or an SQLAlchemy URL, not {type(db).__name__}.")
    text = os.fsdecode(db) if db is not None else os.environ.get("GRADSIFT_DB") or "gradsift.db"
    if found := re.fullmatch(r"sqlite(?:\+\w+)?://(?:/(.*))?", text, re.DOTALL):
        return _file(_path_in_url(found[1] or ""))
    if "://" in text and not text.startswith("sqlite"):
        return _server(text)
    # As a Path, a URL loses a slash.
    if "://" in text or text.startswith(("postgresql:", "postgres:", "sqlite:")):
        raise StoreError(_MALFORMED)
    return _file(text)


def _path_in_url(text: str) -> str:
    """SQLAlchemy would cut it at any ?, and decodes %20 only from version 2.1 on."""
    if re.search(r"\?\w+=", text):
        raise StoreError(
            "An sqlite:/// URL takes no options here. Leave them out, or write a ? that belongs to "
            "the file's name as %3F."
        )
    return urllib.parse.unquote(text, errors="surrogateescape")


def _file(text: str) -> Path:
    if text in ("", ":memory:") or "\0" in text:
        raise StoreError("The database must be a file, such as gradsift.db. Give its path.")
    path = Path(text)
    # Path drops a leading ./, which is how one says that a ~ is only a letter.
    if text.startswith("~") and (text == "~" or len(path.parts) > 1):
        try:
            path = path.expanduser()
        except RuntimeError:
            raise StoreError(
                f"There is no home folder for {path.parts[0]}. Check the user's name, or write "
                f"./{text} if that is the folder's own name."
            ) from None
    return path.absolute()


def _server(text: str) -> Server:
    try:
        url = sa.make_url(text)
    except (sa.exc.ArgumentError, ValueError):
        raise StoreError(_MALFORMED) from None
    if url.get_backend_name() not in ("postgresql", "postgres"):
        raise StoreError(
            f"gradsift stores runs in SQLite or PostgreSQL, not {url.get_backend_name()}. "
            "Give a file's path, or postgresql://USER@HOST/NAME."
        )
    # After a bare @, the rest of a password would be taken for the host, and shown.
    if text.partition(f"{url.username}:")[2].count("@") > 1 or "@" in (url.database or ""):
        raise StoreError(_MALFORMED)
    return Server(url.set(drivername="postgresql+psycopg"))
