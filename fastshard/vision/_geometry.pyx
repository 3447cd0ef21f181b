"""Crops, resizes and flips as arithmetic on coordinates, with torchvision's rounding and its order of draws."""

cimport cython
from libc.math cimport rint, sqrt

from fastshard.vision._draws cimport Draws, NativeDraws

from fastshard.vision._draws import native_draws_match_torch

cdef bint native_draws = native_draws_match_torch()

# Keeps every coordinate within an int.
cdef Py_ssize_t LONGEST_SIDE = 1 << 30


cdef inline View whole(Py_ssize_t size) noexcept:
    return View(size=size, origin=0, step=1, low=0, high=size)


cdef void crop(View* view, Py_ssize_t start, Py_ssize_t size) noexcept:
    """Narrows the view. Whatever reaches outside it is zero padding."""
    cdef Py_ssize_t last = view.origin + view.step * (view.size - 1)
    view.low = max(view.low, min(view.origin, last))
    view.high = min(view.high, max(view.origin, last) + 1)
    view.origin += view.step * start
    view.size = size


cdef void resize(Axis* axis, Py_ssize_t size) noexcept:
    """Makes what has been seen so far the input of the resize. An axis takes one."""
    axis.before = axis.after
    axis.resized = size
    axis.after = whole(size)


@cython.final
cdef class Geometry:
    """Where each pixel of one output image comes from. It starts as the whole image, and does not change."""

    def __init__(self, Py_ssize_t height, Py_ssize_t width):
        self.rows = Axis(before=whole(height), resized=height, after=whole(height), padded=False)
        self.columns = Axis(before=whole(width), resized=width, after=whole(width), padded=False)

    cdef Geometry copy(self):
        cdef Geometry result = Geometry.__new__(Geometry)
        result.rows, result.columns, result.has_resize = self.rows, self.columns, self.has_resize
        return result

    def cropped(self, Py_ssize_t left, Py_ssize_t top, Py_ssize_t right, Py_ssize_t bottom):
        cdef Geometry result = self.copy()
        crop(&result.rows.after, top, bottom - top)
        crop(&result.columns.after, left, right - left)
        return result

    def flipped(self, bint horizontally, bint vertically):
        cdef Geometry result = self.copy()
        if horizontally:
            flip(&result.columns.after)
        if vertically:
            flip(&result.rows.after)
        return result

    def resized(self, Py_ssize_t height, Py_ssize_t width):
        if self.has_resize:
            raise ValueError("a geometry takes one resize")
        cdef Geometry result = self.copy()
        resize(&result.rows, height)
        resize(&result.columns, width)
        result.has_resize = True
        return result

    @property
    def was_padded(self):
        return self.rows.padded or self.columns.padded

    @property
    def size(self):
        """Width and height."""
        return self.columns.after.size, self.rows.after.size

    @property
    def shape(self):
        return 3, self.rows.after.size, self.columns.after.size

    @property
    def resizes(self):
        return self.rows.resized != self.rows.before.size or self.columns.resized != self.columns.before.size

    @property
    def resized_box(self):
        """Top, left, height and width of what is resized, if nothing flips it first."""
        return self.rows.before.origin, self.columns.before.origin, self.rows.before.size, self.columns.before.size

    def undo_draws(self):
        if self.draws is not None:
            self.draws.undo()


cdef class Operation:
    cdef bint is_random

    cdef bint apply(self, Axis* rows, Axis* columns, Draws draws) except -1:
        """Returns false if the image has a size that the operation cannot take."""
        raise NotImplementedError


cdef class Flip(Operation):
    cdef float probability
    cdef bint vertical

    def __init__(self, probability, *, vertical):
        self.is_random = True
        self.probability = probability
        self.vertical = vertical

    cdef bint apply(self, Axis* rows, Axis* columns, Draws draws) except -1:
        if draws.uniform(0, 1) < self.probability:
            flip(&rows.after if self.vertical else &columns.after)
        return True


cdef class Resize(Operation):
    cdef Py_ssize_t height, width

    def __init__(self, size):
        self.height, self.width = size

    cdef bint apply(self, Axis* rows, Axis* columns, Draws draws) except -1:
        resize(rows, self.height)
        resize(columns, self.width)
        return True


cdef class ResizeKeepingAspect(Operation):
    """Brings the short side to `short_side`, unless the long side would pass `max_size`. Either may be None."""

    cdef Py_ssize_t short_side, max_size

    def __init__(self, short_side, max_size=None):
        self.short_side = short_side or 0
        self.max_size = max_size or 0

    cdef bint apply(self, Axis* rows, Axis* columns, Draws draws) except -1:
        cdef bint upright = columns.after.size <= rows.after.size
        cdef Py_ssize_t shorter = min(rows.after.size, columns.after.size)
        cdef Py_ssize_t longer = max(rows.after.size, columns.after.size)
        if self.short_side:
            shorter, longer = self.short_side, self.short_side * longer // shorter
        if not self.short_side or 0 < self.max_size < longer:
            shorter, longer = self.max_size * shorter // longer, self.max_size
        resize(rows, longer if upright else shorter)
        resize(columns, shorter if upright else longer)
        return shorter > 0 and longer <= LONGEST_SIDE


cdef class RandomResizedCrop(Resize):
    cdef double least_area, most_area, least_ratio, most_ratio

    def __init__(self, size, scale, ratio):
        super().__init__(size)
        self.is_random = True
        self.least_area, self.most_area = scale
        self.least_ratio, self.most_ratio = ratio

    cdef bint apply(self, Axis* rows, Axis* columns, Draws draws) except -1:
        cdef Py_ssize_t full_height = rows.after.size, full_width = columns.after.size, height, width, top, left
        cdef double area, ratio
        for _ in range(10):
            area = full_height * full_width * draws.uniform(self.least_area, self.most_area)
            ratio = draws.log_uniform(self.least_ratio, self.most_ratio)
            width, height = draws.round(sqrt(area * ratio)), draws.round(sqrt(area / ratio))
            if 0 < width <= full_width and 0 < height <= full_height:
                top = draws.below(full_height - height + 1)
                left = draws.below(full_width - width + 1)
                break
        else:
            height, width, ratio = full_height, full_width, <double>full_width / full_height
            if ratio < self.least_ratio:
                height = <Py_ssize_t>rint(width / self.least_ratio)
            elif ratio > self.most_ratio:
                width = <Py_ssize_t>rint(height * self.most_ratio)
            top, left = (full_height - height) // 2, (full_width - width) // 2
        crop(&rows.after, top, height)
        crop(&columns.after, left, width)
        return height > 0 and width > 0 and Resize.apply(self, rows, columns, draws)


cdef class CenterCrop(Operation):
    cdef Py_ssize_t height, width

    def __init__(self, size):
        self.height, self.width = size

    cdef bint apply(self, Axis* rows, Axis* columns, Draws draws) except -1:
        rows.padded |= self.height > rows.after.size or self.width > columns.after.size
        crop_center(&rows.after, self.height)
        crop_center(&columns.after, self.width)
        return True


cdef void crop_center(View* view, Py_ssize_t size) noexcept:
    cdef Py_ssize_t excess = view.size - size
    crop(view, <Py_ssize_t>rint(excess / 2.0) if excess >= 0 else -(-excess // 2), size)


cdef class RandomCrop(Operation):
    """`padding` is left, top, right, bottom. With `draws_both`, an axis that fits draws too unless both fit."""

    cdef Py_ssize_t height, width, left, top, right, bottom
    cdef bint pad_if_needed, draws_both

    def __init__(self, size, padding=(0, 0, 0, 0), *, pad_if_needed=False, draws_both=True):
        self.is_random = True
        self.height, self.width = size
        self.left, self.top, self.right, self.bottom = padding
        self.pad_if_needed = pad_if_needed
        self.draws_both = draws_both

    cdef bint apply(self, Axis* rows, Axis* columns, Draws draws) except -1:
        pad(rows, self.top, self.bottom, self.height if self.pad_if_needed else 0)
        pad(columns, self.left, self.right, self.width if self.pad_if_needed else 0)
        cdef Py_ssize_t spare_rows = rows.after.size - self.height, spare_columns = columns.after.size - self.width
        if spare_rows < 0 or spare_columns < 0:
            return False
        if spare_rows or (spare_columns and self.draws_both):
            crop(&rows.after, draws.below(spare_rows + 1), self.height)
        if spare_columns or (spare_rows and self.draws_both):
            crop(&columns.after, draws.below(spare_columns + 1), self.width)
        return True


cdef void pad(Axis* axis, Py_ssize_t ahead, Py_ssize_t behind, Py_ssize_t least_size) noexcept:
    cdef Py_ssize_t size = ahead + axis.after.size + behind, missing = max(least_size - size, 0)
    axis.padded |= ahead + behind + missing > 0
    crop(&axis.after, -(ahead + missing), size + 2 * missing)


def lay_out(tuple operations, Geometry start not None):
    """Applies operations, of which one may resize if `start` has no resize, and advances torch's generator.

    Returns None, with the generator as it was, if one of them cannot take the image.
    """
    cdef Geometry geometry = Geometry.__new__(Geometry)
    cdef Operation operation
    if not (0 < start.rows.after.size <= LONGEST_SIDE and 0 < start.columns.after.size <= LONGEST_SIDE):
        return None
    for operation in operations:
        if operation.is_random:
            geometry.draws = NativeDraws() if native_draws else Draws()
            break
    cdef bint fits = apply_all(geometry, operations, start)
    if geometry.draws is not None and geometry.draws.doubtful:
        geometry.draws = Draws()
        fits = apply_all(geometry, operations, start)
    if not fits:
        geometry.undo_draws()
        return None
    # Committed now, not after decoding: that releases the GIL, and another thread would draw the same numbers.
    if geometry.draws is not None:
        geometry.draws.commit()
    return geometry


cdef bint apply_all(Geometry geometry, tuple operations, Geometry start) except -1:
    cdef Operation operation
    geometry.rows, geometry.columns, geometry.has_resize = start.rows, start.columns, start.has_resize
    geometry.rows.padded = geometry.columns.padded = False
    for operation in operations:
        geometry.has_resize |= isinstance(operation, (Resize, ResizeKeepingAspect))
        if not operation.apply(&geometry.rows, &geometry.columns, geometry.draws):
            return False
    return True
