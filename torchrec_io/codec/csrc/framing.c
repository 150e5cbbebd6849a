/* A record's frame: uint64 length, its masked CRC, the payload, its masked CRC. */
#include "codec.h"

static bool crc_follows(const uint8_t *p, size_t size) {
    uint32_t crc = crc32c(p, size);
    return (uint32_t)((crc >> 15 | crc << 17) + 0xa282ead8) == load32(p + size);
}

static bool is_sound(const uint8_t *record, int64_t size, int check) {
    if (check == CHECK_NOTHING) return true;
    if (size < HEADER + FOOTER) return false;
    uint64_t length = size - HEADER - FOOTER;
    return load64(record) == length && crc_follows(record, 8) &&
           (check == CHECK_HEADERS || crc_follows(record + HEADER, length));
}

int64_t payload_length(const uint8_t *header, int64_t most) {
    uint64_t length = load64(header);
    return most >= 0 && length <= (uint64_t)most && crc_follows(header, 8) ? (int64_t)length : -1;
}

int64_t scan_records(const uint8_t *data, int64_t size, int64_t *ends, int64_t capacity) {
    int64_t count = 0, at = 0;
    while (count < capacity && size - at >= HEADER + FOOTER) {
        int64_t length = payload_length(data + at, size - at - HEADER - FOOTER);
        if (length < 0) break;
        at += HEADER + length + FOOTER;
        ends[count++] = at;
    }
    return count;
}

bool accept_record(const uint8_t *record, int64_t size, int check, Parser *parser) {
    return is_sound(record, size, check) && (!parser || parse_record(parser, record, size));
}

int64_t check_records(Records r, int check, Parser *parser) {
    for (int64_t i = 0; i < r.count; i++)
        if (!accept_record(r.data + r.starts[i], r.ends[i] - r.starts[i], check, parser)) return i;
    return -1;
}
