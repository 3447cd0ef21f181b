"""Reads many scattered ranges of a file without the GIL."""

from libc.errno cimport EINTR, EIO, errno
from libc.stdint cimport int64_t
from posix.unistd cimport pread

import os


def gather(int fd, const int64_t[:, ::1] ranges, unsigned char[::1] target):
    """Fills `target` from rows of (offset in the file, length, offset in the target)."""
    cdef Py_ssize_t row
    cdef int64_t done, count
    cdef int failure = 0
    for row in range(ranges.shape[0]):
        if ranges.shape[1] != 3 or ranges[row, 1] < 0 or not 0 <= ranges[row, 2] <= target.shape[0] - ranges[row, 1]:
            raise ValueError("a range lies outside the target")
    with nogil:
        for row in range(ranges.shape[0]):
            done = 0
            while done < ranges[row, 1] and not failure:
                count = pread(fd, &target[ranges[row, 2] + done], ranges[row, 1] - done, ranges[row, 0] + done)
                if count > 0:
                    done += count
                elif count == 0 or errno != EINTR:
                    failure = errno if count else EIO
    if failure:
        raise OSError(failure, os.strerror(failure))
