import math
import os
import socket
import time
from dataclasses import replace

from gradsift.records import Model, Score, Trial, TrialRun, UnfinishedTrial
from gradsift.store import Writer, read_run, run_versions, save_trial
from gradsift.store.trials import list_trials, save_unfinished


def test_an_unfinished_trial_is_replaced_and_never_passes_for_a_finished_one(db):
    model = Model("Net", (), (), ())
    Writer(db, kind="apply", name=None, model=model, device="cpu", planned_steps=2).close(
        "finished"
    )
    runs = (TrialRun("baseline", 0, 2, run=1, score=math.inf, finished=True),)
    trial = UnfinishedTrial("a1", None, socket.gethostname(), os.getpid(), time.time(), runs)
    before = run_versions(db)
    save_unfinished(db, "a1", trial)
    save_unfinished(db, "a", other := replace(trial, key="a"))
    # This is how a finished trial's text names run 1.
    save_unfinished(db, "a1", stopped := replace(trial, stopped="a shape of [1,2]"))
    assert list_trials(db) == ([], [(other, "running"), (stopped, "stopped")])
    assert read_run(db, 1).trials == [] and run_versions(db) == before

    scores = (Score(1, 0.5),)
    save_trial(db, finished := Trial("{}", None, 2, "loss", "min", None, *[scores] * 3, ""))
    save_unfinished(db, "a", None)
    assert list_trials(db) == ([finished], [(stopped, "stopped")]) and run_versions(db) != before
