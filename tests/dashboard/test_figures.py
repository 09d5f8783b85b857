import dataclasses

import numpy as np

from gradsift.dashboard import figures
from gradsift.records import Series
from gradsift.store import read_run


def test_thinning_a_long_run_hides_no_spike_and_no_nan(runs_db):
    data = read_run(runs_db, 1)
    values = np.ones((10_000, len(data.model.parameters)))
    values[1234, 0], values[7777, 1] = 500, np.nan
    norms = Series(np.arange(10_000), values, np.ones(values.shape, bool))
    data = dataclasses.replace(data, series={**data.series, "grad_norm": norms})
    shades, broken = figures.statistic_map(data, "grad_norm").data
    assert len(shades.x) <= 400
    assert shades.customdata[0].max() == 500
    [[row, column]] = np.argwhere(broken.z == 1)
    assert (broken.y[row], broken.x[column]) == ("positions", 7775)


def test_every_statistic_draws_in_execution_order(runs_db):
    data = read_run(runs_db, 1)
    for name in figures.STATISTICS:
        [shades] = figures.statistic_map(data, name).data
        assert shades.y == data.model.layers
        assert np.isfinite(shades.z[:, -1]).all()
