"""Only `attach/compat/` patches torch or uses its private parts, and each of those has a test."""

import ast
import re
from pathlib import Path

import pytest

import gradsift
from gradsift.attach.compat import patches

PACKAGE = Path(gradsift.__file__).parent
COMPAT = PACKAGE / "attach/compat"
#: The import contracts keep torch out of the rest.
WITH_TORCH = ("attach", "demo", "highway", "integrations", "perforate", "profiler", "trials")
SOURCES = {
    path: ast.parse(path.read_text("utf-8"))
    for path in PACKAGE.rglob("*.py")
    if path.relative_to(PACKAGE).parts[0] in WITH_TORCH
}
#: Private names of named tuples, `multiprocessing`, `os`, gradsift, Transformers and Lightning.
NOT_TORCHS = {"_asdict", "_fields", "_replace", "_inheriting", "_exit", "_trial_run"}
NOT_TORCHS |= {"_gradient_checkpointing_func", "_require_grads_hooks", "_LoggerConnector"}
PRIVATE = re.compile(r"_[A-Za-z]\w*")
NODE_NAME = re.compile(
    r"\w*Backward\d|\w*(CheckpointFunction|HookFunction|CppNode|AccumulateGrad)\w*"
)
PATCHING = re.compile(
    r"FunctionPatch|Torch(Function|Dispatch)Mode|filterwarnings|simplefilter|register_module_\w+"
    r"|register_optimizer_step_\w+"
)
#: It tells custom functions apart by name, which `node_names` can do for it.
NAMES_NODES = PACKAGE / "profiler/probes/safety.py"


def defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
            yield node.attr


OURS = {name for path, tree in SOURCES.items() for name in defined_in(tree)}


def imports(tree):
    """Each name that the module imports from torch, with its whole path."""
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            if path.split(".")[0] == "torch":
                yield alias.asname or alias.name.split(".")[0], path


def is_from_torch(node, names):
    return ast.unparse(node).split(".")[0] in names


def private_names(tree):
    from_torch = dict(imports(tree))
    found = {part for _, path in imports(tree) for part in path.split(".")}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            if is_from_torch(node, from_torch) or node.attr not in OURS:
                found.add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            found |= {*node.value.split(".")} - OURS if " " not in node.value else set()
    return set(filter(PRIVATE.fullmatch, found)) - NOT_TORCHS


def node_names(tree):
    texts = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return {text for text in texts if isinstance(text, str) and NODE_NAME.fullmatch(text)}


def patching(tree):
    from_torch, found = dict(imports(tree)), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_from_torch(node, from_torch):
            if not isinstance(node.ctx, ast.Load) or ast.unparse(node) == "torch.ops":
                found.add(ast.unparse(node))
        elif isinstance(node, ast.Call | ast.ClassDef):
            for used in node.bases if isinstance(node, ast.ClassDef) else [node.func]:
                name = ast.unparse(used).rpartition(".")[2]
                sets = name in ("setattr", "delattr") and is_from_torch(node.args[0], from_torch)
                if sets or PATCHING.fullmatch(name):
                    found.add(name)
    return found


def test_nothing_outside_compat_patches_torch_or_uses_a_private_part():
    found = {}
    for path, tree in SOURCES.items():
        if COMPAT not in path.parents:
            named = set() if path == NAMES_NODES else node_names(tree)
            found[str(path.relative_to(PACKAGE))] = private_names(tree) | patching(tree) | named
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "from torch._dynamo import reset",
        "from torch.utils import _pytree",
        "import torch; torch._C._current_graph_task_id()",
        "tensor._version",
        "getattr(module, '_forward_hooks')",
        "node.name() == 'MulBackward0'",
        "import torch; torch.autograd.grad = mine",
        "from torch import Tensor; setattr(Tensor, 'backward', mine)",
        "import torch; torch.ops.aten.mm",
        "patches.FunctionPatch(owner, 'name')",
        "class Mine(TorchFunctionMode): pass",
        "register_module_forward_hook(mine)",
    ],
)
def test_the_scan_finds(source):
    tree = ast.parse(source)
    assert private_names(tree) | patching(tree) | node_names(tree)


def test_each_private_name_and_each_patch_in_compat_is_named_by_a_test():
    tests = [path for path in Path(__file__).parent.rglob("test_*.py") if path != Path(__file__)]
    named = set(re.findall(r"\w+", " ".join(path.read_text("utf-8") for path in tests)))
    used = {name for name in vars(patches) if name.isupper()}
    for path, tree in SOURCES.items():
        if COMPAT in path.parents:
            used |= private_names(tree) | node_names(tree)
    assert len(used) > 50
    assert used - named == set()
