"""Another library's work, captured once, among a batch's launches."""

import ctypes

import pytest

import ricci
from ricci._core.launch.library import Function
from ricci._core.launch.subgraph import Subgraph

NAME = ctypes.create_string_buffer(bytes(8) + b"theirs")  # the stand-in's kernel is a link and a name


def test_a_subgraph_is_captured_once_and_runs_in_every_way(standin):
    saxpy = ricci.load("examples/saxpy.ptx").kernel("saxpy", "f32 a, const f32* x, f32* y, i32 n")
    x, streams = ricci.zeros(4, "float32"), []

    def queue(stream):
        streams.append(stream)
        assert standin.library.cuLaunchKernel(NAME, 1, 1, 1, 1, 1, 1, 0, ctypes.c_size_t(stream), None, None) == 0

    theirs = Function(x.device, 0, None, Subgraph(x.device, queue))

    def submit():
        with ricci.Batch() as batch:
            batch.add(saxpy[1, 4], 1.0, x, x, 4)
            batch._add_subgraph(theirs, "theirs")
            batch.add(saxpy[1, 4], 2.0, x, x, 4)

    def seen():
        return [entry.get("kernel", entry["call"]) for entry in standin.log("launch", "graph", "child")]

    assert seen() == []
    submit()
    assert seen() == ["saxpy", "graph", "theirs", "saxpy"]
    submit()
    submit()
    assert seen() == ["child", *["graph", "saxpy", "theirs", "saxpy"] * 2]
    with ricci.Stream() as stream:
        standin.set(capturing=stream.handle)
        submit()
        standin.set(capturing=0)
    assert seen() == ["saxpy", "child", "saxpy"]
    with ricci.capture() as graph:
        submit()
    theirs = None
    graph.launch()
    assert seen() == ["child", "graph", "saxpy", "theirs", "saxpy"]
    assert len(streams) == 1


def test_an_error_ends_the_capture(standin):
    with pytest.raises(ZeroDivisionError):
        Subgraph(ricci.device(0), lambda stream: 1 / 0)
    standin.fail("cuGraphInstantiateWithFlags", 2)
    with pytest.raises(ricci.CudaError, match="Making a graph"):
        Subgraph(ricci.device(0), lambda stream: None)
