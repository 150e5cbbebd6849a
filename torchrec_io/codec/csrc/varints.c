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

/* Whether a varint among 64 bytes is over four bytes long. `stops` has a bit where one ends. */
INLINE bool has_long(uint64_t stops) {
    uint64_t pairs = ~stops & ~stops >> 1;
    return pairs & pairs >> 2;
}

#ifdef __x86_64__
#include <immintrin.h>

/* For each set of places in 8 bytes, the shuffle that takes the four bytes from each place on. */
static _Alignas(32) uint32_t shuffles[256][8];

__attribute__((constructor)) static void fill_shuffles(void) {
    for (int places = 0; places < 256; places++)
        for (int rest = places, i = 0; rest; rest &= rest - 1)
            shuffles[places][i++] = 0x03020100 + 0x01010101 * __builtin_ctz(rest);
}

/* Decodes blocks for as long as their varints are at most four bytes long, as token ids are.
 * Returns how many values. The first loop gives each a word, so that the second vectorises. */
__attribute__((target("avx2,popcnt"))) static int decode_short(Span *s, int64_t *out, int64_t room) {
    uint32_t words[512];
    int count = 0, most = room < 512 ? room : 512;
    while (most - count >= 64 && span_size(*s) >= 72) {
        const uint8_t *in = s->at;
        uint32_t low = _mm256_movemask_epi8(_mm256_loadu_si256((const __m256i *)in));
        uint32_t high = _mm256_movemask_epi8(_mm256_loadu_si256((const __m256i *)in + 1));
        uint64_t stops = ~((uint64_t)high << 32 | low);
        if (has_long(stops)) break;
        int unfinished = __builtin_clzll(stops);
        uint64_t starts = (stops << 1 | 1) & UINT64_MAX >> unfinished;
        for (int i = 0; i < 64; i += 8) {
            uint8_t places = starts >> i;
            __m256i bytes = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)(in + i)));
            __m256i taken = _mm256_shuffle_epi8(bytes, _mm256_load_si256((__m256i *)shuffles[places]));
            _mm256_storeu_si256((__m256i *)(words + count), taken);
            count += __builtin_popcount(places);
        }
        s->at += 64 - unfinished;
    }
    for (int i = 0; i < count; i++) {
        uint32_t ends = ~words[i] & (uint32_t)HIGH_BITS, x = words[i] & (ends ^ (ends - 1));
        x = (x & 0x007f007f) | (x & 0x7f007f00) >> 1;
        out[i] = (x & 0x00003fff) | (x & 0x3fff0000) >> 2;
    }
    return count;
}
#endif

/* Decodes the varints that end at `stops`. Returns how many, or -1 if one is over ten bytes. */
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
     * values in 64 bytes first. A block yields at most 64 values, and loads reach 8 bytes past. */
    while (span_size(s) >= 72 && out_end - out >= 64) {
        uint64_t stops = 0;
        for (int i = 0; i < 64; i += 8)
            stops |= ((~load64(s.at + i) & HIGH_BITS) * 0x0002040810204081u) >> 56 << i;
#ifdef __x86_64__
        if (stops != UINT64_MAX && !has_long(stops) && __builtin_cpu_supports("avx2")) {
            out += decode_short(&s, out, out_end - out);
            continue;
        }
#endif
        int count = 64;
        if (stops == UINT64_MAX) widen(out, s.at, 64);
        else count = decode_any(s.at, stops, out);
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
