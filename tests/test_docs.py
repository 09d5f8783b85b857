"""The README and the docs: every snippet runs, every command exists, every link leads somewhere."""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import textwrap
import warnings
from itertools import dropwhile, takewhile
from pathlib import Path

import pytest
import torch
import typer.main

import gradsift
from gradsift.advisor.findings import CHECKS
from gradsift.cli import app
from gradsift.demo.gpt import GPT
from gradsift.policy.rules import RULES
from gradsift.statistics import STATISTICS
from tests import zoo
from tests.command import cli
from tests.forking import FORKED_PYTHON

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
COMMANDS = typer.main.get_command(app).commands
STEPS = 30

#: Programs that are not run, and why. The files and commands that they name must exist.
NOT_RUN = {
    "make": "it installs from the network, and runs these tests",
    "pip": "it installs from the network",
    "apt-get": "it installs from the network",
    "docker": "it needs a container engine",
    "export": "it points at a database server",
    "python": "a benchmark takes minutes, and other tests run the slower examples",
    "torchrun": "the tests of many processes start their own",
}
#: The README's example of a faulty run. It is quick, so it does run here.
FAULTY_RUN = "examples/diagnose.py"
#: These serve until Ctrl-C, so here they are only parsed. Other tests start them.
SERVERS = {"dashboard", "demo"}
#: So is this one, which trains many times.
SLOW = {"trial"}
#: Python that needs a process group is only compiled.
DISTRIBUTED = re.compile(r"DistributedDataParallel|\bDDP\(|fully_shard")

SCRIPT = """
import torch
model = torch.nn.ModuleDict({name: torch.nn.Linear(4, 4) for name in ('tokens', 'head')})
optimizer = torch.optim.SGD(model.parameters())
for _ in range(3):
    model.head(model.tokens(torch.ones(4))).sum().backward()
    optimizer.step()
"""


class Hybrid(GPT):
    """Has every layer that the docs' policies name."""

    def __init__(self):
        super().__init__(zoo.VOCABULARY, zoo.LENGTH, 16, 2)
        self.rnn = torch.nn.GRU(zoo.VOCABULARY, zoo.VOCABULARY, batch_first=True)

    def forward(self, ids):
        unpadded = torch.arange(zoo.LENGTH)[:, None] < zoo.LENGTH - 2
        return self.rnn(super().forward(ids) * unpadded)[0]


def text_of(page):
    return page.read_text("utf-8")


def prose_of(page):
    return FENCE.sub("", text_of(page))


def each_page(test):
    return pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)(test)


@pytest.fixture(scope="module")
def readers_db(runs_db, tmp_path_factory):
    """What a reader has after the README, and the runs that the page on trials compares."""
    db = shutil.copy(runs_db, tmp_path_factory.mktemp("docs") / "runs.db")
    for name in ("BASELINE", "POLICY", "CONTROL"):
        case, model, optimizer = zoo.start("mlp")
        plain = gradsift.Policy(format=1, rules=())
        with gradsift.apply(model, optimizer, plain, db=db, name=name) as run:
            for step in range(5):
                zoo.train(case, model, optimizer, 1, run)
                run.log(accuracy=step / 4)
    return db


@pytest.fixture(autouse=True)
def restored_lists():
    """The guide to extending gradsift adds to these."""
    saved = [(entries, entries.copy()) for entries in (RULES, STATISTICS, CHECKS)]
    yield
    for entries, before in saved:
        entries[:] = before


def run_python(code):
    if DISTRIBUTED.search(code):
        compile(code, "snippet", "exec")
        return
    case, model, optimizer = zoo.start("pre_ln")

    def build(steps, seed):
        return *zoo.start("pre_ln", seed)[1:], None

    def step(model, optimizer, schedule):
        zoo.train(case, model, optimizer, 1)
        return 1.0

    readers_own = {
        "gradsift": gradsift,
        "model": model,
        "optimizer": optimizer,
        "train": lambda: zoo.train(case, model, optimizer, STEPS),
        "build": build,
        "step": step,
        "evaluate": case.loss,
    }
    exec(re.sub(r"total_steps=[\d_]+", f"total_steps={STEPS}", code), readers_own)


def run_policy(text):
    """A policy, or a list of its rules, has to pass `check` and then skip something."""
    Path("snippet.yaml").write_text(f"format: 1\nrules:\n{text}" if text[0] == "-" else text)
    cli("check", "snippet.yaml")
    case = zoo.ModelCase(Hybrid, zoo.tokens)
    model = case.new()
    optimizer = torch.optim.AdamW(model.parameters())
    with warnings.catch_warnings():
        # So small a model meets the guards, and is not the one that a policy came from.
        warnings.filterwarnings("ignore", ".*(guard|was made for)", gradsift.GradsiftWarning)
        with gradsift.apply(model, optimizer, "snippet.yaml", total_steps=STEPS, db="snippet.db"):
            zoo.train(case, model, optimizer, STEPS)
    kinds = {rule.kind for rule in gradsift.Policy.load("snippet.yaml").rules}
    # Whether a gradient is ever quiet is up to the data.
    assert set(gradsift.load("snippet.db").frame("skips").rule) >= kinds - {"magnitude"}


def run_shell(text):
    lines = re.sub(r"\$\(.*?\)", "0", text).replace("\\\n", " ").replace("&&", "\n").splitlines()
    for line in lines:
        words = list(dropwhile(re.compile(r"\w+=").match, shlex.split(line, comments=True)))
        if words[:1] == ["gradsift"]:
            run_gradsift(words[1:])
        elif words == ["python", FAULTY_RUN]:
            runpy.run_path(ROOT / FAULTY_RUN)
        elif words:
            assert words[0] in NOT_RUN, f"Run {line!r} here, or say in NOT_RUN why not."
            check_mention(words)


def run_gradsift(arguments):
    if arguments[0] in SERVERS | SLOW:
        COMMANDS[arguments[0]].make_context(arguments[0], arguments[1:])
    elif arguments[0] == "run":  # It takes over its process.
        subprocess.run([FORKED_PYTHON, "-m", "gradsift", *arguments], check=True, timeout=300)
    else:
        cli(*arguments)


def check_mention(words):
    """A command line that is not run, and may be only part of one."""
    for word in words:
        if word.startswith(("benchmarks/", "examples/", "docs/")):
            assert (ROOT / word).exists()
    if words[0] == "make" and words[1:]:
        assert f"\n{words[1]}:" in text_of(ROOT / "Makefile")
    if "gradsift" in words[:-1] and words[0] in ("gradsift", "python", "torchrun"):
        name, *rest = words[words.index("gradsift") + 1 :]
        known = {flag for parameter in COMMANDS[name].params for flag in parameter.opts}
        ours = takewhile(lambda word: not word.endswith(".py"), rest)
        assert {word.partition("=")[0] for word in ours if word.startswith("-")} <= known, words


RUNNERS = {"python": run_python, "yaml": run_policy, "sh": run_shell}


@each_page
def test_a_pages_snippets_run_in_order(page, readers_db):
    text = text_of(page)
    if page.name != "README.md":
        shutil.copy(readers_db, "gradsift.db")
    if not any("-o policy.yaml" in code for _, code in FENCE.findall(text)):
        Path("policy.yaml").write_text("format: 1\nrules: [{kind: freeze, layers: tokens}]")
    Path("train.py").write_text(SCRIPT)
    for language, code in FENCE.findall(text):
        if language not in ("", "text"):  # Diagrams, and output.
            RUNNERS[language](textwrap.dedent(code))


@each_page
def test_the_commands_in_a_pages_prose_exist(page):
    for span in re.findall(r"`([^`]+)`", prose_of(page)):
        check_mention(span.split() or [""])


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_a_pages_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_leads_to_every_page():
    paths = [page.relative_to(ROOT).as_posix() for page in PAGES[1:]]
    assert [path for path in paths if f"({path})" not in text_of(PAGES[0])] == []


def test_the_readme_shows_what_the_report_says_of_the_faulty_run():
    run_shell(f"python {FAULTY_RUN}")
    findings = json.loads(cli("report", "--json"))["findings"]
    problems = [(one["kind"], one["layers"]) for one in findings if one["severity"] != "info"]
    assert problems == [("not_in_optimizer", ["head"])]
    shown = next(code for language, code in FENCE.findall(text_of(PAGES[0])) if language == "text")
    assert " ".join(shown.split()) in " ".join(cli("report").split())
