"""The path from a tuned function's call to the function, once its candidate is known."""

from numbers import Number

from cpython.object cimport PyObject, PyObject_Call

from ricci._core.device.device cimport current
from ricci._core.memory.views cimport FORM_OTHER, Reader, find_reader
from ricci.tracing.keys cimport Key, add_array, add_word, is_key, key_bytes, start_key

from ricci.tuning.identity import counts_by_value


cdef extern from *:
    """
    static inline int ricci_bit_length(unsigned long long n) {
        int bits = 0;
        for (int step = 32; step; step /= 2) if (n >> step) n >>= step, bits += step;
        return bits + (int)n;
    }
    """
    int bit_length "ricci_bit_length"(unsigned long long number) noexcept
    long long read_int "PyLong_AsLongLongAndOverflow"(object value, int* overflow) noexcept

cdef enum:
    MAX_KEYS = 4096

cdef enum:  # what a key's next words describe; any larger word is an object's id
    ARRAY
    KEYWORD
    FLOAT
    ITEMS
    INTEGER  # plus its bits

cdef dict values_count = {}  # by type
cdef object UNKNOWN = object()


cdef class Choices:
    """A subclass supplies `_choose(args, keywords)`, whose answer this keeps for calls that are alike."""

    cdef object function
    cdef dict entries  # each has its key, its candidate, and the objects whose ids are in the key
    cdef tuple latest

    def __init__(self, function):
        self.function, self.entries = function, {}

    def __call__(self, *args, **keywords):
        cdef Key key
        cdef tuple entry = None
        cdef list kept
        if read_key(&key, args, keywords, None):
            entry = self.latest
            if entry is None or not is_key(&key, <bytes>entry[0]):
                entry = self.latest = self.entries.get(key_bytes(&key))
        if entry is not None:
            candidate = entry[1]
        else:
            candidate, kept = self._choose(args, keywords), []
            if read_key(&key, args, keywords, kept):
                if len(self.entries) >= MAX_KEYS:
                    self.entries.clear()
                self.entries[key_bytes(&key)] = key_bytes(&key), candidate, kept
        return PyObject_Call(self.function, args, {**keywords, **candidate} if keywords else candidate)


cdef inline bint read_key(Key* key, tuple args, dict keywords, list kept) except -1:
    """Returns False for arguments that only Python can describe."""
    start_key(key)
    for value in args:
        if not add_value(key, value, kept):
            return False
    if keywords and not add_pairs(key, keywords, kept):
        return False
    return key.has_device or add_word(key, current().slot)


cdef bint add_pairs(Key* key, dict pairs, list kept) except -1:
    for name, value in pairs.items():
        if not (add_word(key, KEYWORD) and add_value(key, name, kept) and add_value(key, value, kept)):
            return False
    return True


cdef inline object identity_of(object value):
    """The value if it counts, or else its type. None for a number, whose size may count."""
    kind = type(value)
    if (counts := values_count.get(kind, UNKNOWN)) is UNKNOWN:
        if len(values_count) >= MAX_KEYS:
            values_count.clear()
        counts = values_count[kind] = None if isinstance(value, Number) else counts_by_value(value)
    return None if counts is None else value if counts else kind


cdef inline bint add_value(Key* key, object value, list kept) except -1:
    cdef Reader reader
    cdef int overflow = 0
    cdef long long number
    cdef unsigned long long word
    if type(value) is float:
        word = FLOAT
    elif type(value) is int:
        number = read_int(value, &overflow)
        word = INTEGER + (65 if overflow else bit_length(-<unsigned long long>number if number < 0 else number))
    elif value is None or type(value) is bool or type(value) is str:
        word = <size_t><PyObject*>value
        if kept is not None:
            kept.append(value)
    elif type(value) is tuple or type(value) is list:
        if not add_word(key, ITEMS) or not add_word(key, len(value)):  # a full key also ends a list that holds itself
            return False
        for item in value:
            if not add_value(key, item, kept):
                return False
        return True
    elif type(value) is dict:
        return add_word(key, ITEMS) and add_word(key, 2 * len(value)) and add_pairs(key, value, kept)
    else:
        find_reader(value, &reader)
        if reader.form < FORM_OTHER:
            return add_word(key, ARRAY) and add_array(key, value, &reader)
        if isinstance(value, (tuple, list, dict)) or (known := identity_of(value)) is None:
            return False
        word = <size_t><PyObject*>known | (known is not value)
        if kept is not None:
            kept.append(known)
    return add_word(key, word)
