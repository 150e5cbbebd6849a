/* Parts of records, which the step index finds and later checks on their own. */
#include "wire.h"

void checksum_spans(Records spans, uint32_t *out) {
    for (int64_t i = 0; i < spans.count; i++)
        out[i] = crc32c(spans.data + spans.starts[i], spans.ends[i] - spans.starts[i]);
}

int64_t split_fields(Records messages, WireField *out, int64_t capacity) {
    const uint8_t *data = messages.data;
    int64_t count = 0;
    for (int64_t i = 0; i < messages.count; i++)
        for (Span rest = {data + messages.starts[i], data + messages.ends[i]}, body; rest.at < rest.end;) {
            if ((*rest.at & 0x87) != SIZED) return -1;
            uint32_t tag = read_field(&rest, &body);
            if (!tag) return -1;
            if (count < capacity) out[count] = (WireField){i, tag >> 3, body.at - data, body.end - data};
            count++;
        }
    return count;
}
