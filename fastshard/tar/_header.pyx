"""Writes POSIX tar headers: plain ustar where that suffices, else preceded by a pax extended header."""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport uint64_t
from libc.string cimport memcpy, memset

cdef enum:
    BLOCK = 512
    NAME_LENGTH = 100
    OWNER_LENGTH = 31
    # Above this, copying a sample into one piece costs more than writing its pieces one by one.
    JOIN_LIMIT = 65536
    # Where each ustar field starts.
    MODE = 100
    UID = 108
    GID = 116
    SIZE = 124
    MTIME = 136
    CHECKSUM = 148
    TYPE = 156
    MAGIC = 257
    USER = 265
    GROUP = 297

# Size and time have eleven octal digits.
cdef uint64_t OCTAL_LIMIT = (<uint64_t>1) << 33


cdef class HeaderWriter:
    """Makes the headers of regular files that share an owner, a mode and a time."""

    cdef unsigned char shared[BLOCK]
    cdef bytes owner_records

    def __init__(self, str user, str group, mode, mtime):
        if not 0 <= mode <= 0o7777:
            raise ValueError(f"mode must be permission bits such as 0o444, got {mode!r}")
        if not 0 <= mtime < OCTAL_LIMIT:
            raise ValueError(f"mtime must be seconds since 1970, below {OCTAL_LIMIT:,}; got {mtime!r}")
        memset(self.shared, 0, BLOCK)
        put_octal(self.shared + MODE, 7, mode)
        put_octal(self.shared + UID, 7, 0)
        put_octal(self.shared + GID, 7, 0)
        put_octal(self.shared + MTIME, 11, mtime)
        # The checksum is taken with its own field filled with spaces.
        memset(self.shared + CHECKSUM, c" ", 8)
        memcpy(self.shared + MAGIC, b"ustar\x0000", 8)
        put_owner(self.shared + USER, user)
        put_owner(self.shared + GROUP, group)
        # Only a pax record is known to be UTF-8.
        owners = [(b"uname", user), (b"gname", group)]
        self.owner_records = b"".join([pax_record(word, name.encode()) for word, name in owners if not name.isascii()])

    def members(self, str key not None, list fields not None, contents):
        """Returns the members `key.field` holding `contents[field]`, as pieces to write in turn, and their data size.

        Raises TypeError if a content is not exactly `bytes`.
        """
        cdef list pieces = []
        cdef uint64_t size = 0
        cdef str field
        cdef bytes data
        for field in fields:
            data = contents[field]
            pieces.append(self.header(f"{key}.{field}", len(data)))
            pieces.append(data)
            pieces.append(padding(len(data)))
            size += len(data)
        return [b"".join(pieces)] if size < JOIN_LIMIT else pieces, size

    cpdef bytes header(self, str name, uint64_t size):
        """Returns the blocks that precede the `size` bytes of the member `name`."""
        cdef bytes encoded, records = b""
        try:
            encoded = name.encode("utf-8")
        except UnicodeEncodeError:
            encoded = name.encode("utf-8", "surrogateescape")
            records = pax_record(b"hdrcharset", b"BINARY")
        if records or len(encoded) > NAME_LENGTH or len(encoded) != len(name):
            records += pax_record(b"path", encoded)
        if self.owner_records:
            records += self.owner_records
        if size >= OCTAL_LIMIT:
            records += pax_record(b"size", str(size).encode("ascii"))
            size = 0
        if not records:
            return self.block(encoded, size, c"0")
        extended = self.block(b"././@PaxHeader", len(records), c"x")
        return b"".join((extended, records, padding(len(records)), self.block(encoded, size, c"0")))

    cdef bytes block(self, bytes name, uint64_t size, char kind):
        cdef bytes result = PyBytes_FromStringAndSize(<char*>self.shared, BLOCK)
        cdef unsigned char* header = <unsigned char*>PyBytes_AS_STRING(result)
        cdef unsigned int checksum = 0
        cdef int i
        memcpy(header, PyBytes_AS_STRING(name), min(len(name), <Py_ssize_t>NAME_LENGTH))
        put_octal(header + SIZE, 11, size)
        header[TYPE] = kind
        for i in range(BLOCK):
            checksum += header[i]
        put_octal(header + CHECKSUM, 6, checksum)
        return result


cdef bytes padding(uint64_t size):
    cdef Py_ssize_t length = (BLOCK - size % BLOCK) % BLOCK
    cdef bytes result = PyBytes_FromStringAndSize(NULL, length)
    memset(PyBytes_AS_STRING(result), 0, length)
    return result


cdef void put_octal(unsigned char* field, int digits, uint64_t value) noexcept:
    cdef int i
    field[digits] = 0
    for i in range(digits - 1, -1, -1):
        field[i] = c"0" + (value & 7)
        value >>= 3


cdef int put_owner(unsigned char* field, str owner) except -1:
    cdef bytes encoded = owner.encode("utf-8")
    if len(encoded) > OWNER_LENGTH:
        raise ValueError(f"a user or group name has at most {<int>OWNER_LENGTH} bytes, got {owner!r}")
    memcpy(field, PyBytes_AS_STRING(encoded), len(encoded))
    return 0


cdef bytes pax_record(bytes keyword, bytes value):
    # A record starts with its own length, whose digits count towards it.
    cdef Py_ssize_t rest = len(keyword) + len(value) + 3
    cdef Py_ssize_t length = rest + len(str(rest + len(str(rest))))
    return b"".join((str(length).encode("ascii"), b" ", keyword, b"=", value, b"\n"))
