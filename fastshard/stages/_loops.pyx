"""The per-sample loops, where the interpreter would cost more than the work."""

cimport cython
from cpython.dict cimport PyDict_GetItem
from cpython.pyport cimport PY_SSIZE_T_MAX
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


def gathered(source, trace, Py_ssize_t size=PY_SSIZE_T_MAX):
    """Up to `size` samples from the iterator `source`, and their keys."""
    samples, keys = [], []
    gather(source, samples, keys, size, trace)
    return samples, keys


def selected(source, predicate, losses):
    cdef bint passed = False
    for sample in source:
        if not predicate(sample):
            losses.drop()
            continue
        if not passed:
            passed = losses.passed = True
        yield sample


cpdef own_key(item):
    return (<dict> item).get("__key__") if type(item) is dict else None


def keyed(source, trace):
    """Iterates over a source that is not ours."""
    trace.key = None
    for item in source:
        trace.key = own_key(item)
        yield item
        trace.key = None


def through_foreign(stage, source, trace):
    """Runs a stage that is not ours. If it may have reordered samples, keys are known only where items carry them."""
    cdef Py_ssize_t pulled = 0
    cdef bint in_step = True

    def counted():
        nonlocal pulled
        for item in source:
            pulled += 1
            yield item

    for item in stage(counted()):
        in_step = in_step and pulled == 1
        pulled = 0
        key = own_key(item)
        if key is not None or not in_step:
            trace.key = key
        yield item


cpdef with_key_of(sample, result):
    """`result`, which gets the sample's `__key__` if it is a new dict."""
    if result is not sample and isinstance(result, dict) and isinstance(sample, dict) and "__key__" in sample:
        result["__key__"] = sample["__key__"]
    return result


def keeping_key(f):
    return lambda sample: with_key_of(sample, f(sample))


def first_present(list fields, fallback):
    """A function that picks the first alternative of each field; anything missing or None goes to `fallback`."""

    def apply(sample):
        cdef list values = []
        cdef PyObject* found = NULL
        if type(sample) is not dict:
            return fallback(sample)
        for names in fields:
            for name in <tuple> names:
                found = PyDict_GetItem(sample, name)
                if found != NULL:
                    break
            else:
                return fallback(sample)
            if <object> found is None:
                return fallback(sample)
            values.append(<object> found)
        return tuple(values)

    return apply


def with_keys(list items, list keys, trace):
    """Yields items that were gathered earlier, each with its key in `trace`."""
    cdef Py_ssize_t index
    for index in range(len(items)):
        trace.key = keys[index]
        yield items[index]


def interleaved(list sources, list pattern, trace):
    """Yields the next item of `sources[part]` for each part in `pattern`, if that has one, until a handler stops."""
    for part in pattern:
        item = next(sources[part], pattern)
        if item is not pattern:
            yield item
        elif trace.stopped:
            return
