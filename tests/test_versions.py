"""Each lower bound in pyproject.toml is the release that `make test-oldest` runs."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
EXTRAS = PROJECT["optional-dependencies"]
NEEDED = [
    *PROJECT["dependencies"],
    *EXTRAS["postgres"],
    *EXTRAS["lightning"],
    *EXTRAS["transformers"],
]
ALLOWED = {one.name: one.specifier for one in map(Requirement, NEEDED)}


def test_the_oldest_environment_has_each_lower_bound():
    lines = (ROOT / "constraints-oldest.txt").read_text("utf-8").splitlines()
    pins = dict(line.split("==") for line in lines if "==" in line)
    bounds = {
        name: [Version(Version(one.version).base_version) for one in given if one.operator == ">="]
        for name, given in ALLOWED.items()
    }
    assert bounds == {name: [Version(pin)] for name, pin in pins.items()}


@pytest.mark.parametrize("version", ["2.6.0a0+ecf3bae", "2.11.0+cu128", "2.13.0a0+abc", "2.14.1"])
def test_a_containers_or_a_nightly_torch_is_accepted(version):
    assert ALLOWED["torch"].contains(version, prereleases=True)
