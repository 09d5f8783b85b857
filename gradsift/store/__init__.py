"""Stored runs: the schema, its migrations, a background writer and queries. All SQL is here."""

from gradsift.store.edits import delete_run, save_trial
from gradsift.store.location import Database, Location, locate
from gradsift.store.queries import find_run, list_runs, read_run, run_versions
from gradsift.store.writer.run_writer import Writer, run_name

catalogue, pick = run_versions, find_run

__all__ = [
    "Database",
    "Location",
    "Writer",
    "catalogue",
    "delete_run",
    "find_run",
    "list_runs",
    "locate",
    "pick",
    "read_run",
    "run_name",
    "run_versions",
    "save_trial",
]
