# cython: language_level=3
from fastshard.vision._sources cimport Source


def decode(Source source, Py_ssize_t top, Py_ssize_t left, Py_ssize_t height, Py_ssize_t width):
    """Decodes a rectangle and drops it: with a stride of zero, each row overwrites the last."""
    if not source.select(top, top + height, left, left + width):
        return False
    cdef bytearray row = bytearray(4 * source.span + 64)
    return source.read(row, height, 0, 0)
