"""The table of element types agrees with NumPy."""

import numpy as np
import pytest

from ricci import dtypes


@pytest.mark.parametrize("name", [each.name for each in dtypes.ELEMENTS if each.is_integer])
def test_an_integer_types_limits(name):
    assert dtypes.BY_NAME[name].limits == (np.iinfo(name).min, np.iinfo(name).max)
