/* The kernels with AVX2. One multiply-add takes two neighbours and half of their weights. */
#include "images.h"

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>
#include <string.h>

#define AVX2 static __attribute__((target("avx2")))
#define INLINE AVX2 inline __attribute__((always_inline))
#define Z -1 /* In a shuffle, a zero byte. */

INLINE __m256i load(const void *at) { return _mm256_loadu_si256(at); }

INLINE __m256i repeat8(const void *at) { return _mm256_broadcastq_epi64(_mm_loadl_epi64(at)); }

INLINE __m256i repeat4(const void *at) {
    int32_t word;
    memcpy(&word, at, 4);
    return _mm256_set1_epi32(word);
}

/* From the sums for the high and the low halves of the weights to pixel values. */
INLINE __m256i rounded(__m256i high, __m256i low) {
    __m256i sum = _mm256_add_epi32(_mm256_slli_epi32(high, LOW_BITS), low);
    sum = _mm256_add_epi32(sum, _mm256_set1_epi32(1 << (PRECISION - 1)));
    return _mm256_srai_epi32(sum, PRECISION);
}

/* Two output pixels, as r g r g | b a b a. */
INLINE __m256i two_pixels(const uint8_t *in, const int *first, const Pair *weights, int pairs) {
    /* Each channel of two neighbours, twice: once for each half of their weights. */
    const __m256i spread = _mm256_setr_epi8(0, Z, 4, Z, 0, Z, 4, Z, 1, Z, 5, Z, 1, Z, 5, Z,
                                            2, Z, 6, Z, 2, Z, 6, Z, 3, Z, 7, Z, 3, Z, 7, Z);
    __m256i sums[2] = {0};
    for (ptrdiff_t p = 0; p < pairs; p++)
        for (int i = 0; i < 2; i++) {
            __m256i pixels = _mm256_shuffle_epi8(repeat8(in + 4L * first[i] + 8 * p), spread);
            __m256i products = _mm256_madd_epi16(pixels, repeat8(weights + i * pairs + p));
            sums[i] = _mm256_add_epi32(sums[i], products);
        }
    __m256 a = _mm256_castsi256_ps(sums[0]), b = _mm256_castsi256_ps(sums[1]);
    return rounded(_mm256_castps_si256(_mm256_shuffle_ps(a, b, _MM_SHUFFLE(2, 0, 2, 0))),
                   _mm256_castps_si256(_mm256_shuffle_ps(a, b, _MM_SHUFFLE(3, 1, 3, 1))));
}

INLINE __m256i to_bytes(const __m256i *v) {
    return _mm256_packus_epi16(_mm256_packs_epi32(v[0], v[1]), _mm256_packs_epi32(v[2], v[3]));
}

INLINE void across_with(const Axis *axis, int pairs, const uint8_t *in, uint8_t *out) {
    const int *first = axis->first, *end = first + axis->count;
    for (const Pair *weights = axis->weights; first < end; out += 4 * BLOCK) {
        __m256i values[4];
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++, first += 2, weights += 2 * pairs)
            values[i] = two_pixels(in, first, weights, pairs);
        __m256i bytes = to_bytes(values);
        __m128i rg = _mm256_castsi256_si128(bytes), ba = _mm256_extracti128_si256(bytes, 1);
        _mm_storeu_si128((void *)out, _mm_unpacklo_epi16(rg, ba));
        _mm_storeu_si128((void *)(out + 16), _mm_unpackhi_epi16(rg, ba));
    }
}

AVX2 void across(const Axis *axis, const uint8_t *in, uint8_t *out) {
    switch (axis->pairs) { /* The usual counts get unrolled loops. */
        case 1: across_with(axis, 1, in, out); break;
        case 2: across_with(axis, 2, in, out); break;
        case 3: across_with(axis, 3, in, out); break;
        default: across_with(axis, axis->pairs, in, out);
    }
}

INLINE void down_with(uint8_t *const *rows, const Pair *weights, int pairs, size_t at, int count,
                      uint8_t *restrict out) {
    const __m256i zero = _mm256_setzero_si256();
    for (int next = 0; next < count; next += 32) {
        int from = MIN(next, count - 32); /* The last step overlaps the one before. */
        __m256i high[4] = {0}, low[4] = {0};
        for (int p = 0; p < pairs; p++) {
            __m256i upper = load(rows[2 * p] + at + from);
            __m256i lower = load(rows[2 * p + 1] + at + from);
            __m256i a = _mm256_unpacklo_epi8(upper, lower), b = _mm256_unpackhi_epi8(upper, lower);
            __m256i both[] = {_mm256_unpacklo_epi8(a, zero), _mm256_unpackhi_epi8(a, zero),
                              _mm256_unpacklo_epi8(b, zero), _mm256_unpackhi_epi8(b, zero)};
            __m256i highs = repeat4(weights[p].high), lows = repeat4(weights[p].low);
            for (int i = 0; i < 4; i++) {
                high[i] = _mm256_add_epi32(high[i], _mm256_madd_epi16(both[i], highs));
                low[i] = _mm256_add_epi32(low[i], _mm256_madd_epi16(both[i], lows));
            }
        }
        for (int i = 0; i < 4; i++) high[i] = rounded(high[i], low[i]);
        _mm256_storeu_si256((void *)(out + from), to_bytes(high));
    }
}

AVX2 void down(uint8_t *const *rows, const Pair *weights, int pairs, size_t at, int count,
               uint8_t *out) {
    if (count < 32)
        portable_kernels.down(rows, weights, pairs, at, count, out);
    else if (pairs == 1)
        down_with(rows, weights, 1, at, count, out);
    else if (pairs == 2)
        down_with(rows, weights, 2, at, count, out);
    else
        down_with(rows, weights, pairs, at, count, out);
}

/* 32 pixels, to planes. */
INLINE void store_planes(const uint8_t *in, int channels, size_t plane, uint8_t *out) {
    const __m256i by_channel = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
    const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    __m256i v[4];
    for (int i = 0; i < 4; i++) v[i] = _mm256_shuffle_epi8(load(in + 32 * i), by_channel);
    __m256i rg0 = _mm256_unpacklo_epi32(v[0], v[1]), ba0 = _mm256_unpackhi_epi32(v[0], v[1]);
    __m256i rg1 = _mm256_unpacklo_epi32(v[2], v[3]), ba1 = _mm256_unpackhi_epi32(v[2], v[3]);
    __m256i planes[] = {_mm256_unpacklo_epi64(rg0, rg1), _mm256_unpackhi_epi64(rg0, rg1),
                        _mm256_unpacklo_epi64(ba0, ba1), _mm256_unpackhi_epi64(ba0, ba1)};
    for (int c = 0; c < 4 && c < channels; c++, out += plane)
        _mm256_storeu_si256((void *)out, _mm256_permutevar8x32_epi32(planes[c], order));
}

/* 32 pixels, to three bytes each. */
INLINE void store_rgb(const uint8_t *in, uint8_t *out) {
    const __m256i without_alpha = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, Z, Z, Z, Z));
    const __m256i order = _mm256_setr_epi32(0, 1, 2, 4, 5, 6, 3, 7);
    for (int i = 0; i < 4; i++, in += 32, out += 24) {
        __m256i v = _mm256_shuffle_epi8(load(in), without_alpha);
        v = _mm256_permutevar8x32_epi32(v, order);
        _mm_storeu_si128((void *)out, _mm256_castsi256_si128(v));
        _mm_storel_epi64((void *)(out + 16), _mm256_extracti128_si256(v, 1));
    }
}

AVX2 void store(const uint8_t *in, int count, int channels, size_t plane, uint8_t *out) {
    bool is_planar = plane || channels == 1;
    if (count < 32 || !(is_planar || channels == 3)) {
        portable_kernels.store(in, count, channels, plane, out);
        return;
    }
    for (int next = 0; next < count; next += 32) {
        int from = MIN(next, count - 32);
        if (is_planar)
            store_planes(in + 4 * from, channels, plane, out + from);
        else
            store_rgb(in + 4 * from, out + 3 * from);
    }
}

const Kernels *avx2_kernels(void) {
    static const Kernels kernels = {across, down, store};
    return __builtin_cpu_supports("avx2") ? &kernels : NULL;
}
#else
const Kernels *avx2_kernels(void) { return NULL; }
#endif
