"""Hands its command line to the fork server, and ends as the forked program does."""

import contextlib
import marshal
import os
import signal
import socket
import sys

FORWARDED = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}


def forward(number, _):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


with socket.socket(socket.AF_UNIX) as server, server.makefile("rb") as answers:
    server.connect(os.environ["FORKING_SOCKET"])
    signal.pthread_sigmask(signal.SIG_BLOCK, FORWARDED)
    socket.send_fds(server, [b"."], [0, 1, 2])
    server.sendall(marshal.dumps((sys.argv[1:], os.getcwd(), dict(os.environ))))  # noqa: PTH109
    pid = int(answers.readline())
    for number in FORWARDED:
        signal.signal(number, forward)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, FORWARDED)
    code = int(answers.readline())

if code < 0:
    if -code != signal.SIGKILL:
        signal.signal(-code, signal.SIG_DFL)
    signal.raise_signal(-code)
sys.exit(code)
