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

/* Joins the low seven bits of each byte. */
INLINE uint64_t squeeze(uint64_t x) {
    x = (x & 0x007f007f007f007fu) | (x & 0x7f007f007f007f00u) >> 1;
    x = (x & 0x00003fff00003fffu) | (x & 0x3fff00003fff0000u) >> 2;
    return (x & 0x000000000fffffffu) | (x & 0x0fffffff00000000u) >> 4;
}

/* ---- varints.c ---- */

/* Returns the number of varints that fill `s`, or -1 if one is cut short or over ten bytes. */
int64_t count_varints(Span s);
/* Decodes the varints that fill `s` into room for `room` int64s. Returns how many, or -1. */
int64_t decode_varints(Span s, void *start, int64_t room);

#endif
