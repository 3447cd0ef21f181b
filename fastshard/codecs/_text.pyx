"""The decoders of text and labels, which run for nearly every sample and cost less than a call of Python's."""

from cpython.unicode cimport PyUnicode_FromEncodedObject

from codecs import BOM_UTF8

cdef enum:
    MOST_DIGITS = 9  # that surely fit a C long


def text_loads(data):
    # The same result as the "utf-8-sig" codec, which is written in Python and several times slower.
    cdef str text
    try:
        text = PyUnicode_FromEncodedObject(data, NULL, NULL)
    except UnicodeDecodeError as error:
        raise not_utf8(error) from error
    return text[1:] if len(text) and text[0] == "\ufeff" else text


cdef long plain_number(bytes digits) noexcept:
    """-1 unless there are only a few digits."""
    cdef long value = 0
    cdef unsigned char digit
    if not 0 < len(digits) <= MOST_DIGITS:
        return -1
    for digit in digits:
        if not c'0' <= digit <= c'9':
            return -1
        value = 10 * value + (digit - c'0')
    return value


def label_loads(data):
    cdef long value = plain_number(data) if type(data) is bytes else -1
    if value >= 0:
        return value
    try:
        return int(data.removeprefix(BOM_UTF8))
    except ValueError as error:
        raise ValueError(
            f"expected one integer in ASCII or UTF-8, got {data[:40]!r}; store other values as 'txt' or 'json'"
        ) from error


def not_utf8(error):
    return ValueError(f"byte {error.object[error.start]:#04x} at {error.start:,} is not UTF-8; save the text as UTF-8")
