"""Groups the members of a tar stream, which cannot go back, into samples."""

from fastshard.shards._samples cimport key_size
from fastshard.tar._parser cimport GLOBAL_HEADER, OTHER, REGULAR, SPARSE, Parser, decode_name

import contextlib

from fastshard.errors import ShardError, skipping
from fastshard.shards.grouping import duplicate_field, not_adjacent
from fastshard.storage.compression import Damaged
from fastshard.tar.members import Member, expand


class LinkError(ShardError):
    """A link, whose target the stream has passed or not yet reached."""


class ReadError(ShardError):
    """The shard's bytes did not arrive."""


@contextlib.contextmanager
def as_shard_error(url, parser=None):
    """Says where reading failed. A shard that is missing or forbidden raises as a local one does."""
    try:
        yield
    except (FileNotFoundError, PermissionError):
        raise
    except OSError as error:
        cause = f"cannot read the shard: {str(error).rstrip('.')}."
        # A printed cause could show the secrets in a URL.
        kind = ShardError if isinstance(error, Damaged) else ReadError
        raise kind(url, 0 if parser is None else parser.offset, cause, skipping("to skip the rest of it")) from None


cdef class SeenKeys:
    """The fields that each key of one shard last had."""

    cdef dict fields, layouts

    def __cinit__(self):
        self.fields, self.layouts = {}, {}

    cpdef bint is_split(self, key, tuple fields) except -1:
        """Notes a run of members, and says whether it belongs to an earlier one."""
        earlier = self.fields.get(key)
        self.fields[key] = self.layouts.setdefault(fields, fields)
        return earlier is not None and set(fields).isdisjoint(earlier)


cdef bytes content(Parser parser, str name):
    if parser.kind == REGULAR:
        return parser.content()
    member = Member(name, parser.offset, parser.data_offset, parser.size, True, None)
    return expand(member, parser.content(), parser.url)


def member_runs(Parser parser, options, bint strays=True):
    """Yields each run once it is known to be whole, or the error that spoils it. Damage to the shard is raised.

    A run is one key's adjacent members: the key (None for a file that is no part of a sample), the offset, and a list
    of (name, field, data). Without `strays`, files that are no part of a sample are not even read.
    """
    cdef bint takes_all = options.takes_all, is_link
    cdef bytes raw
    cdef str name, found
    cdef list run = []
    cdef Py_ssize_t size
    key, offset, problem = None, 0, None
    with as_shard_error(parser.url, parser):
        while parser.advance():
            if parser.kind == OTHER or parser.kind == GLOBAL_HEADER:
                continue
            is_link = parser.kind != REGULAR and parser.kind != SPARSE
            raw = parser.name.data[:parser.name.size]
            name = decode_name(raw, len(raw))
            if not takes_all:
                if (chosen := options.chosen_name(name)) is None:
                    continue
                name = str(chosen)
                raw = name.encode("utf-8", "surrogateescape")
            size = key_size(raw, len(raw))
            if size == 0:
                if strays and not (is_link or name.startswith("__") or name.rpartition("/")[2].startswith(".")):
                    yield None, parser.offset, [(name, "", content(parser, name))]
                continue
            found = decode_name(raw, size)
            if found != key:
                if run or problem:
                    yield problem or (key, offset, run)
                key, offset, run, problem = found, parser.offset, [], None
            if is_link:
                cause = f"{name!r} is a link, which a stream cannot follow. Repack with 'tar --hard-dereference -h'."
                problem = LinkError(parser.url, parser.offset, cause)
            else:
                run.append((name, name[len(found) + 1:].lower(), content(parser, name)))
    if run or problem:
        yield problem or (key, offset, run)


def stream_samples(Parser parser, options):
    """Yields each sample, or the error that spoils it. A split key is raised, since any later sample may be partial."""
    cdef dict sample
    cdef SeenKeys seen = SeenKeys()
    cdef list files
    url = parser.url
    for run in member_runs(parser, options, strays=False):
        if type(run) is not tuple:
            yield run
            continue
        key, offset, files = run
        sample = {"__key__": key, "__url__": url}
        for _, field, data in files:
            if field in sample:
                yield duplicate_field(url, offset, key, field)
                break
            sample[field] = data
        else:
            if seen.is_split(key, tuple(sample)[2:]):
                raise not_adjacent(url, offset, key)
            yield sample
