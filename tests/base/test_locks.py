"""Locks that a forked child finds free."""

from support.standin import run_script

SCRIPT = """
import os, threading
from ricci._base.locks import Lock

theirs, mine, is_held, is_done = Lock(), Lock(), threading.Event(), threading.Event()

def hold():
    with theirs:
        is_held.set()
        is_done.wait()

threading.Thread(target=hold).start()
is_held.wait()
with mine:
    child = os.fork()
if child:
    print(os.waitpid(child, 0)[1], theirs.acquire(blocking=False))
    is_done.set()
else:
    os._exit(not (theirs.acquire(blocking=False) and mine.acquire(blocking=False)))
"""


def test_only_the_child_finds_another_threads_lock_free():
    assert run_script(SCRIPT) == "0 False\n"
