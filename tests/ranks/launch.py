"""Starts two real ranks, on the loopback interface alone."""

import os
import socket
import subprocess
import sys
from pathlib import Path

from tests.forking import FORKED_PYTHON

ROOT = Path(__file__).parent.parent.parent


def torchrun(*arguments, folder=None, python=sys.executable):
    """The ranks run in `python`. Forked ones start sooner, but share one seed for hashing."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "PYTHONPATH": path, "PYTHON_EXEC": python}
    command = [FORKED_PYTHON, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", *map(str, arguments)]
    with subprocess.Popen(command, cwd=folder, env=env, stderr=subprocess.PIPE, text=True) as job:
        try:
            said = job.communicate(timeout=400)[1]
        except subprocess.TimeoutExpired:
            job.terminate()  # Unlike a kill, this ends the ranks too.
            said = f"It hung. {job.communicate()[1]}"
    assert job.returncode == 0, said
    return said
