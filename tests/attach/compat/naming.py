"""Makes a failing test name the parts of torch that it checks."""

import pytest


def uses(*symbols):
    """Puts the symbols into the test's id, so that a failure names them."""
    return pytest.mark.parametrize((), [pytest.param(id=" ".join(symbols))])
