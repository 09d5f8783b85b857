"""YAML and JSON to plain data and back.

Numbers are read as text, so that the layer name `1.10` stays itself; the schema converts them.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, ClassVar, Literal

import yaml

from gradsift.errors import PolicyError

Syntax = Literal["yaml", "json"]

_SYNTAXES: dict[str, Syntax] = {".yaml": "yaml", ".yml": "yaml", ".json": "json"}
_MAX_BYTES = 1_000_000
_WIDTH = 44


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, regex) for tag, regex in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, _twice(key.value), key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)

    def represent_sequence(self, tag: str, sequence: Any, flow_style: bool | None = None) -> Any:
        # A long list goes one item to a line, which is easier to edit and to diff.
        short = len(str(sequence)) <= _WIDTH
        return super().represent_sequence(tag, sequence, None if short else False)

    def represent_mapping(self, tag: str, mapping: Any, flow_style: bool | None = None) -> Any:
        short = len(str(mapping)) <= _WIDTH
        return super().represent_mapping(tag, mapping, None if short else False)


def _twice(key: str) -> str:
    return f"the key {key!r} is given twice; keep one"


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(_twice(key))
        mapping[key] = value
    return mapping


def _hint(text: str, otherwise: str) -> str:
    """Names what pasting from a web page leaves behind, which the parsers' messages do not."""
    if text.lstrip().startswith("```"):
        return "Remove the ``` lines around the policy."
    if "\N{NO-BREAK SPACE}" in text:
        return "The file has no-break spaces; replace them with plain ones."
    return otherwise


def syntax_of(path: Path) -> Syntax:
    try:
        return _SYNTAXES[path.suffix.lower()]
    except KeyError:
        raise PolicyError(f"{path}: a policy file's name ends in .yaml, .yml or .json.") from None


def read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
    except FileNotFoundError:
        raise PolicyError(
            f"There is no policy file at {path}. "
            "Check the path, or write one with `gradsift recommend -o policy.yaml`."
        ) from None
    except OSError as error:
        raise PolicyError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(raw) > _MAX_BYTES:
        raise PolicyError(f"{path} is over 1 MB, too large for a policy. Check the path.")
    try:
        # It tells UTF-8, UTF-16 and UTF-32 apart, and serves YAML as well as JSON.
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError:
        raise PolicyError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def parse(text: str, syntax: Syntax, origin: str) -> object:
    if not text.strip():
        return None
    try:
        if syntax == "json":
            return json.loads(
                text, parse_float=str, parse_int=str, parse_constant=str, object_pairs_hook=_unique
            )
        return yaml.load(text, _Loader)
    except json.JSONDecodeError as error:
        hint = _hint(text, "Check the commas, quotes and brackets there; JSON has no comments.")
        raise PolicyError(
            f"{origin}, line {error.lineno}: not valid JSON: {error.msg}. {hint}"
        ) from None
    except yaml.MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        if "alias" in f"{error.context} {error.problem}":
            hint = 'Put a name that starts with * in quotes: "*.norm".'
        elif error.context:
            hint = "Check the brackets, quotes and indentation (spaces, not tabs) up to there."
        else:
            hint = "Correct that line."
        raise PolicyError(
            f"{origin}{where}: not valid YAML: {error.problem}. {_hint(text, hint)}"
        ) from None
    except RecursionError:
        raise PolicyError(f"{origin} is nested too deeply for a policy. Check the path.") from None
    except (ValueError, yaml.YAMLError) as error:
        raise PolicyError(f"{origin}: not valid {syntax.upper()}: {error}.") from None


def dump(data: dict[str, Any], syntax: Syntax) -> str:
    if syntax == "json":
        return json.dumps(data, indent=2, ensure_ascii=False) + "\n"
    return yaml.dump(
        data,
        Dumper=_Dumper,
        sort_keys=False,
        allow_unicode=True,
        default_flow_style=None,
        width=_WIDTH,
    )
