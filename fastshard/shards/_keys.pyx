"""Hashes keys, finds them among sorted hashes, and pairs samples by them."""

cimport cython
from cpython.unicode cimport PyUnicode_DATA, PyUnicode_GET_LENGTH
from libc.stdint cimport int64_t, uint8_t, uint64_t

from fastshard.shards._samples cimport hashed

import numpy as np

cdef extern from * nogil:
    void prefetch "__builtin_prefetch" (const void* address)

cdef extern from "Python.h":
    bint PyUnicode_IS_ASCII(object text)

cdef enum:
    AHEAD = 8  # look-ups whose cache misses overlap
    PER_BUCKET_BITS = 3


cdef int64_t hash_of(key) except? -1:
    if not isinstance(key, str):
        raise TypeError(key)
    if PyUnicode_IS_ASCII(key):
        return <int64_t> hashed(<const char*> PyUnicode_DATA(key), PyUnicode_GET_LENGTH(key), 0)
    cdef bytes raw = key.encode("utf-8", "surrogateescape")
    return <int64_t> hashed(raw, len(raw), 0)


def hashes_of(list keys):
    """Each key's hash, as indexes store it. The first that is no string is the argument of a TypeError."""
    result = np.empty(len(keys), np.int64)
    cdef int64_t[::1] hashes = result
    cdef Py_ssize_t i
    for i in range(len(keys)):
        hashes[i] = hash_of(keys[i])
    return result


def hashes_in_buffer(const uint8_t[::1] text, const int64_t[::1] offsets):
    """The hashes of the strings between consecutive offsets, as Arrow lays them out."""
    result = np.empty(offsets.shape[0] - 1, np.int64)
    cdef int64_t[::1] hashes = result
    cdef const char* data = <const char*> &text[0] if text.shape[0] else NULL
    cdef Py_ssize_t i
    with nogil:
        for i in range(hashes.shape[0]):
            hashes[i] = <int64_t> hashed(data + offsets[i], offsets[i + 1] - offsets[i], 0)
    return result


def drop_repeats(int64_t[::1] hashes):
    """Moves one of each of the sorted values to the front, and returns their number."""
    cdef Py_ssize_t i, kept = min(1, hashes.shape[0])
    with nogil:
        for i in range(1, hashes.shape[0]):
            if hashes[i] != hashes[kept - 1]:
                hashes[kept] = hashes[i]
                kept += 1
    return kept


cdef int bucket_bits(count):
    return max(1, count.bit_length() - PER_BUCKET_BITS)


cdef inline Py_ssize_t bucket_of(int64_t value, int bits) noexcept nogil:
    return (<uint64_t> value ^ 1ULL << 63) >> (64 - bits)


def directory_of(const int64_t[::1] hashes):
    """Where each value of the top bits starts among the sorted hashes, and their number."""
    cdef int bits = bucket_bits(hashes.shape[0])
    result = np.zeros((<int64_t> 1 << bits) + 1, np.int64)
    cdef int64_t[::1] counts = result
    cdef Py_ssize_t i
    with nogil:
        for i in range(hashes.shape[0]):
            counts[bucket_of(hashes[i], bits) + 1] += 1
    return result.cumsum(out=result)


@cython.final
cdef class HashIndex:
    """Finds values among sorted `hashes`. A `directory` that was damaged on disk cannot lead it outside them."""

    cdef const int64_t[::1] hashes, directory
    cdef int bits

    def __cinit__(self, hashes, directory):
        self.hashes, self.directory, self.bits = hashes, directory, bucket_bits(len(hashes))
        if len(directory) != (<int64_t> 1 << self.bits) + 1:
            raise ValueError("the directory is not that of these hashes")

    cdef inline Py_ssize_t _first(self, int64_t value) noexcept nogil:
        """The place of the first hash that is not less than `value`."""
        cdef Py_ssize_t bucket = bucket_of(value, self.bits), half
        cdef Py_ssize_t stop = min(<uint64_t> self.directory[bucket + 1], <uint64_t> self.hashes.shape[0])
        cdef Py_ssize_t start = min(<uint64_t> self.directory[bucket], <uint64_t> stop), size = stop - start
        while size > 1:
            half = size >> 1
            start += half * (self.hashes[start + half - 1] < value)
            size -= half
        return start + (size > 0 and self.hashes[start] < value)

    cdef inline bint _is_at(self, Py_ssize_t place, int64_t value) noexcept nogil:
        return place < self.hashes.shape[0] and self.hashes[place] == value

    cdef inline Py_ssize_t _first_of(self, const int64_t[:] values, Py_ssize_t i) noexcept nogil:
        if i + 2 * AHEAD < values.shape[0] and self.hashes.shape[0]:
            prefetch(&self.directory[bucket_of(values[i + 2 * AHEAD], self.bits)])
            prefetch(&self.hashes[0] + self.directory[bucket_of(values[i + AHEAD], self.bits)])
        return self._first(values[i])

    def holds_key(self, key):
        cdef int64_t value = hash_of(key)
        return self._is_at(self._first(value), value)

    def holds(self, const int64_t[:] values):
        """For each value, whether it is among the hashes."""
        result = np.empty(values.shape[0], np.uint8)
        cdef uint8_t[::1] held = result
        cdef Py_ssize_t i
        with nogil:
            for i in range(values.shape[0]):
                held[i] = self._is_at(self._first_of(values, i), values[i])
        return result.view(np.bool_)

    def runs(self, const int64_t[:] values):
        """For each value, the start and the stop of the hashes that equal it."""
        result = np.empty((2, values.shape[0]), np.int64)
        cdef int64_t[:, ::1] ends = result
        cdef Py_ssize_t i, place
        with nogil:
            for i in range(values.shape[0]):
                place = ends[0, i] = self._first_of(values, i)
                while self._is_at(place, values[i]):
                    place += 1
                ends[1, i] = place
        return result


@cython.final
cdef class ShardKeys:
    """The references of one shard, by the hashes of their keys."""

    cdef HashIndex index
    cdef const int64_t[:, ::1] references

    def __cinit__(self, hashes, references):
        order = hashes.argsort()
        hashes = hashes[order]
        self.index, self.references = HashIndex(hashes, directory_of(hashes)), references.take(order, 0)

    def __len__(self):
        return self.references.shape[0]


def keys_and_urls(list samples):
    """Two lists. None if a sample is no dict with a key."""
    cdef list keys = [], urls = []
    for sample in samples:
        key = (<dict> sample).get("__key__") if isinstance(sample, dict) else None
        if not isinstance(key, str):
            return None
        keys.append(key)
        urls.append((<dict> sample).get("__url__"))
    return keys, urls


def all_dicts(list items):
    for item in items:
        if type(item) is not dict:
            return False
    return True


def dict_or_raise(result):
    if type(result) is dict:
        return result
    raise result.with_traceback(None)  # one error may stand for a whole shard's samples


def located(list keys, list urls, dict partners):
    """Looks for each key in the `ShardKeys` of its URL. Returns the place in `keys` and the reference of each find."""
    cdef list places = [], references = []
    cdef ShardKeys partner
    cdef Py_ssize_t i, row
    cdef int64_t value
    for i in range(len(keys)):
        partner = partners[urls[i]]
        if partner is None:
            continue
        value = hash_of(keys[i])
        row = partner.index._first(value)
        while partner.index._is_at(row, value):
            places.append(i)
            references.append((<const char*> &partner.references[row, 0])[:partner.references.strides[0]])
            row += 1
    return places, b"".join(references)


def merge(list samples, list places, list found, list results):
    """Gives the sample at each place the fields of what was found for it, in a copy that goes into `results`.

    A find that is an error takes the place, and one with another key is passed over. A second find leaves False.
    """
    cdef Py_ssize_t i, place
    cdef dict merged
    for i in range(len(places)):
        place, other = places[i], found[i]
        sample = samples[place]
        if type(other) is not dict:
            results[place] = other
        elif (<dict> other)["__key__"] == sample["__key__"]:
            if results[place] is None:
                del (<dict> other)["__url__"]
                merged = (<dict> sample).copy() if type(sample) is dict else dict(sample)
                merged.update(other)
                results[place] = merged
            elif type(results[place]) is dict:
                results[place] = False
