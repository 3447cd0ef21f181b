from fastshard.vision._draws cimport Draws


# Any series of crops, zero paddings and flips along one axis. Position i of `size` shows position
# `origin + step * i` of what lies beneath if that is in [low, high), and zero if not.
cdef struct View:
    Py_ssize_t size
    Py_ssize_t origin
    Py_ssize_t step
    Py_ssize_t low
    Py_ssize_t high


# The image is seen through `before`, resized to `resized`, and seen through `after`.
cdef struct Axis:
    View before
    Py_ssize_t resized
    View after
    bint padded  # by an operation, for which torchvision makes an image without the metadata


cdef inline void flip(View* view) noexcept nogil:
    view.origin += view.step * (view.size - 1)
    view.step = -view.step


cdef inline int spare_halvings(const Axis* axis) noexcept nogil:
    """How often the image can be halved and still have two pixels for each that the resize makes.

    With fewer, the decoder's crude filter would show through the resize's own.
    """
    cdef int halvings = 0
    while axis.before.size >> (halvings + 1) >= 2 * axis.resized:
        halvings += 1
    return halvings


cdef class Geometry:
    cdef Axis rows
    cdef Axis columns
    cdef Draws draws
    cdef readonly bint has_resize  # even one to the same size

    cdef Geometry copy(self)
