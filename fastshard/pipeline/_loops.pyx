"""The per-sample loops, where the interpreter would cost more than the work."""

cimport cython
from cpython.dict cimport PyDict_GetItem
from cpython.ref cimport Py_INCREF, PyObject
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM


def mapped(source, apply, losses):
    """Yields `apply(sample)` for each sample, but for those where it gives None or raises and `losses` goes on."""
    cdef bint passed = False
    cdef list outbox = []
    for sample in source:
        try:
            sample = apply(sample)
        except Exception as error:
            if losses.survive(error):
                continue
            return
        if sample is None:
            losses.drop()
            continue
        if not passed:
            passed = losses.passed = True
        # A batch that this frame still held would have to be copied before it is sent.
        outbox.append(sample)
        sample = None
        yield outbox.pop()


@cython.final
cdef class Picker:
    """Decodes a sample straight into a tuple. Whatever is out of the ordinary goes to `fallback`.

    `size` is the number of entries that a sample has when `fields` are all it holds.
    """

    cdef tuple fields, decoders
    cdef Py_ssize_t size
    cdef object fallback

    def __cinit__(self, tuple fields, tuple decoders, Py_ssize_t size, fallback):
        self.fields, self.decoders, self.size, self.fallback = fields, decoders, size, fallback

    def pick(self, sample):
        values = None
        if type(sample) is dict and len(<dict> sample) == self.size:
            try:
                values = self._decode(sample)
            except Exception:
                values = None
        return self.fallback(sample) if values is None else values

    cdef tuple _decode(self, dict sample):
        cdef tuple values = PyTuple_New(len(self.fields))
        cdef PyObject* found
        cdef Py_ssize_t i
        for i in range(len(self.fields)):
            found = PyDict_GetItem(sample, self.fields[i])
            if found == NULL:
                return None
            value, decode = <object> found, self.decoders[i]
            if decode is not None:
                value = decode(value) if type(value) is bytes else None
            if value is None:
                return None
            Py_INCREF(value)
            PyTuple_SET_ITEM(values, i, value)
        return values


def gather(source, list samples, list keys, Py_ssize_t size, trace):
    """Appends samples from the iterator `source`, and their keys, until there are `size` or it ends."""
    for sample in source:
        samples.append(sample)
        keys.append(trace.key)
        if len(samples) >= size:
            break
