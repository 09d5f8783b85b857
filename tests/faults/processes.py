"""Functions run in processes of their own, all forked from one that has torch loaded."""

import concurrent.futures
import ctypes
import multiprocessing
import multiprocessing.forkserver
import os
from pathlib import Path
from unittest import mock

import torch

from tests.store.runs import LONG_S

CONTEXT = multiprocessing.get_context("forkserver")
# A child imports the module of the function that it is given.
_LOADED = ["gradsift.profiler", "torch._dynamo", "tests.faults.test_store_faults"]


def pool(size):
    CONTEXT.set_forkserver_preload(_LOADED)
    # The server does not take over sys.path.
    with mock.patch.dict(os.environ, PYTHONPATH=str(Path(__file__).parents[2])):
        multiprocessing.forkserver.ensure_running()
    return concurrent.futures.ProcessPoolExecutor(size, CONTEXT, torch.set_num_threads, (1,))


def in_subprocess(function, *arguments):
    """Its result, or its exception. File permissions bind it, even if the tests run as root."""
    with pool(1) as one:
        try:
            return one.submit(_without_root_privileges, function, *arguments).result(2 * LONG_S)
        except TimeoutError:
            for process in one._processes.values():
                process.kill()
            raise


def _without_root_privileges(function, *arguments):
    if os.geteuid() == 0:
        # Root without its capabilities is an ordinary owner of its files.
        version_3, none = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        assert ctypes.CDLL(None).capset(version_3, none) == 0
    return function(*arguments)
