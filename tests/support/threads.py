"""Runs a call in another thread."""

import contextvars
import threading


def in_another_thread(function, *args):
    """The thread has none of this one's `with` blocks, which a free-threaded Python would otherwise pass on."""
    thread = threading.Thread(target=contextvars.Context().run, args=(function, *args))
    thread.start()
    thread.join()
