# From coefficients to pixels, in the integer arithmetic of libjpeg's default methods, and so to the same bits.
#
# The inverse DCT takes a group of blocks that lie side by side, one in each 128 bits of eight vectors. An int32 lane
# holds a pair of int16, and `place_in_block` says where each coefficient goes so that no shuffle is needed first.

from libc.stdint cimport uint8_t
from libc.string cimport memcpy

from fastshard.vision._simd cimport LANES, ints, pack_pixels, splat

cdef extern from *:
    """
    typedef uint16_t words __attribute__((vector_size(4 * LANES)));
    #define GROUP (LANES / 4)
    #define multiply_words(a, b) ((ints)((words)(a) * (words)(b)))
    #define add_words(a, b) ((ints)((words)(a) + (words)(b)))
    #define ZIP_32(i, half) (i / 4 * 4 + half * 2 + i % 4 / 2 + i % 2 * LANES)
    #define ZIP_64(i, half) (i / 4 * 4 + half * 2 + i % 2 + i % 4 / 2 * LANES)
    #define TWO_ROWS(i, half) (i % (LANES / 2) / 2 * 4 + half * 2 + i / (LANES / 2) + i % 2 * LANES)
    #define zip_32(a, b, half) SHUFFLE(a, b, ZIP_32, half)
    #define zip_64(a, b, half) SHUFFLE(a, b, ZIP_64, half)
    #define two_rows(a, b, half) SHUFFLE(a, b, TWO_ROWS, half)

    #ifdef X86
    #define dot(pairs, a, b) X86_CALL(madd_epi16, pairs, splat((uint16_t)(a) | (uint32_t)(b) << 16))
    #define pack_words(a, b) X86_CALL(packs_epi32, a, b)
    static inline ints pack_bytes(ints a, ints b, ints c, ints d) {
        ints grouped = X86_CALL(packus_epi16, pack_words(a, b), pack_words(c, d));
        return X86_CALL(shuffle_epi8, grouped, (ints){EACH_LANE(PIXEL_LANE, 0)});
    }
    #if LANES == 16
    #define load_bytes(from) ((ints)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)(from))))
    #define load_words(from) ((ints)_mm512_cvtepu8_epi16(_mm256_loadu_si256((const __m256i *)(from))))
    #else
    #define load_bytes(from) ((ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)(from))))
    #define load_words(from) ((ints)_mm256_cvtepu8_epi16(_mm_loadu_si128((const __m128i *)(from))))
    #endif
    #else
    static inline ints dot(ints pairs, int a, int b) {
        return (((pairs & 0xFFFF) ^ 0x8000) - 0x8000) * a + (pairs >> 16) * b;
    }
    static inline ints saturate_word(ints v) {
        return if_less(v, splat(-32768), splat(-32768), if_less(v, splat(32767), v, splat(32767)));
    }
    static inline ints pack_words(ints a, ints b) {
        a = saturate_word(a), b = saturate_word(b);
        return (ints)(words){a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3]};
    }
    static inline ints pack_bytes(ints a, ints b, ints c, ints d) { return pack_pixels(a, b, c) | saturate(d) << 24; }
    #define load_bytes(from) __builtin_convertvector(*(const octets *)(from), ints)
    typedef uint8_t octet_pairs __attribute__((vector_size(2 * LANES), aligned(1)));
    #define load_words(from) ((ints)__builtin_convertvector(*(const octet_pairs *)(from), words))
    #endif
    static inline int32_t all_bits(ints v) {
        int32_t bits = 0;
        for (int i = 0; i < LANES; i++) bits |= v[i];
        return bits;
    }
    """
    enum:
        GROUP

    # On int16, wrapping around.
    ints multiply_words(ints a, ints b) noexcept nogil
    ints add_words(ints a, ints b) noexcept nogil
    ints dot(ints pairs, int first, int second) noexcept nogil
    # These work within each 128 bits. Packing saturates, and `half` must be a literal.
    ints pack_words(ints a, ints b) noexcept nogil
    ints pack_bytes(ints a, ints b, ints c, ints d) noexcept nogil
    ints zip_32(ints a, ints b, int half) noexcept nogil
    ints zip_64(ints a, ints b, int half) noexcept nogil
    # From the left and right halves of four rows of each block, two rows of the whole group.
    ints two_rows(ints left, ints right, int half) noexcept nogil
    # Widen bytes to int32, and to int16.
    ints load_bytes(const uint8_t* source) noexcept nogil
    ints load_words(const uint8_t* source) noexcept nogil
    int all_bits(ints vector) noexcept nogil


cdef inline int place_in_block(int row, int column) noexcept nogil:
    """Counted in int16 from the block's part of the first vector."""
    cdef const char* rank = b"\0\4\2\5\1\6\3\7"  # the transform pairs the frequencies as 0 4, 2 6, 1 3, 5 7
    row, column = rank[row], rank[column]
    return (column // 4 * 4 + row // 2) * 2 * LANES + column % 4 * 2 + row % 2


cdef inline void transform(const ints* pairs, ints* result, int rounding, int shift) noexcept nogil:
    """The inverse DCT of eight values. Its factors are the sums of those along libjpeg's flow graph."""
    cdef ints plus = dot(pairs[0], 8192, 8192) + rounding, minus = dot(pairs[0], 8192, -8192) + rounding
    cdef ints outer = dot(pairs[1], 10703, 4433), inner = dot(pairs[1], 4433, -10704)
    cdef ints even[4]
    cdef ints odd[4]
    cdef int i
    even[0], even[1], even[2], even[3] = plus + outer, minus + inner, minus - inner, plus - outer
    odd[0] = dot(pairs[2], 11363, 9633) + dot(pairs[3], 6437, 2260)
    odd[1] = dot(pairs[2], 9633, -2259) + dot(pairs[3], -11362, -6436)
    odd[2] = dot(pairs[2], 6437, -11362) + dot(pairs[3], 2261, 9633)
    odd[3] = dot(pairs[2], 2260, -6436) + dot(pairs[3], 9633, -11363)
    for i in range(4):
        result[i], result[7 - i] = (even[i] + odd[i]) >> shift, (even[i] - odd[i]) >> shift


cdef inline void transform_rows(const ints* rows, uint8_t* samples, Py_ssize_t stride) noexcept nogil:
    """The second pass, over four rows."""
    cdef ints a = zip_32(rows[0], rows[1], 0), b = zip_32(rows[2], rows[3], 0)
    cdef ints c = zip_32(rows[0], rows[1], 1), d = zip_32(rows[2], rows[3], 1)
    cdef ints pairs[4]
    cdef ints x[8]
    pairs[0], pairs[1], pairs[2], pairs[3] = zip_64(a, b, 0), zip_64(a, b, 1), zip_64(c, d, 0), zip_64(c, d, 1)
    transform(pairs, x, 257 << 17, 18)  # also adds 128
    a, b = pack_bytes(x[0], x[1], x[2], x[3]), pack_bytes(x[4], x[5], x[6], x[7])
    c, d = two_rows(a, b, 0), two_rows(a, b, 1)
    memcpy(samples, &c, 8 * GROUP)
    memcpy(samples + stride, <char*>&c + 8 * GROUP, 8 * GROUP)
    memcpy(samples + 2 * stride, &d, 8 * GROUP)
    memcpy(samples + 3 * stride, <char*>&d + 8 * GROUP, 8 * GROUP)


cdef inline ints inverse_dct(const ints* group, const ints* quantizers, uint8_t* samples,
                             Py_ssize_t stride) noexcept nogil:
    """Writes eight rows, and returns evidence for `overflowed`, which may be merged with `|`."""
    cdef ints pairs[8]
    cdef ints left[8]
    cdef ints right[8]
    cdef ints rows[8]
    cdef ints evidence = splat(0)
    cdef int i
    for i in range(8):
        pairs[i] = multiply_words(group[i], quantizers[i])
    transform(pairs, left, 1 << 10, 11)
    transform(pairs + 4, right, 1 << 10, 11)
    for i in range(8):
        rows[i] = pack_words(left[i], right[i])
        evidence |= add_words(rows[i], splat(0x40004000))
    transform_rows(rows, samples, stride)
    transform_rows(rows + 4, samples + 4 * stride, stride)
    return evidence


cdef inline bint overflowed(ints evidence) noexcept nogil:
    """Whether a first pass left 15 bits. No picture does, and each build of libjpeg then wraps in its own way."""
    return (<unsigned int>all_bits(evidence) & 0x80008000u) != 0


cdef inline ints column_sums(const uint8_t* near, const uint8_t* far) noexcept nogil:
    return multiply_words(load_words(near), splat(0x30003)) + load_words(far)


cdef inline void upsample(const uint8_t* near, const uint8_t* far, Py_ssize_t count, bint vertically,
                          ints* doubled) noexcept nogil:
    """Interpolates two bytes for each of `count` chroma samples, in whole vectors, from one more to each side."""
    cdef ints before = splat(0x80008 if vertically else 0x40004), after = splat(0x70007 if vertically else 0x80008)
    cdef ints centre, even, odd
    cdef Py_ssize_t x
    # No sum exceeds 12 bits, so none carries into the other half of its lane.
    for x in range((count + 2 * LANES - 1) // (2 * LANES)):
        centre = multiply_words(column_sums(near, far), splat(0x30003))
        even, odd = centre + column_sums(near - 1, far - 1) + before, centre + column_sums(near + 1, far + 1) + after
        doubled[x] = (even & 0x0FF00FF0) >> 4 | (odd & 0x0FF00FF0) << 4
        near += 2 * LANES
        far += 2 * LANES


cdef inline ints to_rgb(const uint8_t* luma, const uint8_t* blue, const uint8_t* red) noexcept nogil:
    cdef ints y = load_bytes(luma), cb = load_bytes(blue), cr = load_bytes(red)
    # Each constant rounds, and takes 128 off the chroma.
    return pack_pixels(y + ((cr * 91881 - 11728000) >> 16), y + ((8910336 - cb * 22554 - cr * 46802) >> 16),
                       y + ((cb * 116130 - 14831872) >> 16)) | splat(-1 << 24)


cdef inline void convert(const uint8_t* luma, const uint8_t* blue, const uint8_t* red, Py_ssize_t count,
                         char* pixels) noexcept nogil:
    """Writes exactly `count` packed pixels, but reads whole vectors."""
    cdef Py_ssize_t whole = count // LANES, x
    cdef ints last
    for x in range(whole):
        (<ints*>pixels)[x] = to_rgb(luma + x * LANES, blue + x * LANES, red + x * LANES)
    if whole:
        x = count - LANES
        (<ints*>(pixels + 4 * x))[0] = to_rgb(luma + x, blue + x, red + x)
    else:
        last = to_rgb(luma, blue, red)
        memcpy(pixels, &last, 4 * count)
