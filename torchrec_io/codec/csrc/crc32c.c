/* CRC32C, on the CPU's instruction where it has one. */
#include "codec.h"

#if defined(__x86_64__)
#include <nmmintrin.h>
#define HARDWARE __attribute__((target("sse4.2")))
#define CRC_WORD(crc, word) _mm_crc32_u64(crc, word)
#define CRC_BYTE(crc, byte) _mm_crc32_u8((uint32_t)(crc), byte)
#define CPU_HAS_CRC __builtin_cpu_supports("sse4.2")
#elif defined(__aarch64__) && defined(__ARM_FEATURE_CRC32)
#include <arm_acle.h>
#define HARDWARE
#define CRC_WORD(crc, word) __crc32cd((uint32_t)(crc), word)
#define CRC_BYTE(crc, byte) __crc32cb((uint32_t)(crc), byte)
#define CPU_HAS_CRC true
#elif defined(__aarch64__) && defined(__linux__) && !defined(__clang__)
#include <arm_acle.h>
#include <sys/auxv.h>
#define HARDWARE __attribute__((target("+crc")))
#define CRC_WORD(crc, word) __crc32cd((uint32_t)(crc), word)
#define CRC_BYTE(crc, byte) __crc32cb((uint32_t)(crc), byte)
#define CPU_HAS_CRC (getauxval(AT_HWCAP) & HWCAP_CRC32)
#endif

enum { LANE = 512, MAX_LANES = 6 };

static uint32_t slices[8][256];  /* [n][b]: the state after byte b and n zero bytes. */
static uint32_t skips[4][256];   /* [n][b]: what LANE zero bytes make of b in byte n of a state. */

uint32_t (*crc32c)(const uint8_t *data, size_t size);

static uint32_t add_byte(uint32_t crc, uint8_t byte) {
    return slices[0][(crc ^ byte) & 255] ^ (crc >> 8);
}

static uint32_t portable_crc(const uint8_t *p, size_t size) {
    uint32_t crc = ~0u;
    for (; size >= 8; p += 8, size -= 8) {
        uint64_t word = load64(p) ^ crc;
        crc = 0;
        for (int i = 0; i < 8; i++) crc ^= slices[7 - i][(word >> 8 * i) & 255];
    }
    while (size--) crc = add_byte(crc, *p++);
    return ~crc;
}

#ifdef HARDWARE
static inline uint64_t skip_lane(uint64_t crc) {
    return skips[0][crc & 255] ^ skips[1][(crc >> 8) & 255] ^ skips[2][(crc >> 16) & 255] ^
           skips[3][(crc >> 24) & 255];
}

/* The instruction takes three cycles, but one to three can start in each, so several lanes run at
 * once. A CRC is linear, which lets the lanes be joined afterwards. */
HARDWARE static inline uint64_t add_lanes(uint64_t crc, const uint8_t *p, int count) {
    uint64_t lanes[MAX_LANES] = {crc};
    for (int i = 0; i < LANE; i += 8)
        for (int n = 0; n < count; n++) lanes[n] = CRC_WORD(lanes[n], load64(p + n * LANE + i));
    crc = lanes[0];
    for (int n = 1; n < count; n++) crc = skip_lane(crc) ^ lanes[n];
    return crc;
}

HARDWARE static uint32_t hardware_crc(const uint8_t *p, size_t size) {
    uint64_t crc = ~0u;
    for (; size >= MAX_LANES * LANE; p += MAX_LANES * LANE, size -= MAX_LANES * LANE)
        crc = add_lanes(crc, p, MAX_LANES);
    for (; size >= 3 * LANE; p += 3 * LANE, size -= 3 * LANE) crc = add_lanes(crc, p, 3);
    for (; size >= 8; p += 8, size -= 8) crc = CRC_WORD(crc, load64(p));
    while (size--) crc = CRC_BYTE(crc, *p++);
    return ~(uint32_t)crc;
}
#endif

bool crc32c_select(bool hardware) {
    crc32c = portable_crc;
#ifdef HARDWARE
    if (hardware && CPU_HAS_CRC) crc32c = hardware_crc;
#endif
    return crc32c != portable_crc;
}

void crc32c_init(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 8; bit++) crc = (crc >> 1) ^ (crc & 1 ? 0x82f63b78 : 0);
        slices[0][byte] = crc;
    }
    for (uint32_t byte = 0; byte < 256; byte++) {
        for (int n = 1; n < 8; n++) slices[n][byte] = add_byte(slices[n - 1][byte], 0);
        for (int n = 0; n < 4; n++) {
            uint32_t crc = byte << 8 * n;
            for (int i = 0; i < LANE; i++) crc = add_byte(crc, 0);
            skips[n][byte] = crc;
        }
    }
    crc32c_select(true);
}
