"""Imports the slow libraries once, then runs each client's command line in a fork.

`multiprocessing`'s fork server would not do: its children skip `atexit`, where runs end.
"""

import atexit
import contextlib
import ctypes
import gc
import importlib
import marshal
import os
import random
import runpy
import select
import signal
import socket
import sys
import threading
import types
import weakref
from pathlib import Path

PRELOADED = [
    *("torch", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.launcher"),
    *("alembic.command", "sqlalchemy.dialects.sqlite", "pandas", "rich.progress", "typer", "yaml"),
    *("dash", "dash_ag_grid", "dash_mantine_components", "fastapi", "uvicorn"),
    *("pydantic.dataclasses", "pydantic.functional_serializers", "psutil"),
]


def serve(listener):
    """Returns only in a fork, with its client's request."""
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        if "torch" not in sys.modules:
            preload()
        with listener.accept()[0] as client:
            if not os.fork():
                listener.close()
                return fork_and_report(client)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(-1, os.WNOHANG)
    os._exit(0)


def preload():
    gc.disable()
    libraries = set()
    atexit.register(spare_from_teardown, libraries)  # The first to be registered runs last.
    for name in PRELOADED:
        importlib.import_module(name)
    libraries.update(sys.modules.keys() - {"__main__"})
    libraries -= {name for name in libraries if name.split(".")[0] in sys.stdlib_module_names}
    for finalizer in list(weakref.finalize._registry):
        finalizer.atexit = False
    gc.freeze()
    gc.enable()


def spare_from_teardown(names):
    """Freeing the libraries takes longer than most programs. All else is torn down as usual."""
    modules = [sys.modules.pop(name, None) for name in names]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(modules))


def fork_and_report(client):
    """Returns only in the program's process. Its parent tells the client its id and exit code."""
    streams = socket.recv_fds(client, 1, 3)[1]
    with client.makefile("rb") as sent:
        request = marshal.load(sent)
    pid = os.fork()
    for number, stream in enumerate(streams):
        if not pid:
            os.dup2(stream, number)
        os.close(stream)
    if not pid:
        return request

    def end_with_the_client():
        with contextlib.suppress(OSError):
            client.recv(1)
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)

    threading.Thread(target=end_with_the_client).start()
    with contextlib.suppress(OSError):
        client.sendall(b"%d\n" % pid)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with contextlib.suppress(OSError):
        client.sendall(b"%d\n" % code)
    os._exit(0)


def run(arguments, folder, environment):
    """As `python [-u] (SCRIPT | -m MODULE | -c CODE) ARGUMENTS` does."""
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.modules["torch"].seed()
    sys.modules["numpy"].random.seed(random.getrandbits(32))
    paths = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    sys.path[:0] = [folder, *(str(Path(path).absolute()) for path in paths)]
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    match arguments[arguments[0] == "-u" :]:
        case ["-m", name, *rest]:
            sys.argv = ["-m", *rest]
            runpy.run_module(name, run_name="__main__", alter_sys=True)
        case ["-c", code, *rest]:
            sys.argv, sys.path[0] = ["-c", *rest], ""
            exec(code, vars(main))
        case [script, *rest]:
            file = Path(script).absolute()
            sys.argv, sys.path[0], main.__file__ = [script, *rest], str(file.parent), str(file)
            exec(compile(file.read_bytes(), file, "exec"), vars(main))


if __name__ == "__main__":
    run(*serve(socket.socket(fileno=int(sys.argv[1]))))
