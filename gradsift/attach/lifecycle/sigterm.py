"""Stores the open runs when SIGTERM ends the process, as a scheduler's does.

Only the default action is replaced, and the process still dies of the signal. A handler of the
user's own is left alone: what it raises or returns decides how the run ends.

This is built on `signal` by hand. Libraries such as pyterminate wrap the user's handler, exit with
a code instead of dying of the signal, and cannot act while the main thread is stuck.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import threading
import time
from typing import Protocol

# A Python handler waits for the main thread, which may be stuck in C, as in a hung collective.
_MAIN_THREAD_WAIT_S = 3.0


class Savable(Protocol):
    """An open run that can be stored when SIGTERM arrives."""

    def flush(self) -> None:
        """Store what the writer has. The process may live on."""

    def abandon(self, *, stuck: bool) -> None:
        """The process is about to die. If `stuck`, this is not the main thread, which is busy."""


_runs: list[Savable] = []
#: Our pipe's write end, to which Python writes each signal's number at once.
_wakeup_fd: int | None = None
_during_fork = threading.local()


def watch(run: Savable) -> None:
    _runs.append(run)
    # A container's first process ignores a SIGTERM for which it has no handler.
    if os.name == "posix" and _on_main_thread() and os.getpid() != 1 and _is_default():
        signal.signal(signal.SIGTERM, _on_sigterm)
        _start_watchdog()


def unwatch(run: Savable) -> None:
    with contextlib.suppress(ValueError):
        _runs.remove(run)
    if not _runs and _on_main_thread():
        _uninstall()


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _is_ours() -> bool:
    return signal.getsignal(signal.SIGTERM) is _on_sigterm


def _is_default() -> bool:
    """Python does not know of a handler that a C library has set since it started."""
    in_c = ctypes.pythonapi["PyOS_getsig"]
    in_c.restype = ctypes.c_void_p
    return signal.getsignal(signal.SIGTERM) is signal.SIG_DFL and not in_c(int(signal.SIGTERM))


def _uninstall() -> None:
    global _wakeup_fd
    if _is_ours():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if _wakeup_fd is not None and _swap_wakeup(-1):
        os.close(_wakeup_fd)
        _wakeup_fd = None


def _swap_wakeup(descriptor: int) -> bool:
    """False if another library has its own in place. That one may put ours back later."""
    earlier = signal.set_wakeup_fd(descriptor, warn_on_full_buffer=False)
    if earlier not in (-1, _wakeup_fd):
        signal.set_wakeup_fd(earlier)
    return earlier in (-1, _wakeup_fd)


def _on_sigterm(*_: object) -> None:
    # A later handler, such as Lightning's, calls the one before it and may then train on.
    last = _is_ours()
    try:
        for run in tuple(_runs):
            with contextlib.suppress(Exception):
                if last:
                    run.abandon(stuck=False)
                else:
                    run.flush()
    finally:
        if last:
            _die()


def _die() -> None:
    # Unlike `signal.signal`, this works from any thread.
    ctypes.pythonapi.PyOS_setsig(int(signal.SIGTERM), None)
    os.kill(os.getpid(), signal.SIGTERM)


def _start_watchdog() -> None:
    """Start the thread that takes over if the main thread does not handle the signal in time."""
    global _wakeup_fd
    if _wakeup_fd is None:
        read_fd, _wakeup_fd = os.pipe()
        os.set_blocking(_wakeup_fd, False)
        name = "gradsift-sigterm"
        threading.Thread(target=_watchdog, args=[read_fd], name=name, daemon=True).start()
    _swap_wakeup(_wakeup_fd)


def _watchdog(read_fd: int) -> None:
    with os.fdopen(read_fd, "rb", buffering=0) as pipe:
        while numbers := pipe.read(64):
            if signal.SIGTERM in numbers and _is_ours():
                time.sleep(_MAIN_THREAD_WAIT_S)
                try:
                    for run in tuple(_runs):
                        run.abandon(stuck=True)
                finally:
                    _die()


# A forked worker's SIGTERM must not reach its parent's pipe. So the signal is blocked during a
# fork, until the child has closed its copy of the pipe.


def _before_fork() -> None:
    _during_fork.was_blocked = _wakeup_fd is None or signal.SIGTERM in signal.pthread_sigmask(
        signal.SIG_BLOCK, [signal.SIGTERM]
    )


def _after_fork() -> None:
    if not getattr(_during_fork, "was_blocked", True):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _in_child() -> None:
    _runs.clear()
    _uninstall()
    _after_fork()


if os.name == "posix":
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
