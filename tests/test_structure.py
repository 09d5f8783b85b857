"""The shape that `docs/architecture.md` promises a reader of the source."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SOURCES = {file: file.read_text("utf-8") for file in (ROOT / "gradsift").rglob("*.py")}


@pytest.mark.parametrize("kind", ["periodic", "Periodic", "Magnitude"])
def test_a_rule_is_named_in_its_own_file_and_the_list(kind):
    naming = [file.name for file, text in SOURCES.items() if re.search(rf"\b{kind}\b", text)]
    assert sorted(naming) == ["__init__.py", f"{kind.lower()}.py"]


def test_no_folder_has_over_twelve_files():
    tops = [ROOT / name for name in ("gradsift", "tests", "benchmarks", "docs", "examples")]
    folders = [one for top in tops for one in top.glob("**/") if one.name != "__pycache__"]
    counts = {folder: sum(file.is_file() for file in folder.iterdir()) for folder in folders}
    assert len(counts) > 40
    assert {folder: count for folder, count in counts.items() if count > 12} == {}


def test_every_class_has_a_docstring():
    classes = [
        (f"{file.name}: {node.name}", ast.get_docstring(node))
        for file, text in SOURCES.items()
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.ClassDef)
    ]
    assert len(classes) > 200
    assert [name for name, docstring in classes if not docstring] == []
