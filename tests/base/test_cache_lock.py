"""The lock around making a cache entry, under Ctrl-C, signal handlers and forks."""

import fcntl
import inspect
import itertools
import signal
import sys

import pytest
from support.standin import run_script

from ricci._base import cache, cache_lock

KEY = cache.key_of("entry")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RICCI_CACHE_DIR", str(tmp_path))


def is_taken():
    with (cache.directory() / "locks" / KEY[:3]).open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def test_it_is_held_inside_the_block_and_released_after_an_error():
    with pytest.raises(ZeroDivisionError), cache_lock.held(KEY):
        assert is_taken()
        raise ZeroDivisionError
    assert not is_taken()


def test_a_handler_does_not_wait_for_the_block_that_it_interrupted(monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: pytest.fail("it waited"))
    with cache_lock.held(KEY):
        with cache_lock.held(KEY):
            pass
        assert is_taken()


def test_ctrl_c_ends_the_wait(monkeypatch):
    with cache_lock.held(KEY):
        pass
    monkeypatch.setattr("time.sleep", lambda seconds: signal.raise_signal(signal.SIGINT))
    with (cache.directory() / "locks" / KEY[:3]).open("ab") as other:
        fcntl.flock(other, fcntl.LOCK_EX)
        with pytest.raises(KeyboardInterrupt), cache_lock.held(KEY):
            pytest.fail("it did not wait")
    with cache_lock.held(KEY):
        assert is_taken()


def test_ctrl_c_at_any_place_arrives_and_leaves_the_lock_free():
    def hook(frame, event, argument):
        is_ours = frame.f_code.co_filename == cache_lock.__file__ and event == "c_return"
        is_entering_a_call = frame.f_back.f_code.co_filename == cache_lock.__file__ and event == "call"
        if (is_ours or is_entering_a_call) and next(seen) == place:
            raised.append(place)
            raise KeyboardInterrupt

    with cache_lock.held(KEY):
        pass
    for place in itertools.count():
        seen, raised = itertools.count(), []
        try:
            sys.setprofile(hook)
            with cache_lock.held(KEY):
                pass
        except KeyboardInterrupt:
            assert not is_taken(), place
        else:
            assert not raised and place > 5
            return
        finally:
            sys.setprofile(None)


def test_a_child_forked_meanwhile_neither_keeps_nor_frees_the_parents_lock(tmp_path):
    script = f"""
import fcntl, os, signal, sys, threading, warnings
from ricci._base import cache, cache_lock
warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
KEY = {KEY!r}
{inspect.getsource(is_taken)}
has_lock, may_leave = threading.Event(), threading.Event()
def hold():
    with cache_lock.held(KEY):
        has_lock.set()
        may_leave.wait()
holder = threading.Thread(target=hold)
holder.start()
has_lock.wait()
if not os.fork():
    sys.exit()
os.wait()
print(is_taken(), flush=True)
if not os.fork():
    signal.alarm(60)
    with cache_lock.held(KEY):
        print(is_taken(), flush=True)
    os._exit(0)
may_leave.set()
holder.join()
print(os.wait()[1], is_taken())
"""
    assert run_script(script, RICCI_CACHE_DIR=tmp_path).split() == ["True", "True", "0", "False"]
