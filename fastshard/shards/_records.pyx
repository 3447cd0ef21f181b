"""A sample in the spool: a series of pieces, each after its length. They are its key, then each field's name and data.

An error is a single piece, pickled.
"""

from cpython.buffer cimport PyBUF_SIMPLE, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_GET_SIZE
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from fastshard.tar._parser cimport decode_name

import pickle


def pieces_of(item):
    """The pieces, and the record's size."""
    cdef list pieces
    cdef int64_t size = 0
    if type(item) is dict:
        pieces = [(<str> item["__key__"]).encode("utf-8", "surrogateescape")]
        for name, data in (<dict> item).items():
            if type(data) is bytes:
                pieces += (<str> name).encode("utf-8", "surrogateescape"), data
    else:
        pieces = [pickle.dumps(item, 5)]
    for piece in pieces:
        size += 8 + PyBytes_GET_SIZE(piece)
    return pieces, size


def write_record(list pieces, target, int64_t offset):
    cdef Py_buffer buffer
    cdef int64_t size
    PyObject_GetBuffer(target, &buffer, PyBUF_WRITABLE)
    try:
        for piece in pieces:
            size = len(<bytes?> piece)
            if not 0 <= offset <= buffer.len - 8 - size:
                raise ValueError("the record does not fit")
            memcpy(<char*> buffer.buf + offset, &size, 8)
            memcpy(<char*> buffer.buf + offset + 8, PyBytes_AS_STRING(piece), size)
            offset += 8 + size
    finally:
        PyBuffer_Release(&buffer)


cdef const char* next_piece(const char** at, const char* end, int64_t* size) except NULL:
    size[0] = -1
    if end - at[0] >= 8:
        memcpy(size, at[0], 8)
    if not 0 <= size[0] <= end - at[0] - 8:
        raise ValueError("a record in the spool is damaged")
    at[0] += 8 + size[0]
    return at[0] - size[0]


def read_record(source, int64_t offset, int64_t length, str url):
    cdef Py_buffer buffer
    cdef int64_t size
    cdef const char* at
    cdef const char* end
    cdef const char* piece
    PyObject_GetBuffer(source, &buffer, PyBUF_SIMPLE)
    try:
        if not 0 <= offset <= buffer.len - length:
            raise ValueError("the record lies outside the spool")
        at = <const char*> buffer.buf + offset
        end = at + length
        piece = next_piece(&at, end, &size)
        if at == end:
            return pickle.loads(piece[:size])
        sample = {"__key__": decode_name(piece, size), "__url__": url}
        while at < end:
            piece = next_piece(&at, end, &size)
            name = decode_name(piece, size)
            piece = next_piece(&at, end, &size)
            sample[name] = piece[:size]
        return sample
    finally:
        PyBuffer_Release(&buffer)
