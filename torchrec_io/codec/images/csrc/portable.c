/* The kernels in plain C, in loops that compilers vectorise. */
#include "images.h"

enum { HALF = 1 << (PRECISION - 1), CHUNK = 256 };

static inline int32_t weight(const Pair *pair, int which) {
    return pair->high[which] * (1 << LOW_BITS) + pair->low[which];
}

static inline uint8_t to_byte(int32_t sum) { return MIN(MAX(sum >> PRECISION, 0), 255); }

static void across(const Axis *axis, const uint8_t *restrict in, uint8_t *restrict out) {
    const Pair *pair = axis->weights;
    int count = axis->count, pairs = axis->pairs;
    for (int from = 0; from < count; from += CHUNK / 4) {
        int32_t sums[CHUNK];
        int size = MIN(count - from, CHUNK / 4);
        for (int i = 0; i < size; i++) {
            const uint8_t *pixels = in + 4 * axis->first[from + i];
            int32_t sum[4] = {HALF, HALF, HALF, HALF};
            for (int p = 0; p < pairs; p++, pair++, pixels += 8)
                for (int c = 0; c < 4; c++)
                    sum[c] += pixels[c] * weight(pair, 0) + pixels[4 + c] * weight(pair, 1);
            for (int c = 0; c < 4; c++) sums[4 * i + c] = sum[c];
        }
        for (int i = 0; i < 4 * size; i++) out[4 * from + i] = to_byte(sums[i]);
    }
}

static void down(uint8_t *const *rows, const Pair *weights, int pairs, size_t at, int count,
                 uint8_t *restrict out) {
    for (int from = 0; from < count; from += CHUNK) {
        int32_t sums[CHUNK];
        int size = MIN(count - from, CHUNK);
        for (int i = 0; i < size; i++) sums[i] = HALF;
        for (int p = 0; p < pairs; p++) {
            const uint8_t *upper = rows[2 * p] + at + from, *lower = rows[2 * p + 1] + at + from;
            Pair w = weights[p];
            for (int i = 0; i < size; i++)
                sums[i] += (upper[i] * w.high[0] + lower[i] * w.high[1]) * (1 << LOW_BITS) +
                           (upper[i] * w.low[0] + lower[i] * w.low[1]);
        }
        for (int i = 0; i < size; i++) out[from + i] = to_byte(sums[i]);
    }
}

static inline void pack(const uint8_t *restrict in, int count, int channels,
                        uint8_t *restrict out) {
    for (ptrdiff_t i = 0; i < count; i++)
        for (int c = 0; c < channels; c++) out[channels * i + c] = in[4 * i + c];
}

static void store(const uint8_t *in, int count, int channels, size_t plane, uint8_t *out) {
    if (plane || channels == 1)
        for (int c = 0; c < channels; c++) pack(in + c, count, 1, out + c * plane);
    else if (channels == 2)
        pack(in, count, 2, out);
    else if (channels == 3)
        pack(in, count, 3, out);
    else
        pack(in, count, 4, out);
}

const Kernels portable_kernels = {across, down, store};
