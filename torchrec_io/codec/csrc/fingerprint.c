/* FarmHash's Fingerprint64, whose values are fixed for ever. fingerprint.py is the reference. */
#include "codec.h"

typedef uint64_t u64;

static const u64 K0 = 0xC3A5C85C97CB3127, K1 = 0xB492B66FBE98F273, K2 = 0x9AE16A3B2F90404F;

static inline u64 rotate(u64 x, int bits) { return x >> bits | x << (64 - bits); }
static inline u64 fold(u64 x) { return x ^ x >> 47; }
static inline u64 mix(u64 a, u64 b, u64 factor) {
    return fold((b ^ fold((a ^ b) * factor)) * factor) * factor;
}

/* Up to 64 bytes are read from both ends, overlapping where they meet. */
static u64 of_short(const uint8_t *s, u64 size) {
    const uint8_t *end = s + size;
    u64 factor = K2 + 2 * size;
    if (size == 0) return K2;
    if (size < 4) return fold((s[0] + 256 * s[size / 2]) * K2 ^ (size + 4 * end[-1]) * K0) * K2;
    if (size < 8) return mix(size + 8 * (u64)load32(s), load32(end - 4), factor);
    if (size <= 16) {
        u64 head = load64(s) + K2, tail = load64(end - 8);
        return mix(rotate(tail, 37) * factor + head, (rotate(head, 25) + tail) * factor, factor);
    }
    u64 a = load64(s) * (size <= 32 ? K1 : K2), b = load64(s + 8), c = load64(end - 8) * factor;
    u64 left = rotate(a + b, 43) + rotate(c, 30) + load64(end - 16) * K2;
    u64 outer = mix(left, a + rotate(b + K2, 18) + c, factor);
    if (size <= 32) return outer;
    u64 d = load64(s + 16) * factor, e = load64(s + 24), f = (left + load64(end - 32)) * factor;
    left = rotate(d + e, 43) + rotate(f, 30) + (outer + load64(end - 24)) * factor;
    return mix(left, d + rotate(e + a, 18) + f, factor);
}

typedef struct { u64 x, y, z, v[2], w[2]; } State;

static inline void absorb_half(u64 pair[2], const uint8_t *s, u64 a, u64 b) {
    u64 first = a + load64(s), three = first + load64(s + 8) + load64(s + 16), last = load64(s + 24);
    pair[0] = three + last;
    pair[1] = rotate(b + first + last, 21) + rotate(three, 44) + first;
}

static inline void absorb(State *t, const uint8_t *block, u64 factor, u64 weight) {
    u64 x = rotate(t->x + t->y + t->v[0] + load64(block + 8), 37) * factor ^ t->w[1] * weight;
    u64 y = rotate(t->y + t->v[1] + load64(block + 48), 42) * factor;
    y += t->v[0] * weight + load64(block + 40);
    u64 z = rotate(t->z + t->w[0], 33) * factor;
    absorb_half(t->v, block, t->v[1] * factor, x + t->w[0]);
    absorb_half(t->w, block + 32, z + t->w[1], y + load64(block + 16));
    t->x = z, t->y = y, t->z = x;
}

/* More is read in blocks of 64, of which the last overlaps the one before. */
uint64_t fingerprint64(const uint8_t *data, uint64_t size) {
    if (size <= 64) return of_short(data, size);
    u64 y = 81 * K1 + 113;
    State t = {.x = 81 * K2 + load64(data), .y = y, .z = fold(y * K2 + 113) * K2};
    for (u64 at = 0; at + 64 < size; at += 64) absorb(&t, data + at, K1, 1);
    u64 factor = K1 + 2 * (t.z & 0xFF);
    t.w[0] += (size - 1) % 64;
    t.v[0] += t.w[0];
    t.w[0] += t.v[0];
    absorb(&t, data + size - 64, factor, 9);
    u64 left = mix(t.v[0], t.w[0], factor) + fold(t.y) * K0 + t.z;
    return mix(left, mix(t.v[1], t.w[1], factor) + t.x, factor);
}
