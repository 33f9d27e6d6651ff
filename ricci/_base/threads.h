/* What the core needs on a Python without the GIL. With the GIL, each of these is the plain C that it stands for.
 * docs/internals/threads.md has the rules. */
#ifndef RICCI_THREADS_H
#define RICCI_THREADS_H

#include <Python.h>
#include <stdint.h>
#include <string.h>

#ifdef Py_GIL_DISABLED

#include <stdatomic.h>

#define RICCI_FREE_THREADED 1
#define RICCI_SHARED(type) _Atomic(type)
#define RICCI_PER_THREAD _Thread_local
typedef PyMutex ricci_mutex;

/* The two markers are not defined here. build_support/core_lock.py replaces them, so a build without it fails. */

static inline uint64_t ricci_increment_word(_Atomic(uint64_t)* word) { return atomic_fetch_add(word, 1) + 1; }

static inline void ricci_raise_word(_Atomic(uint64_t)* word, uint64_t value) {
    uint64_t seen = atomic_load(word);
    while (seen < value && !atomic_compare_exchange_weak(word, &seen, value)) {}
}

/* A field is read and written as one of `__slots__` is, which CPython makes safe without a lock for the reader. */
static inline PyMemberDef ricci_member(PyObject* owner, void* field) {
    return (PyMemberDef){"field", Py_T_OBJECT_EX, (char*)field - (char*)owner, 0, NULL};
}

static inline PyObject* ricci_load_field(PyObject* owner, void* field) {
    PyMemberDef member = ricci_member(owner, field);
    return PyMember_GetOne((const char*)owner, &member);
}

static inline int ricci_store_field(PyObject* owner, void* field, PyObject* value) {
    PyMemberDef member = ricci_member(owner, field);
    PyUnstable_EnableTryIncRef(value);
    return PyMember_SetOne((char*)owner, &member, value);
}

/* CPython takes so large a count to mean that, if this thread made the object. */
#define ricci_make_immortal(object) Py_SET_REFCNT(object, (Py_ssize_t)UINT32_MAX + 1)

#define ricci_weak_reference(target) PyWeakref_NewRef(target, NULL)

static inline PyObject* ricci_referent(PyObject* reference) {
    PyObject* target = NULL;
    return reference == Py_None || PyWeakref_GetRef(reference, &target) == 0 ? Py_None : target;
}

static inline PyObject* ricci_snapshot(PyObject* value) {
    if (PyDict_CheckExact(value)) return PyDict_Copy(value);
    return PyList_CheckExact(value) ? PyList_AsTuple(value) : Py_NewRef(value);
}

#else

#define RICCI_FREE_THREADED 0
#define RICCI_SHARED(type) type
#define RICCI_PER_THREAD
typedef char ricci_mutex;

#define ricci_hold_core_lock()
#define ricci_skip_core_lock()

static inline uint64_t ricci_increment_word(uint64_t* word) { return ++*word; }

static inline void ricci_raise_word(uint64_t* word, uint64_t value) { *word = *word < value ? value : *word; }

/* A field points to its own class's struct, so C's aliasing rules forbid reaching it through a `PyObject**`. */
static inline PyObject* ricci_load_field(PyObject* owner, void* field) {
    PyObject* value;
    memcpy(&value, field, sizeof value);
    return Py_NewRef(value);
}

static inline int ricci_store_field(PyObject* owner, void* field, PyObject* value) {
    PyObject* old;
    memcpy(&old, field, sizeof old);
    Py_INCREF(value);
    memcpy(field, &value, sizeof value);
    Py_DECREF(old);
    return 0;
}

/* An address is enough, because its object's finalizer removes it before any other thread can run. */
#define ricci_weak_reference(target) PyLong_FromSize_t((size_t)(target))

static inline PyObject* ricci_referent(PyObject* reference) {
    return Py_NewRef(reference == Py_None ? Py_None : (PyObject*)PyLong_AsSize_t(reference));
}

#define ricci_snapshot(value) Py_NewRef(value)
#define ricci_make_immortal(object)

#endif

typedef RICCI_SHARED(int) ricci_shared_int;
typedef RICCI_SHARED(unsigned) ricci_shared_unsigned;
typedef RICCI_SHARED(Py_ssize_t) ricci_shared_count;
typedef RICCI_SHARED(uint64_t) ricci_shared_word;
typedef RICCI_SHARED(void*) ricci_shared_pointer;

/* Cython cannot take the address of a field that holds an object, so each such field gets two macros made of these. */
#define RICCI_LOAD(owner, name) ricci_load_field((PyObject*)(owner), &(owner)->name)
#define RICCI_STORE(owner, name, value) ricci_store_field((PyObject*)(owner), &(owner)->name, (PyObject*)(value))

#endif
