# Vectors as wide as the compiler's target allows. Cython takes them for scalars, and C's vector extensions give its
# arithmetic their meaning. Only what operators cannot say is written in C.

from libc.stdint cimport int32_t


cdef extern from *:
    """
    #include <stdint.h>
    #include <string.h>
    #if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
    #error "fastshard's image kernel needs a little-endian machine"
    #endif

    #define FOUR_LANES(f, i, k) f(i, k), f((i + 1), k), f((i + 2), k), f((i + 3), k)
    #if defined(__AVX512BW__)
    #define LANES 16
    #define EACH_LANE(f, k) FOUR_LANES(f, 0, k), FOUR_LANES(f, 4, k), FOUR_LANES(f, 8, k), FOUR_LANES(f, 12, k)
    #define X86(name) _mm512_##name
    #define X86_VECTOR __m512i
    #define X86_STREAM _mm512_stream_si512
    #elif defined(__AVX2__)
    #define LANES 8
    #define EACH_LANE(f, k) FOUR_LANES(f, 0, k), FOUR_LANES(f, 4, k)
    #define X86(name) _mm256_##name
    #define X86_VECTOR __m256i
    #define X86_STREAM _mm256_stream_si256
    #else
    #define LANES 4
    #define EACH_LANE(f, k) FOUR_LANES(f, 0, k)
    #endif

    typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(1)));
    typedef float floats __attribute__((vector_size(4 * LANES), aligned(4)));
    typedef uint16_t shorts __attribute__((vector_size(2 * LANES), aligned(2)));
    typedef uint8_t octets __attribute__((vector_size(LANES), aligned(1)));

    #if defined(__clang__)
    #define SHUFFLE(a, b, f, k) __builtin_shufflevector(a, b, EACH_LANE(f, k))
    #else
    #define SHUFFLE(a, b, f, k) __builtin_shuffle(a, b, (ints){EACH_LANE(f, k)})
    #endif
    #define ZIP_LANE(i, half) (half * LANES / 2 + i / 2 + i % 2 * LANES)
    #define RED_GREEN_LANE(i, third) ((third * LANES + i) / 3 + ((third * LANES + i) % 3 ? LANES : 0))
    #define BLUE_LANE(i, third) ((third * LANES + i) % 3 == 2 ? (third * LANES + i) / 3 + LANES : i)
    #define zip_lanes(a, b, half) SHUFFLE(a, b, ZIP_LANE, half)
    #define interleave(r, g, b, third) SHUFFLE(SHUFFLE(r, g, RED_GREEN_LANE, third), b, BLUE_LANE, third)

    #define splat(x) ((ints){0} + (int32_t)(x))
    #define as_ints(v) ((ints)(v))
    #define as_floats(v) ((floats)(v))
    #define to_ints(v) __builtin_convertvector(v, ints)
    #define to_floats(v) __builtin_convertvector(v, floats)
    #define store_shorts(to, i, v) (((shorts *)(to))[i] = __builtin_convertvector(v, shorts))
    #define store_octets(to, i, v) (((octets *)(to))[i] = low_octets(v))
    static inline ints if_less(ints a, ints b, ints yes, ints no) { return (yes & (a < b)) | (no & (a >= b)); }

    typedef double doubles __attribute__((vector_size(4 * LANES), aligned(8)));
    typedef struct { doubles half[2]; } Wide;
    #define OWN_LANE(i, unused) i
    #define lane_numbers() ((ints){EACH_LANE(OWN_LANE, 0)})

    #ifdef X86
    #include <immintrin.h>
    #define X86_CALL(name, a, b) ((ints)X86(name)((X86_VECTOR)(a), (X86_VECTOR)(b)))
    #if LANES == 16
    #define X86_HALF(v, i) _mm512_extracti64x4_epi64((__m512i)(v), i)
    #define X86_JOIN(low, high) _mm512_inserti64x4(_mm512_castsi256_si512((__m256i)(low)), (__m256i)(high), 1)
    #define X86_HALF_FLOATS __m256
    #define X86_FLOOR(v) _mm512_roundscale_pd(v, _MM_FROUND_FLOOR)
    #define X86_QUADS(q) X86_JOIN(_mm256_set_m128i(q(1), q(0)), _mm256_set_m128i(q(3), q(2)))
    #define low_octets(v) ((octets)_mm512_cvtepi32_epi8((__m512i)(v)))
    #define any_negative(v) (_mm512_movepi32_mask((__m512i)(v)) != 0)
    #else
    #define X86_HALF(v, i) _mm256_extracti128_si256((__m256i)(v), i)
    #define X86_JOIN(low, high) _mm256_set_m128i((__m128i)(high), (__m128i)(low))
    #define X86_HALF_FLOATS __m128
    #define X86_FLOOR(v) _mm256_floor_pd(v)
    #define X86_QUADS(q) X86_JOIN(q(0), q(1))
    #define low_octets(v) __builtin_convertvector(v, octets)
    #define any_negative(v) (_mm256_movemask_ps((__m256)(v)) != 0)
    #endif
    #define X86_WIDEN(name, type, v) ((Wide){{X86(name)((type)X86_HALF(v, 0)), X86(name)((type)X86_HALF(v, 1))}})
    static inline Wide widened(floats v) { return X86_WIDEN(cvtps_pd, X86_HALF_FLOATS, v); }
    static inline Wide widened_ints(ints v) { return X86_WIDEN(cvtepi32_pd, __typeof__(X86_HALF(v, 0)), v); }
    #define X86_NARROW(name, v) X86_JOIN(X86(name)(v.half[0]), X86(name)(v.half[1]))
    static inline floats narrowed(Wide v) { return (floats)X86_NARROW(cvtpd_ps, v); }
    static inline ints truncated(Wide v) { return (ints)X86_NARROW(cvttpd_epi32, v); }
    static inline Wide floored(Wide v) { return (Wide){{X86_FLOOR(v.half[0]), X86_FLOOR(v.half[1])}}; }
    #define multiply_add(v, weight, total) ((floats)X86(fmadd_ps)(v, X86(set1_ps)(weight), total))
    #define smallest(a, b) X86_CALL(min_epi32, a, b)
    #define largest(a, b) X86_CALL(max_epi32, a, b)
    #define X86_QUAD(i) _mm_loadu_si128((const __m128i *)(pixels + offsets[4 * i + k]))
    #define X86_ZIP(name, a, b) X86_CALL(unpack##name, a, b)
    static inline void load_quads(const int32_t *pixels, const int32_t *offsets, ints *quads) {
        ints q[4];
        for (int k = 0; k < 4; k++) q[k] = (ints)X86_QUADS(X86_QUAD);
        ints a = X86_ZIP(lo_epi32, q[0], q[1]), b = X86_ZIP(lo_epi32, q[2], q[3]);
        ints c = X86_ZIP(hi_epi32, q[0], q[1]), d = X86_ZIP(hi_epi32, q[2], q[3]);
        quads[0] = X86_ZIP(lo_epi64, a, b), quads[1] = X86_ZIP(hi_epi64, a, b);
        quads[2] = X86_ZIP(lo_epi64, c, d), quads[3] = X86_ZIP(hi_epi64, c, d);
    }
    #define CHANNEL_LANE(i, c) (int32_t)(0x80808000u + i % 4 * 4 + c)
    #define PIXEL_LANE(i, unused) (0x0C080400 + i % 4 * 0x01010101)
    static inline ints channel(ints pixels, int c) {
        return X86_CALL(shuffle_epi8, pixels, (ints){EACH_LANE(CHANNEL_LANE, c)});
    }
    static inline ints pack_pixels(ints r, ints g, ints b) {
        ints grouped = X86_CALL(packus_epi16, X86_CALL(packs_epi32, r, g), X86_CALL(packs_epi32, b, b));
        return X86_CALL(shuffle_epi8, grouped, (ints){EACH_LANE(PIXEL_LANE, 0)});
    }
    #define to_halves(v) ((ints)X86(cvtepu16_epi32)(X86(cvtps_ph)(v, _MM_FROUND_TO_NEAREST_INT)))
    #define stream(to, v) X86_STREAM((X86_VECTOR *)(to), (X86_VECTOR)(v))
    #define finish_streaming() _mm_sfence()
    #else
    static inline Wide widened(floats v) { return (Wide){{{v[0], v[1]}, {v[2], v[3]}}}; }
    static inline Wide widened_ints(ints v) { return (Wide){{{v[0], v[1]}, {v[2], v[3]}}}; }
    #define WIDE_LANE(i, v) v.half[i / 2][i % 2]
    // Without volatile, GCC 12 drops the rounding when the result is widened again.
    static inline floats narrowed(Wide v) { volatile floats rounded = {EACH_LANE(WIDE_LANE, v)}; return rounded; }
    static inline ints truncated(Wide v) { return (ints){EACH_LANE(WIDE_LANE, v)}; }
    static inline Wide floored(Wide v) {
        for (int i = 0; i < 4; i++) WIDE_LANE(i, v) = __builtin_floor(WIDE_LANE(i, v));
        return v;
    }
    #define low_octets(v) __builtin_convertvector(v, octets)
    static inline int any_negative(ints v) { return (v[0] | v[1] | v[2] | v[3]) < 0; }
    #define multiply_add(v, weight, total) ((v) * (weight) + (total))
    static inline ints smallest(ints a, ints b) { return if_less(a, b, a, b); }
    static inline ints largest(ints a, ints b) { return if_less(a, b, b, a); }
    #define QUAD_LANE(i, k) pixels[offsets[i] + k]
    static inline void load_quads(const int32_t *pixels, const int32_t *offsets, ints *quads) {
        for (int k = 0; k < 4; k++) quads[k] = (ints){EACH_LANE(QUAD_LANE, k)};
    }
    static inline ints channel(ints pixels, int c) { return (pixels >> 8 * c) & 255; }
    static inline ints saturate(ints v) { return ((v & (v > 0)) | (v > 255)) & 255; }
    static inline ints pack_pixels(ints r, ints g, ints b) {
        return saturate(r) | saturate(g) << 8 | saturate(b) << 16;
    }
    static inline ints to_halves(floats v) {
        ints size = as_ints(v) & 0x7FFFFFFF;
        ints normal = (size - 0x38000000 + 0xFFF + (size >> 13 & 1)) >> 13;
        ints subnormal = as_ints(as_floats(size) + 0.5f) - 0x3F000000;
        ints finite = if_less(size, splat(0x38800000), subnormal, normal);
        ints beyond = if_less(splat(0x7F800000), size, splat(0x7E00), splat(0x7C00));
        return if_less(size, splat(0x47800000), finite, beyond) | (as_ints(v) >> 16 & 0x8000);
    }
    #define stream(to, v) (*(to) = (v))
    #define finish_streaming()
    #endif
    """
    enum:
        LANES
    ctypedef int ints
    ctypedef float floats
    ctypedef double doubles
    # LANES doubles, which take two registers.
    ctypedef struct Wide:
        doubles half[2]

    ints splat(int value) noexcept nogil
    # `as_` keeps the bits, `to_` keeps the value.
    ints as_ints(floats vector) noexcept nogil
    floats as_floats(ints vector) noexcept nogil
    ints to_ints(floats vector) noexcept nogil
    floats to_floats(ints vector) noexcept nogil
    ints to_halves(floats vector) noexcept nogil
    ints if_less(ints a, ints b, ints yes, ints no) noexcept nogil
    ints smallest(ints a, ints b) noexcept nogil
    ints largest(ints a, ints b) noexcept nogil
    bint any_negative(ints vector) noexcept nogil
    ints lane_numbers() noexcept nogil
    floats multiply_add(floats vector, float weight, floats total) noexcept nogil

    Wide widened(floats vector) noexcept nogil
    Wide widened_ints(ints vector) noexcept nogil
    floats narrowed(Wide vector) noexcept nogil
    ints truncated(Wide vector) noexcept nogil
    Wide floored(Wide vector) noexcept nogil

    # Lane i of `quads[k]` becomes `pixels[offsets[i] + k]`, for k below 4.
    void load_quads(const int32_t* pixels, const int32_t* offsets, ints* quads) noexcept nogil

    # One half of a0 b0 a1 b1 ..., and one third of r0 g0 b0 r1 g1 b1 ... The last argument must be a literal.
    ints zip_lanes(ints a, ints b, int half) noexcept nogil
    ints interleave(ints red, ints green, ints blue, int third) noexcept nogil

    # A packed pixel is the bytes red, green, blue and one that means nothing. Packing saturates.
    ints channel(ints pixels, int index) noexcept nogil
    ints pack_pixels(ints red, ints green, ints blue) noexcept nogil

    void store_shorts(void* to, Py_ssize_t index, ints vector) noexcept nogil
    void store_octets(void* to, Py_ssize_t index, ints vector) noexcept nogil
    # A store past the caches, to an aligned address.
    void stream(ints* to, ints vector) noexcept nogil
    void finish_streaming() noexcept nogil


cdef inline void transpose(const ints* source, Py_ssize_t source_stride, ints* target,
                           Py_ssize_t target_stride) noexcept nogil:
    cdef ints square[LANES]
    cdef ints zipped[LANES]
    cdef int i, _round
    for i in range(LANES):
        square[i] = source[i * source_stride]
    for _round in range(2 + (LANES >= 8) + (LANES >= 16)):
        for i in range(LANES // 2):
            zipped[2 * i] = zip_lanes(square[i], square[i + LANES // 2], 0)
            zipped[2 * i + 1] = zip_lanes(square[i], square[i + LANES // 2], 1)
        for i in range(LANES):
            square[i] = zipped[i]
    for i in range(LANES):
        target[i * target_stride] = square[i]
