"""Tells whether the process that was writing a run has died.

psutil is not used: where /proc hides other users' processes, it takes them for dead.
"""

from __future__ import annotations

import os
import socket
import time
from pathlib import Path

_LOST_AFTER_S = 120.0


def is_lost(host: str, pid: int, heartbeat: float) -> bool:
    if time.time() - heartbeat > _LOST_AFTER_S:
        return True
    # Signal 0 only asks whether the process exists. On Windows it would end it.
    if os.name != "posix" or host != socket.gethostname():
        return False
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        pass
    return _is_zombie(pid)


def _is_zombie(pid: int) -> bool:
    """Dead, though its parent has not collected it. Only Linux tells."""
    try:
        # The state follows the program's name, which may hold brackets and spaces itself.
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[:1] == [b"Z"]
    except OSError:
        return False
