"""Tells whether a file is on a network file system, where SQLite's WAL mode would corrupt it.

psutil is not used: it prefers /etc/mtab, which need not list what is really mounted.
"""

from __future__ import annotations

import re
from pathlib import Path

_TABLE = Path("/proc/self/mounts")
_SHARED = re.compile(
    r"nfs.*|cifs|smb.*|lustre|gpfs|beegfs|ceph|glusterfs|wekafs|panfs|pvfs2|afs|9p|fuse\..*"
)


def is_shared(file: Path) -> bool:
    """On Linux. Elsewhere it cannot be told, and the answer is no."""
    try:
        mounts = [line.split()[1:3] for line in _TABLE.read_text(errors="replace").splitlines()]
    except OSError:
        return False
    kinds = {Path(_unescaped(point)): kind for point, kind in mounts}
    kind = next((kinds[folder] for folder in file.resolve().parents if folder in kinds), "")
    return _SHARED.fullmatch(kind) is not None


def _unescaped(text: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), text)
