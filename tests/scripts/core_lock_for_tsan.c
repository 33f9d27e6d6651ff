/* Tells ThreadSanitizer about the core lock, so that it can run on a Python that was not built with it.
 *
 * CPython releases and retakes that lock where the sanitizer cannot see. So this library stands before the sanitizer,
 * and makes each access under the lock acquire and release it. Any other access is passed on as it is. */
#include <Python.h>

void __tsan_acquire(void* address);
void __tsan_release(void* address);
void __tsan_read_range_pc(void* address, size_t size, void* pc);
void __tsan_write_range_pc(void* address, size_t size, void* pc);

#pragma weak PyThreadState_GetUnchecked /* a child process need not be Python */
#pragma weak PyCriticalSection_BeginMutex
#pragma weak PyMember_GetOne

static PyMutex* _Atomic core_lock;

void __wrap_PyCriticalSection_BeginMutex(PyCriticalSection* section, PyMutex* mutex) {
    PyCriticalSection_BeginMutex(section, core_lock = mutex);
}

/* A launch starts by loading a field, and CPython makes sure that it then sees all that was stored before. */
PyObject* __wrap_PyMember_GetOne(const char* owner, PyMemberDef* member) {
    PyObject* value = PyMember_GetOne(owner, member);
    __tsan_acquire((void*)&core_lock);
    return value;
}

static int is_locked(void) {
    enum { SUSPENDED = 1, TAGS = 3 };
    PyThreadState* thread = PyThreadState_GetUnchecked();
    for (uintptr_t tagged = thread ? thread->critical_section : 0; tagged && !(tagged & SUSPENDED);) {
        PyCriticalSection* section = (PyCriticalSection*)(tagged & ~(uintptr_t)TAGS);
        if (section->_cs_mutex == core_lock) return 1;
        tagged = section->_cs_prev;
    }
    return 0;
}

static void pass_on(void (*hook)(void*, size_t, void*), void* address, size_t size, void* pc) {
    int locked = is_locked();
    if (locked) __tsan_acquire((void*)&core_lock);
    hook(address, size, pc);
    if (locked) __tsan_release((void*)&core_lock);
}

#define HOOK(kind, size) \
    void __tsan_##kind##size(void* at) { pass_on(__tsan_##kind##_range_pc, at, size, __builtin_return_address(0)); }
#define HOOKS(kind)                                                                \
    HOOK(kind, 1) HOOK(kind, 2) HOOK(kind, 4) HOOK(kind, 8) HOOK(kind, 16)         \
    void __tsan_##kind##_range(void* at, size_t size) {                            \
        pass_on(__tsan_##kind##_range_pc, at, size, __builtin_return_address(0));  \
    }
HOOKS(read)
HOOKS(write)
