"""Short ways to test programs in the Ricci language."""

import numpy as np
import pytest

import ricci.lang

MARK = "§"  # stands before the place where an error must be reported


def each(function, tree, *others):
    if isinstance(tree, dict):
        return {name: each(function, part, *(other[name] for other in others)) for name, part in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)(each(function, *parts) for parts in zip(tree, *others, strict=True))
    return function(tree, *others)


def leaves(tree):
    found = []
    each(found.append, tree)
    return found


def on_host(tree):
    return each(ricci.Array.numpy, tree)


def assert_close(got, want, tolerance=1e-5):
    def compare(array, expected):
        assert array.shape == np.shape(expected)
        np.testing.assert_allclose(array.numpy().astype("f8"), np.asarray(expected, "f8"), tolerance, tolerance)

    each(compare, got, want)


def errors_of(source):
    """The text of the errors, which must be at the marks and nowhere else."""
    with pytest.raises(ricci.lang.CompileError) as caught:
        ricci.lang.loads(source.replace(MARK, ""))
    marked = [
        f"<source>:{number}:{len(''.join(line.split(MARK)[: count + 1])) + 1}"
        for number, line in enumerate(source.split("\n"), 1)
        for count in range(line.count(MARK))
    ]
    lines = str(caught.value).splitlines()
    places = [lines[at + 1].split("--> ")[1] for at, line in enumerate(lines) if line.startswith("error: ")]
    assert places == marked, str(caught.value)
    return str(caught.value)
