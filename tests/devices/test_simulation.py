import os
import subprocess
from pathlib import Path

import pytest
from torch.utils import backend_registration

from tests.forking import FORKED_PYTHON


@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="This torch cannot register a back end from Python.",
)
def test_on_the_simulated_device(tmp_path):
    names = ("test_any_accelerator.py", "test_waits.py", "test_host_bound.py", "test_rows.py")
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={tmp_path}/inner"]
    done = subprocess.run(
        [FORKED_PYTHON, "-m", "pytest", *options, *(Path(__file__).with_name(n) for n in names)],
        env=os.environ | {"GRADSIFT_SIMULATED_DEVICE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout
