/* From a position in an epoch to a record's place in its file. reference.py defines both steps. */
#include "codec.h"

static uint64_t feistel(uint64_t value, int bits, const uint64_t *seeds, int64_t rounds) {
    int low_bits = bits / 2, high_bits = bits - low_bits;
    uint64_t high = value >> low_bits, low = value & ((UINT64_C(1) << low_bits) - 1);
    for (int64_t round = 0; round < rounds; round++) {
        uint64_t noise = (low + seeds[round]) * UINT64_C(0x9E3779B97F4A7C15);
        noise = (noise ^ noise >> 32) * UINT64_C(0xBF58476D1CE4E5B9);
        uint64_t mixed = high ^ noise >> (64 - high_bits);
        high = low, low = mixed;
        low_bits = high_bits, high_bits = bits - low_bits;
    }
    return high << low_bits | low;
}

void permute(uint64_t *values, int64_t count, uint64_t size, int bits, const uint64_t *seeds,
             int64_t rounds) {
    for (uint64_t *value = values; value < values + count; value++) {
        do *value = feistel(*value, bits, seeds, rounds);
        while (*value >= size);
    }
}

bool locate(const int64_t *indices, int64_t count, const ShardSpan *spans, int64_t span_count,
            const int64_t *entries, int64_t entry_count, int64_t *out) {
    int64_t *files = out, *numbers = out + count, *offsets = out + 2 * count, *sizes = out + 3 * count;
    for (int64_t i = 0; i < count; i++) {
        const ShardSpan *span = spans; /* Find the last one that begins at or before the index. */
        for (int64_t left = span_count; left > 1; left -= left / 2)
            span += span[left / 2].first_index <= indices[i] ? left / 2 : 0;
        uint64_t within = (uint64_t)indices[i] - span->first_index;
        files[i] = span->file, numbers[i] = span->first_number + within;
        if (!entry_count) continue;
        uint64_t entry = span->first_entry + within;
        if (entry >= (uint64_t)entry_count - 1) return false;
        offsets[i] = entries[entry], sizes[i] = (uint64_t)entries[entry + 1] - entries[entry];
    }
    return true;
}
