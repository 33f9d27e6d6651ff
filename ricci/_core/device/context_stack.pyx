"""The open `with` blocks of each thread and asyncio task."""

from contextvars import ContextVar

cimport cython
from cpython.contextvars cimport get_value


cdef extern from *:
    """
    /* The running frame if it is a generator's or a coroutine's, which may be resumed in another thread. */
    static void* ricci_movable_frame(void) {
        PyFrameObject* frame = PyEval_GetFrame();
        if (!frame) return NULL;
        PyCodeObject* code = PyFrame_GetCode(frame);
        int can_move = code->co_flags & (CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR);
        Py_DECREF(code);
        return can_move ? frame : NULL;
    }
    """
    void* movable_frame "ricci_movable_frame"() noexcept


@cython.final
cdef class Block:
    """One `with` statement. Every context that has a copy of it sees it close."""

    cdef object item  # None once closed
    cdef void* frame  # only compared


cdef extern from *:
    """
    #define ricci_load_item(block) RICCI_LOAD(block, item)
    #define ricci_store_item(block, value) RICCI_STORE(block, item, value)
    """
    object load_item "ricci_load_item"(Block block)
    int store_item "ricci_store_item"(Block block, object item) except -1


cdef class ContextStack:
    """`count` has the open blocks of all threads, so that a launch can skip the lookup when it is zero."""

    cdef list entered(self):
        """The items of this context's open blocks, innermost last."""
        cdef Block block
        return [item for block in <tuple>get_value(self.variable, ()) if (item := load_item(block)) is not None]

    cdef int push(self, object item) except -1:
        cdef Block block = Block.__new__(Block), outer
        block.frame = movable_frame()
        store_item(block, item)
        self.variable.set((*[outer for outer in <tuple>get_value(self.variable, ()) if outer.item is not None], block))
        self.open_blocks[block] = None
        self.count[0] += 1
        return 0

    cdef int pop(self, object item) except -1:
        """Closes the block that is being left, even if it was entered in another thread or task."""
        cdef void* frame = movable_frame()
        cdef tuple own = get_value(self.variable, ())
        cdef Block block = find_block(own, item, frame, True)
        if block is None:
            everyones = tuple(self.open_blocks)
            block = find_block(everyones, item, frame, True) if frame != NULL else None
            block = block or find_block(own, item, NULL, False) or find_block(everyones, item, NULL, False)
        if block is not None:
            store_item(block, None)
            del self.open_blocks[block]
            self.count[0] -= 1
        return 0


cdef Block find_block(tuple blocks, object item, void* frame, bint must_match_frame):
    cdef Block block
    for block in reversed(blocks):
        if block.item is item and (block.frame == frame or not must_match_frame):
            return block
    return None


cdef ContextStack new_context_stack(str name, shared_count* count):
    cdef ContextStack stack = ContextStack()
    stack.variable, stack.open_blocks, stack.count = ContextVar(name), {}, count
    return stack
