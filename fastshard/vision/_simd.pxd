# Vectors as wide as the compiler's target allows. Cython takes them for scalars, and C's vector extensions give its
# arithmetic their meaning. Only what operators cannot say is written in C.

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
    #define store_octets(to, i, v) (((octets *)(to))[i] = __builtin_convertvector(v, octets))
    static inline ints if_less(ints a, ints b, ints yes, ints no) { return (yes & (a < b)) | (no & (a >= b)); }

    #ifdef X86
    #include <immintrin.h>
    #define X86_CALL(name, a, b) ((ints)X86(name)((X86_VECTOR)(a), (X86_VECTOR)(b)))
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

    ints splat(int value) noexcept nogil
    # `as_` keeps the bits, `to_` keeps the value.
    ints as_ints(floats vector) noexcept nogil
    floats as_floats(ints vector) noexcept nogil
    ints to_ints(floats vector) noexcept nogil
    floats to_floats(ints vector) noexcept nogil
    ints to_halves(floats vector) noexcept nogil
    ints if_less(ints a, ints b, ints yes, ints no) noexcept nogil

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
