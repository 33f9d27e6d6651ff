# The structures of XLA's foreign function interface that a handler uses. Later versions only add fields at the end.

from libc.stdint cimport int64_t, uint32_t


cdef enum:
    METADATA_EXTENSION = 1
    SCALAR_ATTRIBUTE = 3
    INTERNAL_ERROR = 13
    MAY_BE_CAPTURED = 1  # a trait: XLA may record the handler's work in a CUDA graph


cdef struct Extension:
    size_t size
    int kind
    Extension* next


cdef struct Version:
    size_t size
    Extension* extensions
    int major, minor


cdef struct Metadata:
    size_t size
    Version version
    uint32_t traits


cdef struct MetadataExtension:
    Extension base
    Metadata* metadata


cdef struct Buffer:
    size_t size
    Extension* extensions
    int dtype
    void* data


cdef struct Buffers:
    size_t size
    Extension* extensions
    int64_t count
    int* kinds
    Buffer** items


cdef struct Scalar:
    int dtype
    void* value


cdef struct Attributes:
    size_t size
    Extension* extensions
    int64_t count
    int* kinds
    void* names
    Scalar** items


cdef struct ErrorRequest:
    size_t size
    Extension* extensions
    const char* message
    int code


cdef struct StreamRequest:
    size_t size
    Extension* extensions
    void* context
    void* stream


cdef struct DeviceRequest:
    size_t size
    Extension* extensions
    void* context
    int index


cdef struct Functions:
    size_t size
    Extension* extensions
    Version version
    void* internal
    void* (*create_error)(ErrorRequest*) noexcept nogil
    void* unused[3]
    void* (*get_stream)(StreamRequest*) noexcept nogil
    void* further_unused[12]
    void* (*get_device)(DeviceRequest*) noexcept nogil


cdef struct CallFrame:
    size_t size
    Extension* extensions
    Functions* functions
    void* context
    int stage
    Buffers arguments, results
    Attributes attributes
