"""Mapped memory that knows when its last view dies, and the watch on a worker's parent.

A slot's first word is shared with the other process: the worker sets it to LENT when it sends the slot, and the
parent sets it back when its last view dies. No message is needed to return a slot.
"""

cimport cython
from cpython.buffer cimport PyBUF_ANY_CONTIGUOUS, PyBuffer_FillInfo, PyBuffer_Release, PyObject_GetBuffer
from cpython.exc cimport PyErr_SetFromErrno
from libc.signal cimport SIGKILL
from libc.string cimport memcpy
from posix.mman cimport (
    MAP_ANONYMOUS, MAP_FAILED, MAP_FIXED, MAP_PRIVATE, MAP_SHARED, PROT_NONE, PROT_READ, PROT_WRITE, mmap, munmap,
)
from posix.signal cimport kill
from posix.unistd cimport getpid

import os

cdef extern from "<poll.h>" nogil:
    struct pollfd:
        int fd
        short events
    enum: POLLHUP
    int poll(pollfd* fds, unsigned long count, int timeout)

cdef extern from * nogil:
    """
    #include <sys/mman.h>
    #define load_state(word) __atomic_load_n(word, __ATOMIC_ACQUIRE)
    #define store_state(word, value) __atomic_store_n(word, value, __ATOMIC_RELEASE)
    #ifdef __linux__
    #define prefer_huge_pages(address, size) madvise(address, size, MADV_HUGEPAGE)
    #define populate(address, size) madvise(address, size, 23 /* MADV_POPULATE_WRITE, Linux 5.14 */)
    #define collapse(address, size) madvise(address, size, 25 /* MADV_COLLAPSE, Linux 6.1 */)
    #else
    #define prefer_huge_pages(address, size) 0
    #define populate(address, size) 0
    #define collapse(address, size) 0
    #endif
    #ifdef __GLIBC__
    #include <malloc.h>
    #define keep_heap() (mallopt(M_MMAP_MAX, 0), mallopt(M_TRIM_THRESHOLD, 512 << 20))
    #define trim_heap() malloc_trim(0)
    #else
    #define keep_heap() 0
    #define trim_heap() 0
    #endif
    """
    int keep_heap()
    int trim_heap()
    int load_state(int* word)
    void store_state(int* word, int value)
    int prefer_huge_pages(void* address, size_t size)
    int populate(void* address, size_t size)
    int collapse(void* address, size_t size)

cdef enum:
    HEADER = 64  # keeps the data aligned to a cache line
    HUGE_PAGE = 2 << 20
    FREE = 0
    LENT = 1
    RETIRED = 2

cdef long forks = 0
cdef size_t page_size = os.sysconf("SC_PAGE_SIZE")


def _count_fork():
    global forks
    forks += 1


os.register_at_fork(before=_count_fork)


def _allows_huge_pages():
    try:
        with open("/sys/kernel/mm/transparent_hugepage/enabled", "rb") as setting:
            return b"[never]" not in setting.read()
    except OSError:
        return False


cdef bint allows_huge_pages = _allows_huge_pages()


@cython.final
cdef class Slot:
    """`capacity` bytes: shared through `fd`, which the caller may then close, or private if `fd` is -1."""

    cdef char* base
    cdef void* reserved  # the addresses around it
    cdef size_t reserved_size
    cdef bint shared
    cdef readonly Py_ssize_t capacity
    cdef readonly Py_ssize_t views
    cdef int owner

    def __cinit__(self, Py_ssize_t capacity, int fd=-1):
        # A huge page must start at a multiple of its size, both in the file and in memory.
        cdef size_t alignment = HUGE_PAGE if capacity >= HUGE_PAGE else 1, size = capacity + HEADER + alignment - 1
        cdef void* reserved = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
        if reserved == MAP_FAILED:
            PyErr_SetFromErrno(OSError)
        self.reserved, self.reserved_size, self.shared = reserved, size, fd >= 0
        self.base, self.capacity, self.owner = <char*> reserved + -<size_t> reserved % alignment, capacity, getpid()
        cdef int flags = MAP_SHARED if self.shared else MAP_PRIVATE | MAP_ANONYMOUS
        if mmap(self.base, capacity + HEADER, PROT_READ | PROT_WRITE, flags | MAP_FIXED, fd, 0) == MAP_FAILED:
            PyErr_SetFromErrno(OSError)
        prefer_huge_pages(self.base, capacity + HEADER)

    def __dealloc__(self):
        if self.reserved != NULL:
            with nogil:
                munmap(self.reserved, self.reserved_size)

    @staticmethod
    def file_size(Py_ssize_t capacity):
        return capacity + HEADER

    @property
    def address(self):
        return <size_t> self.base + HEADER

    @property
    def free(self):
        """Whether no process has a view of the slot."""
        return self.views == 0 and load_state(<int*> self.base) == FREE

    @property
    def retired(self):
        """Whether the slot must never be written again, because a forked process may still see it."""
        return load_state(<int*> self.base) == RETIRED

    def populate(self, size_t start, size_t stop):
        """Faults in a range at once, as huge pages where the system has them to give. It changes no content."""
        start, stop = (start + HEADER) // page_size * page_size, min(stop, <size_t> self.capacity) + HEADER
        cdef size_t first = start // HUGE_PAGE, last = stop // HUGE_PAGE, page
        with nogil:
            if self.shared and allows_huge_pages and first < last:
                # Shared memory gets them only on this request, and only in place of a range that is not wholly empty.
                for page in range(first, last):
                    populate(self.base + page * HUGE_PAGE, 1)
                collapse(self.base + first * HUGE_PAGE, (last - first) * HUGE_PAGE)
            if start < stop:
                populate(self.base + start, stop - start)

    def lend(self):
        store_state(<int*> self.base, LENT)

    def view(self, Py_ssize_t size, bint borrowed=False):
        """A buffer over the first `size` bytes. A borrowed one returns the slot to its lender when it dies."""
        if not 0 <= size <= self.capacity:
            raise ValueError(f"{size} bytes do not fit a slot of {self.capacity}")
        cdef View view = View.__new__(View)
        view.slot, view.size, view.borrowed, view.forks = self, size, borrowed, forks
        self.views += 1
        return view


@cython.final
@cython.no_gc
cdef class View:
    cdef Slot slot
    cdef Py_ssize_t size
    cdef bint borrowed
    cdef long forks

    def __getbuffer__(self, Py_buffer* buffer, int flags):
        PyBuffer_FillInfo(buffer, self, self.slot.base + HEADER, self.size, False, flags)

    def __dealloc__(self):
        if self.slot is None:
            return
        self.slot.views -= 1
        if self.borrowed and self.forks == forks:
            store_state(<int*> self.slot.base, FREE)
        elif self.borrowed and self.slot.owner == getpid():
            store_state(<int*> self.slot.base, RETIRED)

    def write(self, source):
        """Copies a contiguous buffer of the view's size into it."""
        cdef Py_buffer buffer
        PyObject_GetBuffer(source, &buffer, PyBUF_ANY_CONTIGUOUS)
        with nogil:
            memcpy(self.slot.base + HEADER, buffer.buf, min(buffer.len, self.size))
        PyBuffer_Release(&buffer)


def address_of(source):
    cdef Py_buffer buffer
    PyObject_GetBuffer(source, &buffer, PyBUF_ANY_CONTIGUOUS)
    address = <size_t> buffer.buf
    PyBuffer_Release(&buffer)
    return address


cdef extern from "Python.h":
    bint PyObject_IS_GC(object)
    void PyObject_GC_UnTrack(void*)


def hide_from_collector(value):
    """Leaves `value` to reference counting alone, so that no collection of a cycle around it clears its attributes."""
    if PyObject_IS_GC(value):
        PyObject_GC_UnTrack(<void*> value)


def keep_freed_memory():
    """Stops malloc from handing freed samples and batches back to the kernel, only to fault them in again."""
    keep_heap()


def return_freed_memory():
    """Hands back what malloc has kept, once it is known that it will not be needed again."""
    with nogil:
        trim_heap()


cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_t:
        pass
    int pthread_create(pthread_t* thread, const void* attributes, void* (*start)(void*) noexcept nogil, void* argument)


def die_on_hangup(int fd):
    """Kills this process once the other end of `fd` is closed, from a thread that needs no GIL even to start."""
    cdef pthread_t thread
    if error := pthread_create(&thread, NULL, await_hangup, <void*> <size_t> fd):
        raise OSError(error, "cannot start the thread that ends a worker with its parent")


cdef void* await_hangup(void* fd) noexcept nogil:
    cdef pollfd watched
    # macOS reports a hang-up only if asked to, and may stop watching once data has come; so ask anew now and then.
    watched.fd, watched.events = <int> <size_t> fd, POLLHUP
    while poll(&watched, 1, 1000) <= 0:
        pass
    kill(getpid(), SIGKILL)
    return NULL
