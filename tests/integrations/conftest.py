import contextlib
import sys
import textwrap
from pathlib import Path

import pytest

from gradsift.cli import main


@pytest.fixture
def run_script(monkeypatch):
    """`gradsift run` on a script's text, in this process. Gives the script's variables."""

    def run(text, *options):
        Path("train.py").write_text(textwrap.dedent(text))
        with monkeypatch.context() as patched, contextlib.suppress(SystemExit):
            patched.setattr(sys, "argv", ["gradsift", "run", *map(str, options), "train.py"])
            patched.setattr(sys, "path", sys.path.copy())
            patched.setattr(sys, "meta_path", sys.meta_path.copy())
            patched.setitem(sys.modules, "__main__", sys.modules["__main__"])
            main()
            return vars(sys.modules["__main__"])

    return run
