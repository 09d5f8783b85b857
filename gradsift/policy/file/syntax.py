"""Converts YAML and JSON to plain data and back.

Numbers are read as text, so that the layer name `1.10` stays itself; the schema converts them.
"""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any, Literal

import yaml

from gradsift.errors import PolicyError
from gradsift.policy.file.limits import MAX_DEPTH, MAX_SIZE, TOO_DEEP, TOO_LARGE
from gradsift.policy.file.problems import Origin, Place, Problem, repeated_key
from gradsift.policy.file.yaml_reader import UnsupportedYamlError, YamlReader

Syntax = Literal["yaml", "json"]

_SYNTAXES: dict[str, Syntax] = {".yaml": "yaml", ".yml": "yaml", ".json": "json"}
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def syntax_of(path: Path) -> Syntax:
    try:
        return _SYNTAXES[path.suffix.lower()]
    except KeyError:
        raise PolicyError(f"{path}: use a name that ends in .yaml, .yml or .json.") from None


def read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_SIZE + 1)
    except FileNotFoundError:
        raise PolicyError(
            f"There is no policy file at {path}. "
            "Check the path, or write one with `gradsift recommend -o policy.yaml`."
        ) from None
    except OSError as error:
        raise PolicyError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(raw) > MAX_SIZE:
        raise PolicyError(f"{path} is {TOO_LARGE}. Check the path.")
    try:
        # It tells UTF-8, UTF-16 and UTF-32 apart, and serves YAML as well as JSON.
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise PolicyError(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8.") from None


def parse(text: str, syntax: Syntax, name: str) -> tuple[object, Origin]:
    if not text.strip():
        return None, Origin(name)
    return _parse_json(text, name) if syntax == "json" else _parse_yaml(text, name)


def _parse_yaml(text: str, name: str) -> tuple[object, Origin]:
    try:
        reader = YamlReader(text)
        return reader.read(), Origin(name, reader.lines)
    except UnsupportedYamlError as error:
        raise PolicyError(f"{name}, line {error.line}: {error}.") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, text.find(chr(error.character))) + 1
        raise PolicyError(
            f"{name}, line {line}: the control character U+{error.character:04X} is not allowed. "
            "Remove it."
        ) from None
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in (error.problem or ""):  # libyaml looks ahead, and may meet it first.
            raise Origin(name).refusal([Problem(TOO_DEEP)]) from None
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        since = f" from line {error.context_mark.line + 1}" if error.context_mark else ""
        hint = f"Check the brackets, quotes and indentation (spaces, not tabs){since} up to there."
        if "alias" in f"{error.context} {error.problem}":
            hint = 'An alias needs an anchor before it. A name like "*.norm" goes in quotes.'
        elif "mapping values" in (error.problem or ""):
            hint = "Check the indentation, and put text that has a colon in quotes."
        raise PolicyError(
            f"{name}{where}: not valid YAML: {error.problem:.120}. {_paste_hint(text) or hint}"
        ) from None


def _parse_json(text: str, name: str) -> tuple[object, Origin]:
    origin = Origin(name)
    try:
        # A tuple stands for an object, so that a repeated key is still there to be placed.
        data = json.loads(
            text, parse_float=str, parse_int=str, parse_constant=str, object_pairs_hook=tuple
        )
    except json.JSONDecodeError as error:
        hint = "Check the commas, quotes and brackets there; JSON has no comments."
        if re.fullmatch(r"\d,\d", text[error.pos - 2 : error.pos + 1]):
            hint = "A point, not a comma, marks decimals, as in 0.3."
        elif text[error.pos : error.pos + 1] == "%":
            hint = 'Put a percentage in quotes: "30%".'
        raise PolicyError(
            f"{name}, line {error.lineno}: not valid JSON: {error.msg}. {_paste_hint(text) or hint}"
        ) from None
    except RecursionError:
        raise origin.refusal([Problem(TOO_DEEP)]) from None
    return _with_dicts(data, (), origin), origin


def _with_dicts(value: object, place: Place, origin: Origin) -> object:
    """Done by hand, because the hooks of `json` are not told where in the file they are."""
    if isinstance(value, str) and _SURROGATE.search(value):  # Such text could never be written.
        raise origin.refusal([Problem("has half of a pair of \\u escapes; remove it", place)])
    if not isinstance(value, list | tuple):
        return value
    if len(place) >= MAX_DEPTH:
        raise origin.refusal([Problem(TOO_DEEP)])
    if isinstance(value, list):
        return [_with_dicts(item, (*place, index), origin) for index, item in enumerate(value)]
    mapping: dict[str, object] = {}
    for key, item in value:
        if key in mapping:
            raise origin.refusal([Problem(repeated_key(key), place)])
        mapping[key] = _with_dicts(item, (*place, key), origin)
    return mapping


def _paste_hint(text: str) -> str | None:
    """Names what pasting from a web page leaves behind, which the parsers' messages do not."""
    if text.lstrip().startswith("```"):
        return "Remove the ``` lines around the policy."
    if "\N{NO-BREAK SPACE}" in text:
        return "The file has no-break spaces; replace them with plain ones."
    if "\N{LEFT DOUBLE QUOTATION MARK}" in text:
        return 'The file has curly quotes; replace them with plain ones: ".'
    return None


def dump(data: dict[str, Any], syntax: Syntax) -> str:
    if syntax == "json":
        return json.dumps(data, indent=2, ensure_ascii=False) + "\n"
    # The dumper in Python writes U+0085 so that it reads back as a space.
    return yaml.dump(data, Dumper=yaml.CSafeDumper, sort_keys=False, allow_unicode=True)
