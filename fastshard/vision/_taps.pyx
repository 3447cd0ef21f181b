"""The weights of an antialiased resize along one axis, with its crops, padding and flips folded in."""

cimport cython
from libc.math cimport M_PI, ceil, copysign, fabs, sin
from libc.stdlib cimport calloc, free

from fastshard.vision._geometry cimport View
from fastshard.vision._recipe cimport Arithmetic, Interpolation

cdef enum:
    WIDEST_VECTOR = 16
    MOST_FRACTION_BITS = 22


cdef struct Filter:
    Interpolation kind
    Py_ssize_t inputs
    double scale  # inputs per output
    double support  # in inputs, to each side
    double squeeze  # from inputs to the filter's own argument


@cython.final
cdef class Taps:
    def __dealloc__(self):
        free(self.memory)


cdef Filter make_filter(Py_ssize_t inputs, Py_ssize_t outputs, Interpolation kind) noexcept:
    cdef double scale = <double>inputs / outputs, stretch = max(scale, 1.0)
    cdef double radius = 3.0 if kind == Interpolation.LANCZOS else 2.0 if kind == Interpolation.BICUBIC else 1.0
    if inputs == outputs or kind == Interpolation.NEAREST:
        kind, radius, stretch = Interpolation.NEAREST, 0.5, 1.0
    return Filter(kind=kind, inputs=inputs, scale=scale, support=radius * stretch, squeeze=1.0 / stretch)


cdef inline double lanczos(double x) noexcept:
    # sinc(x) * sinc(x / 3), with the one sine that the other follows from
    cdef double angle = x * (M_PI / 3), sine = sin(angle), sinc = sine / angle if x else 1.0
    return sinc * sinc * (1.0 - sine * sine * (4.0 / 3.0))


cdef inline double response(double x, Interpolation kind) noexcept:
    if kind == Interpolation.BILINEAR:
        return max(1.0 - x, 0.0)
    if kind == Interpolation.LANCZOS:
        return lanczos(x) if x < 3.0 else 0.0
    if kind == Interpolation.NEAREST:
        return 1.0
    if x < 1.0:
        return (1.5 * x - 2.5) * x * x + 1.0
    return (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5 if x < 2.0 else 0.0


cdef inline double sample(const Filter* filter, Py_ssize_t output, double* responses, Py_ssize_t* low,
                          Py_ssize_t* high) noexcept:
    """Evaluates the filter of one output at the inputs [low, high), and returns the sum."""
    cdef double center = (output + 0.5) * filter.scale, total = 0.0
    cdef Py_ssize_t k
    low[0] = max(<Py_ssize_t>(center - filter.support + 0.5), 0)
    high[0] = min(<Py_ssize_t>(center + filter.support + 0.5), filter.inputs)
    for k in range(high[0] - low[0]):
        responses[k] = response(fabs((k + low[0] - center + 0.5) * filter.squeeze), filter.kind)
        total += responses[k]
    return total


cdef int bits_within_int16(const Filter* filter, Py_ssize_t outputs, double* responses) noexcept:
    """The most fraction bits with which every weight fits 16 bits, also those of outputs that are cropped away."""
    cdef Py_ssize_t output, low, high, k
    cdef double total, peak, largest = 0.0
    cdef int bits = 0
    for output in range(outputs):
        total, peak = sample(filter, output, responses, &low, &high), 0.0
        for k in range(high - low):
            peak = max(peak, responses[k])
        largest = max(largest, peak / total)
    while bits < MOST_FRACTION_BITS and 0.5 + largest * (2 << bits) < 1 << 15:
        bits += 1
    return bits


cdef inline void place(Taps taps, Py_ssize_t i, const View* view, const double* responses, double total,
                       Py_ssize_t low, Py_ssize_t high) noexcept:
    """Stores the weights of output i, given for positions [low, high) of the view, by position in the image."""
    cdef Py_ssize_t step = view.step, k
    cdef Py_ssize_t at_low = view.origin + step * low, at_high = view.origin + step * (high - 1)
    cdef Py_ssize_t first = max(min(at_low, at_high), view.low), stop = min(max(at_low, at_high) + 1, view.high)
    cdef Weight* weights = taps.weights + i * taps.window
    cdef double weight, one = 1 << taps.fraction_bits
    if stop <= first:
        return
    for k in range(stop - first):
        weight = responses[(first + k - at_low) * step] / total
        if taps.fraction_bits:
            weights[k].fixed = <int32_t>(weight * one + copysign(0.5, weight))
        else:
            weights[k].real = <float>weight
    taps.first[i] = first
    taps.count[i] = stop - first


cdef void place_nearest(Taps taps, const Axis* axis, double scale) noexcept:
    # Pillow adds up the steps, and their rounding decides between two pixels that are equally near.
    cdef double center = scale * 0.5, one = 1.0
    cdef Py_ssize_t output, i
    for output in range(axis.after.high):
        i = (output - axis.after.origin) * axis.after.step
        if output >= axis.after.low and 0 <= i < taps.size and center < axis.before.size:
            place(taps, i, &axis.before, &one, 1.0, <Py_ssize_t>center, <Py_ssize_t>center + 1)
        center += scale


cdef void merge(Taps taps, int halvings) noexcept:
    """Gives each pixel of a halved image the weights of all that it stands for, so that nothing moves."""
    cdef Py_ssize_t i, k, first, merged
    cdef Weight* weights
    cdef Weight weight
    for i in range(taps.size):
        weights, first, merged = taps.weights + i * taps.window, taps.first[i], -1
        for k in range(taps.count[i]):
            weight, merged = weights[k], ((first + k) >> halvings) - (first >> halvings)
            weights[k].fixed = 0
            if taps.fraction_bits:
                weights[merged].fixed += weight.fixed
            else:
                weights[merged].real += weight.real
        taps.first[i], taps.count[i] = first >> halvings, merged + 1


cdef void find_extent(Taps taps) noexcept:
    cdef Py_ssize_t i, start = 1 << 30, stop = 0, most = 0
    for i in range(taps.size):
        if taps.count[i]:
            start = min(start, taps.first[i])
            stop = max(stop, taps.first[i] + taps.count[i])
            most = max(most, taps.count[i])
    if not most:
        start, stop = 0, 1
    for i in range(taps.size):
        taps.first[i] = max(taps.first[i] - start, 0)
    taps.start, taps.stop, taps.most = start, stop, most


cdef Taps compute_taps(const Axis* axis, Recipe recipe, int halvings):
    """`axis` describes the image at its full size, and the taps read it halved `halvings` times."""
    cdef Filter filter = make_filter(axis.before.size, axis.resized, recipe.interpolation)
    cdef Taps taps = Taps.__new__(Taps)
    taps.size = axis.after.size
    taps.window = min(<Py_ssize_t>ceil(2 * filter.support) + 1, filter.inputs)

    cdef Py_ssize_t entries = (taps.size + WIDEST_VECTOR - 1) // WIDEST_VECTOR * WIDEST_VECTOR
    taps.memory = calloc(1, taps.window * sizeof(double) + entries * (2 + taps.window) * sizeof(int32_t))
    if taps.memory == NULL:
        raise MemoryError()
    cdef double* responses = <double*>taps.memory
    taps.first = <int32_t*>(responses + taps.window)
    taps.count = taps.first + entries
    taps.weights = <Weight*>(taps.count + entries)

    if recipe.arithmetic == Arithmetic.FIXED_22_BITS:
        taps.fraction_bits = MOST_FRACTION_BITS
    elif recipe.arithmetic == Arithmetic.FIXED_16_BITS:
        taps.fraction_bits = bits_within_int16(&filter, axis.resized, responses)

    cdef Py_ssize_t i, output, low, high
    cdef double total
    if filter.kind == Interpolation.NEAREST:
        place_nearest(taps, axis, filter.scale)
    else:
        for i in range(taps.size):
            output = axis.after.origin + axis.after.step * i
            if axis.after.low <= output < axis.after.high:
                total = sample(&filter, output, responses, &low, &high)
                place(taps, i, &axis.before, responses, total, low, high)
    if halvings:
        merge(taps, halvings)
    find_extent(taps)
    taps.is_copy = (
        axis.before.size == axis.resized
        and axis.before.step == axis.after.step
        and taps.most == 1
        and taps.stop - taps.start == taps.size
    )
    return taps
