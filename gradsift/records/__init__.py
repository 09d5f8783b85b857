"""Plain typed data that the parts hand each other.

`Model`, `Graph` and `Trial` are stored as JSON, so a field added to any part needs a default.
"""

from gradsift.records.finding import Finding, Severity
from gradsift.records.graph import Graph, Node
from gradsift.records.model import Branch, Engine, Model, Parameter, ancestors, label, some_of
from gradsift.records.probe import SCOPES, Level, PassTimes, Probe, RecurrentTiming
from gradsift.records.run import RunData, RunInfo, RunKind, Status
from gradsift.records.series import Flags, Floats, Integers, Row, Series
from gradsift.records.statistics import (
    FORWARD_PASS,
    HEADS,
    LOSS,
    MAGNITUDE_BINS,
    MAGNITUDE_EDGES,
    NORM_DECAY,
    TIMINGS,
)
from gradsift.records.step import Kernel, Metric, Skip, Step, StepRecord
from gradsift.records.trial import Mode, Score, Trial

__all__ = [
    "FORWARD_PASS",
    "HEADS",
    "LOSS",
    "MAGNITUDE_BINS",
    "MAGNITUDE_EDGES",
    "NORM_DECAY",
    "SCOPES",
    "TIMINGS",
    "Branch",
    "Engine",
    "Finding",
    "Flags",
    "Floats",
    "Graph",
    "Integers",
    "Kernel",
    "Level",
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
    "Trial",
    "ancestors",
    "label",
    "some_of",
]
