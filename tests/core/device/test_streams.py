import pytest

import ricci

pytestmark = pytest.mark.usefixtures("any_device")


def test_a_stream_reports_its_state():
    with ricci.Stream(priority=-1) as stream:
        ricci.zeros(1000, "int8")
    stream.synchronize()
    assert stream.done
    assert stream.__cuda_stream__() == (0, stream.handle)
    assert hex(stream.handle) in repr(stream)


def test_events_time_the_work_between_them():
    start = ricci.Event().record()
    ricci.zeros(1 << 20, "int8")
    end = ricci.Event().record()
    assert 0 < start.elapsed_ms(end) < 10_000
    assert end.done


def test_events_refuse_what_they_cannot_time():
    recorded = ricci.Event().record()
    with ricci.Event() as closed:
        closed.record()
    for end, message in (
        (ricci.Event(), "record"),
        (ricci.Event(timing=False).record(), "timing=True"),
        (closed, "closed"),
        (3, "later Event"),
    ):
        with pytest.raises(ricci.ArgumentError, match=message):
            recorded.elapsed_ms(end)


def test_an_unrecorded_event_is_done():
    event = ricci.Event()
    event.synchronize()
    ricci.Stream().wait(event)
    assert event.done


def test_wait_takes_events_streams_and_handles(standin, any_device):
    if any_device.is_reference:
        pytest.skip("reads the stand-in's log")
    waiter, other = ricci.Stream(), ricci.Stream()
    for awaited in (other.record(), other, other.handle, waiter):
        waiter.wait(awaited)
    assert standin.order() == [("wait", waiter.handle, other.handle)] * 3


@pytest.mark.parametrize(
    "misuse",
    [lambda: ricci.Stream("high"), lambda: ricci.Stream().wait(None), lambda: ricci.Event().record(-1)],
)
def test_bad_arguments_are_refused(misuse):
    with pytest.raises(ricci.ArgumentError):
        misuse()
