"""The bytes that end a tar archive."""

_END_MARKER = 1024
_RECORD = 10_240  # tar pads an archive to whole records of this size


def ending(size: int) -> bytes:
    """What follows `size` bytes of members."""
    return bytes(_END_MARKER + -(size + _END_MARKER) % _RECORD)
