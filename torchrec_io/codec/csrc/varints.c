/* Packed runs of varints, which is how an int64 list is stored. */
#include "wire.h"

int64_t count_varints(Span s) {
    if (s.at < s.end && s.end[-1] >= 128) return -1;
    int64_t count = 0;
    int open = 0; /* Bytes seen so far of a varint that has not ended. */
    for (; span_size(s) >= 8; s.at += 8) {
        uint64_t stops = ~load64(s.at) & HIGH_BITS;
        if (open + (stops ? __builtin_ctzll(stops) / 8 : 8) >= 10) return -1;
        open = stops ? __builtin_clzll(stops) / 8 : open + 8;
        count += ((stops >> 7) * 0x0101010101010101u) >> 56;
    }
    for (; s.at < s.end; s.at++) {
        if (*s.at < 128) count++, open = 0;
        else if (++open >= 10) return -1;
    }
    return count;
}

INLINE void widen(int64_t *restrict out, const uint8_t *restrict in, int count) {
    for (int i = 0; i < count; i++) out[i] = in[i];
}

/* These two decode the varints that end where `stops` has its bits, and return how many. */

/* None is over four bytes long. Split in two, most of the work is in a loop that vectorises. */
INLINE int decode_short(const uint8_t *in, uint64_t stops, int64_t *restrict out) {
    uint32_t words[64];
    int count = 0;
    for (int first = 0; stops; first = __builtin_ctzll(stops) + 1, stops &= stops - 1)
        words[count++] = load32(in + first);
    for (int i = 0; i < count; i++) {
        uint32_t ends = ~words[i] & (uint32_t)HIGH_BITS, x = words[i] & (ends ^ (ends - 1));
        x = (x & 0x007f007f) | (x & 0x7f007f00) >> 1;
        out[i] = (x & 0x00003fff) | (x & 0x3fff0000) >> 2;
    }
    return count;
}

/* Returns -1 if one is over ten bytes long. */
INLINE int decode_any(const uint8_t *in, uint64_t stops, int64_t *restrict out) {
    int count = 0;
    for (int first = 0; stops; first = __builtin_ctzll(stops) + 1, stops &= stops - 1) {
        int extra = __builtin_ctzll(stops) - first;
        uint64_t word = load64(in + first);
        if (__builtin_expect(extra < 8, 1)) {
            out[count++] = squeeze(word & (UINT64_MAX >> (56 - 8 * extra)));
        } else {
            if (extra > 9) return -1;
            uint64_t tenth = extra > 8 ? in[first + 9] : 0;
            out[count++] = squeeze(word) | (uint64_t)(in[first + 8] & 127) << 56 | tenth << 63;
        }
    }
    return count;
}

int64_t decode_varints(Span s, void *start, int64_t room) {
    int64_t *out = start;
    const int64_t *out_end = out + room;
    /* A branch on each value's length is mispredicted half the time, so find the ends of all the
     * values in 64 bytes first. A block yields at most 64 values, and loads reach 7 bytes past. */
    while (span_size(s) >= 72 && out_end - out >= 64) {
        uint64_t stops = 0;
        for (int i = 0; i < 64; i += 8)
            stops |= ((~load64(s.at + i) & HIGH_BITS) * 0x0002040810204081u) >> 56 << i;
        uint64_t pairs = ~stops & ~stops >> 1; /* Two bytes in a row that end nothing. */
        int count = 64;
        if (stops == UINT64_MAX) widen(out, s.at, 64);
        else if (pairs & pairs >> 2) count = decode_any(s.at, stops, out);
        else count = decode_short(s.at, stops, out);
        if (count <= 0) return -1;
        s.at += 64 - __builtin_clzll(stops), out += count;
    }
    while (s.at < s.end) {
        uint64_t value;
        if (span_size(s) >= 8 && out_end - out >= 8 && !(load64(s.at) & HIGH_BITS)) {
            widen(out, s.at, 8);
            s.at += 8, out += 8;
            continue;
        }
        if (out == out_end || !read_varint(&s, 10, &value)) return -1;
        *out++ = value;
    }
    return room - (out_end - out);
}
