/* Rows of tokens, made of pieces of records. */
#include "codec.h"

bool pieces_fit(Pieces p, int64_t value_count) {
    int64_t i = 0;
    for (int64_t row = 0; row < p.rows; row++) {
        int64_t room = p.length;
        for (; i < p.count && p.owners[i] == row; room -= p.counts[i++])
            if (p.counts[i] < 0 || p.counts[i] > room || p.starts[i] < 0 || p.starts[i] > p.ends[i] ||
                p.ends[i] > value_count || p.counts[i] - 1 > p.ends[i] - p.starts[i])
                return false;
    }
    return i == p.count;
}

void pack_rows(Pieces p, const uint8_t *values, const uint8_t *eos, const uint8_t *padding,
               int64_t unit, uint8_t *out) {
    for (int64_t row = 0, i = 0; row < p.rows; row++) {
        uint8_t *row_end = out + p.length * unit;
        for (; i < p.count && p.owners[i] == row; out += p.counts[i++] * unit) {
            int64_t left = p.ends[i] - p.starts[i], taken = left < p.counts[i] ? left : p.counts[i];
            if (taken) memcpy(out, values + p.starts[i] * unit, taken * unit);
            if (taken < p.counts[i]) memcpy(out + taken * unit, eos, unit);
        }
        memcpy(out, padding, row_end - out);
        out = row_end;
    }
}

void number_rows(Pieces p, int64_t *segments, int64_t *positions) {
    for (int64_t row = 0, i = 0, at = 0; row < p.rows; row++) {
        for (int64_t segment = 1; i < p.count && p.owners[i] == row; i++, segment++)
            for (int64_t k = 0, count = p.counts[i]; k < count; k++, at++)
                segments[at] = segment, positions[at] = k;
        for (; at < (row + 1) * p.length; at++) segments[at] = positions[at] = 0;
    }
}
