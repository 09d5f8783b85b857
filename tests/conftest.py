import contextlib
import gc
import os
import signal
import warnings

import pytest
import torch
from hypothesis import settings
from torch._dynamo.callback import callback_handler
from torch.nn.modules import module as torch_module

import gradsift
from gradsift.advisor.cost.reliability import UNRELIABLE
from gradsift.attach.compat import kineto, patches
from gradsift.profiler import budget
from tests import zoo
from tests.forking import FORKED_PYTHON, fork_server
from tests.timings import store_as_a_real_run

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
# Or the machine's speed would decide which probes and traces a profile makes.
budget._UNNOTICED_MS = float("inf")
# Child processes too: threads that wait for a core that another test holds are many times slower.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ.pop("GRADSIFT_DB", None)
# A shell starts a background job with Ctrl-C ignored, which child processes would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


def _patchable():
    """All that a run may patch in one process, as it is now."""
    fixed = [one for one in vars(patches).values() if isinstance(one, patches.FunctionPatch)]
    found = {
        f"{one.owner.__name__}.{one.name}": getattr(one.owner, one.name)
        for one in (*fixed, *patches.CLIP_BY_NORM, *patches.collective_patches("DDP"))
    }
    return found | {
        "GradScaler.scale": torch.amp.GradScaler.scale,
        "_has_any_global_hook": getattr(torch_module, "_has_any_global_hook", None),
    }


_UNPATCHED = _patchable()
_SLOWEST_FILES = (
    *("test_browser.py", "test_engines.py", "test_hooks.py", "test_package.py"),
    *("test_simulation.py", "test_shell.py", "test_setups.py", "test_compare_page.py"),
    *("test_store_faults.py", "test_findings.py", "test_launchers.py", "test_script.py"),
    *("test_command.py", "test_function.py", "test_frameworks.py"),
)


def pytest_configure(config):
    gc.set_threshold(50_000)  # At the default of 700, collecting takes a twentieth of the time.
    if not hasattr(config, "workerinput"):  # The workers of pytest-xdist share their parent's.
        stack = contextlib.ExitStack()
        stack.enter_context(fork_server())
        config.add_cleanup(stack.close)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(specs):
    """The workers start with the libraries loaded, too."""
    for spec in specs:
        spec.python = FORKED_PYTHON


def pytest_collection_modifyitems(items):
    """Start the slowest files first, so that neither process is left alone with one at the end."""
    places = {name: place for place, name in enumerate(_SLOWEST_FILES)}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))


def pytest_collection_finish():
    """Spare each later walk of the heap the millions of objects that the libraries hold."""
    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """The same for the libraries that a file's tests import as they run."""
    yield
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    needs_more = item.get_closest_marker("browser") or item.get_closest_marker("postgres")
    if report.skipped and needs_more and os.environ.get("GRADSIFT_REQUIRE_ALL"):
        report.outcome, report.longrepr = (
            "failed",
            f"This test may not be skipped: {report.longrepr}",
        )
    return report


def _is_ours(function):
    return getattr(function, "__module__", "").startswith("gradsift.")


def _leftovers(*optimizers):
    """What of a run is still in torch or in these optimizers."""
    tables = [
        torch_module._global_forward_pre_hooks,
        torch_module._global_forward_hooks,
        torch_module._global_forward_hooks_always_called,
        *(optimizer._optimizer_step_pre_hooks for optimizer in optimizers),
        *(optimizer._optimizer_step_post_hooks for optimizer in optimizers),
    ]
    return [
        *(hook for table in tables for hook in table.values()),
        *(name for name, now in _patchable().items() if now is not _UNPATCHED[name]),
        *(["the kernel trace's lock"] if kineto.IN_USE.locked() else []),
        *(patch.name for patch in patches._in_use),
        *filter(_is_ours, callback_handler.start_callbacks + callback_handler.end_callbacks),
        *filter(_is_ours, torch.overrides._get_current_function_mode_stack()),
    ]


@pytest.fixture
def hooks_left():
    return lambda *optimizers: len(_leftovers(*optimizers))


@pytest.fixture(autouse=True)
def tidy(tmp_path, monkeypatch):
    """Each test has its own folder, leaves nothing behind, and fails on an unexpected warning.

    A profiler that breaks only warns, so without that a test could pass with none attached.
    """
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", gradsift.GradsiftWarning)
        yield
        ignored = [str(text) for how, text, *_ in warnings.filters if how == "ignore"]
    ours = [str(w.message) for w in caught if w.category is gradsift.GradsiftWarning]
    # Whether timings are noisy is up to the machine.
    assert [message for message in ours if not message.startswith(UNRELIABLE)] == []
    assert _leftovers() == []
    assert not _is_ours(signal.getsignal(signal.SIGTERM))
    assert not [one for one in ignored if "torch.compile" in one]


@pytest.fixture
def policy():
    """Makes a policy that no guard on its schedule holds back, unless that guard is given."""

    def make(*rules, seed=0, source=None, **guards):
        guards = {"warmup": 0, "ramp": 0, "min_gap": 1, "max_skipped": 1} | guards
        return gradsift.Policy(format=1, rules=rules, guards=guards, seed=seed, source=source)

    return make


@pytest.fixture(scope="session")
def runs_db(tmp_path_factory):
    """A real profile (1), baseline (2) and run with the recommended policy (3). Read only."""
    db = tmp_path_factory.mktemp("runs") / "runs.db"
    case, model, optimizer = zoo.start("pre_ln")
    with gradsift.profile(model, optimizer, db=db, name="watched", steps=40) as run:
        zoo.train(case, model, optimizer, 40, run)
    store_as_a_real_run(db)
    policies = {"baseline": gradsift.Policy(format=1, rules=()), "faster": gradsift.recommend(db)}
    for name, chosen in policies.items():
        case, model, optimizer = zoo.start("pre_ln")
        with gradsift.apply(model, optimizer, chosen, total_steps=40, db=db, name=name) as run:
            zoo.train(case, model, optimizer, 40, run)
    return db
