"""The lock around the changes that runs make to torch's global state."""

from __future__ import annotations

import os
import threading

#: Runs in several threads share each patch and the global hooks. It is reentrant, because a signal
#: handler may close a run on the thread that holds it.
PATCHING = threading.RLock()

if hasattr(os, "register_at_fork"):  # Or a child could inherit it from a thread that it lacks.
    os.register_at_fork(
        before=PATCHING.acquire, after_in_parent=PATCHING.release, after_in_child=PATCHING.release
    )
