"""Plain typed data that the parts hand each other.

`Model`, `Graph`, `Events` and `Trial` are stored as JSON, so a new field of any needs a default.
"""

from gradsift.records.event import Event, Events
from gradsift.records.finding import Finding, Severity
from gradsift.records.graph import Graph, Node
from gradsift.records.model import Branch, Engine, Model, Parameter, ancestors, label, some_of
from gradsift.records.probe import SCOPES, Level, PassTimes, Probe, RecurrentTiming
from gradsift.records.run import DETAILED_STEPS, RunData, RunInfo, RunKind, Status, once_per_run
from gradsift.records.series import Flags, Floats, Integers, Row, Series
from gradsift.records.statistics import (
    ACTIVATIONS,
    DEAD_AFTER,
    FORWARD_PASS,
    FP16_RANGE,
    HEADS,
    LOSS,
    MAGNITUDE_BINS,
    MAGNITUDE_EDGES,
    MEMORY,
    NORM_DECAY,
    SATURATED_AFTER,
    SAVED_ABOVE,
    TIMINGS,
    UPDATE_TIMES,
    ZERO_ROWS,
    Memory,
)
from gradsift.records.step import Kernel, Metric, Skip, Step, StepRecord
from gradsift.records.thinning import Thinning
from gradsift.records.trial import Mode, Score, Trial, TrialRun, UnfinishedTrial

__all__ = [
    "ACTIVATIONS",
    "DEAD_AFTER",
    "DETAILED_STEPS",
    "FORWARD_PASS",
    "FP16_RANGE",
    "HEADS",
    "LOSS",
    "MAGNITUDE_BINS",
    "MAGNITUDE_EDGES",
    "MEMORY",
    "NORM_DECAY",
    "SATURATED_AFTER",
    "SAVED_ABOVE",
    "SCOPES",
    "TIMINGS",
    "UPDATE_TIMES",
    "ZERO_ROWS",
    "Branch",
    "Engine",
    "Event",
    "Events",
    "Finding",
    "Flags",
    "Floats",
    "Graph",
    "Integers",
    "Kernel",
    "Level",
    "Memory",
    "Metric",
    "Mode",
    "Model",
    "Node",
    "Parameter",
    "PassTimes",
    "Probe",
    "RecurrentTiming",
    "Row",
    "RunData",
    "RunInfo",
    "RunKind",
    "Score",
    "Series",
    "Severity",
    "Skip",
    "Status",
    "Step",
    "StepRecord",
    "Thinning",
    "Trial",
    "TrialRun",
    "UnfinishedTrial",
    "ancestors",
    "label",
    "once_per_run",
    "some_of",
]
