/* Protobuf's wire format. No function here reads outside the Span it is given. */
#ifndef TORCHREC_IO_WIRE_H
#define TORCHREC_IO_WIRE_H

#include "codec.h"

#define INLINE static inline __attribute__((always_inline))
#define HIGH_BITS 0x8080808080808080u

enum { VARINT = 0, FIXED64 = 1, SIZED = 2, FIXED32 = 5 };
#define TAG(number, type) ((number) << 3 | (type))

typedef struct { const uint8_t *at, *end; } Span;

INLINE int64_t span_size(Span s) { return s.end - s.at; }

INLINE bool read_varint(Span *s, int max_bytes, uint64_t *value) {
    *value = 0;
    for (int i = 0; i < max_bytes && s->at < s->end; i++) {
        uint8_t byte = *s->at++;
        *value |= (uint64_t)(byte & 127) << 7 * i;
        if (byte < 128) return true;
    }
    return false;
}

/* Takes the next field off a message that is not empty. Returns its tag, or 0 if it is malformed
 * or rare. `body` gets the bytes of its value, without any length prefix. */
INLINE uint32_t read_field(Span *s, Span *body) {
    uint64_t tag, size;
    if (span_size(*s) >= 2 && (s->at[0] & 0x87) == SIZED && s->at[1] < 128) {
        /* Nearly every field: a one-byte tag and a one-byte length. */
        tag = s->at[0], size = s->at[1];
        s->at += 2;
    } else {
        if (!read_varint(s, 4, &tag)) return 0;
        Span rest = *s;
        switch (tag & 7) {
        case VARINT:
            if (!read_varint(&rest, 10, &size)) return 0;
            size = rest.at - s->at;
            break;
        case SIZED:
            if (!read_varint(s, 5, &size)) return 0;
            break;
        case FIXED64: size = 8; break;
        case FIXED32: size = 4; break;
        default: return 0;
        }
    }
    if (tag < 8 || size > (uint64_t)span_size(*s)) return 0;
    *body = (Span){s->at, s->at + size};
    s->at += size;
    return (uint32_t)tag;
}

/* Whether `s` is exactly one short field with this number. Its body then starts two bytes in. */
INLINE bool is_one_field(Span s, int number) {
    uint64_t size = span_size(s) - 2;
    return size < 128 && s.at[0] == TAG(number, SIZED) && s.at[1] == size;
}

/* Returns the number of varints that fill `s`, or -1 if one is cut short or over ten bytes. */
__attribute__((unused)) static int64_t count_varints(Span s) {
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

/* Joins the low seven bits of each byte. */
INLINE uint64_t squeeze(uint64_t x) {
    x = (x & 0x007f007f007f007fu) | (x & 0x7f007f007f007f00u) >> 1;
    x = (x & 0x00003fff00003fffu) | (x & 0x3fff00003fff0000u) >> 2;
    return (x & 0x000000000fffffffu) | (x & 0x0fffffff00000000u) >> 4;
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

/* Decodes the varints that fill `s` into room for `room` int64s. Returns how many, or -1. */
__attribute__((unused)) static int64_t decode_varints(Span s, void *start, int64_t room) {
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

#endif
