"""`ricci.sanitize(nan=True)` names the line of a program that makes the first NaN."""

import numpy as np
import pytest

import ricci

SOURCE = """fn f(x: f32[3], shift: f32) -> f32[3] {
    let y = exp(x) * 2;
    let z = log(x + shift);
    y + z
}"""


@pytest.mark.parametrize("backend", ["numpy", "ptx"])
def test_the_line_that_makes_a_nan_is_named(device, backend):
    f, x = ricci.lang.loads(SOURCE, backend=backend).f, ricci.array(np.array([np.nan, 3, -2], "float32"))
    with ricci.sanitize(nan=True):
        assert np.isnan(f(x, 5.0).numpy()).tolist() == [True, False, False]
        with pytest.raises(ricci.HazardError, match=r"`log` makes a NaN from -1, at index \[2\], on line 3") as raised:
            f(x, 1.0)
    assert raised.value.kind == "nan" and "let z = log(x + shift)" in str(raised.value)
    with ricci.sanitize():
        assert np.isnan(f(x, 1.0).numpy()[2])
