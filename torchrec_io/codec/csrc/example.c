/* Example and SequenceExample, decoded in one pass.
 *
 *   SequenceExample { 1: entries of Feature, 2: entries of FeatureList }   Example has only 1.
 *   entries         { 1: repeated { 1: name, 2: value } }
 *   FeatureList     { 1: repeated Feature }
 *   Feature         { one of 1: bytes list, 2: float list, 3: int64 list }
 *   list            { 1: repeated value; numbers packed, unpacked or both }
 */
#include "wire.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

/* ---- Values ---- */

enum { LARGE_OUTPUT = 512 << 10, LARGE_VALUE = 1024, STAGED = 2048 };

/* A large output will not stay in the CPU's cache. Storing past it spares reading each line first,
 * and leaves the cache to the code that runs next. */
static void copy_past_cache(uint8_t *out, const uint8_t *in, int64_t size) {
#ifdef __SSE2__
    int64_t head = -(uintptr_t)out % 64;
    memcpy(out, in, head);
    for (out += head, in += head, size -= head; size >= 64; out += 64, in += 64, size -= 64)
        for (int i = 0; i < 4; i++)
            _mm_stream_si128((__m128i *)out + i, _mm_loadu_si128((const __m128i *)in + i));
#endif
    memcpy(out, in, size);
}

INLINE void put(Sink *sink, const void *source, int64_t size) {
    if (size && size <= sink->capacity - sink->used) {
        if (size >= LARGE_VALUE && sink->capacity >= LARGE_OUTPUT)
            copy_past_cache(sink->base + sink->used, source, size);
        else memcpy(sink->base + sink->used, source, size);
    }
    sink->used += size;
}

INLINE int64_t put_varints(Sink *sink, Span run) {
    if (span_size(run) >= 1 && span_size(run) <= 8) {
        /* Probably one value. Loading backwards stays inside the record, thanks to its header. */
        int unused = 64 - 8 * span_size(run);
        uint64_t word = load64(run.end - 8) >> unused, value = squeeze(word);
        if ((word & HIGH_BITS) == HIGH_BITS >> 8 >> unused) return put(sink, &value, 8), 1;
    }
    if (span_size(run) >= LARGE_VALUE / 8 && span_size(run) <= STAGED &&
        sink->capacity >= LARGE_OUTPUT) { /* Decoded in the cache, to be stored past it. */
        int64_t values[STAGED], count = decode_varints(run, values, STAGED);
        if (count > 0) put(sink, values, 8 * count);
        return count;
    }
    int64_t room = (sink->capacity - sink->used) / 8;
    int64_t count = room > 0 ? decode_varints(run, sink->base + sink->used, room) : -1;
    if (count < 0) count = count_varints(run); /* They are malformed, or else there was no room. */
    if (count > 0) sink->used += 8 * count;
    return count;
}

/* These return the number of values or steps, or -1 to decline. */

INLINE int64_t put_list(Column *c, Span list, int kind) {
    int64_t count = 0;
    for (Span body; list.at < list.end;) {
        uint32_t tag = read_field(&list, &body);
        if (!tag) return -1;
        if (kind == INT64 && (tag == TAG(1, SIZED) || tag == TAG(1, VARINT))) {
            int64_t more = put_varints(&c->values, body);
            if (more < 0) return -1;
            count += more;
        } else if (kind == FLOAT && (tag == TAG(1, SIZED) || tag == TAG(1, FIXED32))) {
            if (span_size(body) % 4) return -1;
            if (span_size(body) == 4) put(&c->values, body.at, 4); /* One move, and no call. */
            else put(&c->values, body.at, span_size(body));
            count += span_size(body) / 4;
        } else if (kind == BYTES && tag == TAG(1, SIZED) && c->buckets) {
            put(&c->values, (uint64_t[]){fingerprint64(body.at, span_size(body)) % c->buckets}, 8);
            count++;
        } else if (kind == BYTES && tag == TAG(1, SIZED)) {
            int64_t skip = c->prefix_size;
            if (skip && (span_size(body) < skip || memcmp(body.at, c->prefix, skip))) return -1;
            int64_t start = c->values.used;
            put(&c->values, body.at + skip, span_size(body) - skip);
            put(&c->spans, (int64_t[]){start, c->values.used}, 16);
            count++;
        }
    }
    return count;
}

INLINE int64_t put_feature(Column *c, Span feature) {
    if (c->kind && is_one_field(feature, c->kind))
        return put_list(c, (Span){feature.at + 2, feature.end}, c->kind);
    int64_t count = 0;
    bool has_kind = false;
    for (Span list; feature.at < feature.end;) {
        uint32_t tag = read_field(&feature, &list), kind = tag >> 3;
        if (!tag) return -1;
        if ((tag & 7) != SIZED || kind > INT64) continue;
        if (has_kind || (c->kind && c->kind != kind) || (count = put_list(c, list, kind)) < 0)
            return -1;
        has_kind = true;
    }
    return count;
}

static int64_t put_steps(Column *c, Span steps) {
    int64_t count = 0;
    for (Span feature; steps.at < steps.end;) {
        uint32_t tag = read_field(&steps, &feature);
        if (!tag) return -1;
        if (tag != TAG(1, SIZED)) continue;
        int64_t values = put_feature(c, feature);
        if (values < 0) return -1;
        put(&c->steps, &values, 8);
        count++;
    }
    return count;
}

/* ---- Keys ---- */

INLINE bool is_named(const Column *c, Span name, bool is_list) {
    int64_t size = c->name_size;
    if (size != span_size(name) || c->is_list != is_list) return false;
    if (size < 4 || size > 8) return !memcmp(c->name, name.at, size);
    return load32(c->name) == load32(name.at) &&
           load32(c->name + size - 4) == load32(name.at + size - 4);
}

INLINE Column *find_column(Parser *p, Span name, bool is_list) {
    /* Most files keep their keys in one order, so first try the one that came next last time. */
    Column *c = p->last->next;
    if (!c || !is_named(c, name, is_list)) {
        uint32_t slot = crc32c(name.at, span_size(name));
        while ((c = p->slots[slot++ & p->mask]) && !is_named(c, name, is_list)) {}
        if (!c) return p->has_others = true, &p->other;
        p->last->next = c;
    }
    return p->last = c;
}

void start_parser(Parser *p) {
    for (Column *c = p->columns; c < p->columns + p->column_count; c++) {
        uint32_t slot = crc32c(c->name, c->name_size);
        while (p->slots[slot & p->mask]) slot++;
        p->slots[slot & p->mask] = c;
    }
}

void finish_parsing(void) {
#ifdef __SSE2__
    _mm_sfence(); /* Other threads must see what was stored past the cache. */
#endif
}

/* ---- Records ---- */

INLINE bool put_entries(Parser *p, Span entries, bool is_list) {
    for (Span entry; entries.at < entries.end;) {
        uint32_t tag = read_field(&entries, &entry);
        if (!tag) return false;
        if (tag != TAG(1, SIZED)) continue;

        Span name = {entry.at, entry.at}, value = name;
        bool has_value = false;
        if (span_size(entry) >= 2 && entry.at[0] == TAG(1, SIZED) && entry.at[1] < 128 &&
            entry.at[1] <= span_size(entry) - 2) { /* Usually, a short name and a short value. */
            name = (Span){entry.at + 2, entry.at + 2 + entry.at[1]};
            entry.at = name.end;
            if (is_one_field(entry, 2)) value = (Span){entry.at + 2, entry.end}, entry.at = entry.end;
        }
        for (Span body; entry.at < entry.end;) {
            tag = read_field(&entry, &body);
            if (tag == TAG(1, SIZED)) name = body;
            else if (tag == TAG(2, SIZED) && !has_value) value = body, has_value = true;
            else if (tag == TAG(2, SIZED) || !tag) return false;
        }
        /* An entry that no key asks for is walked too, since protobuf refuses a malformed one. */
        Column *c = find_column(p, name, is_list);
        int64_t used = c->values.used, count = is_list ? put_steps(c, value) : put_feature(c, value);
        if (count < 0) return false;
        if (c->row_bytes && (c->values.used - used != c->row_bytes || (c->kind == BYTES && count > 1)))
            return false;
        if (c == &p->other) continue;
        if (c->last_record == p->records) return false; /* The key came twice. */
        c->last_record = p->records;
        p->counts[c - p->columns] = count;
    }
    return true;
}

bool parse_record(Parser *p, const uint8_t *record, int64_t size) {
    if (size < HEADER + FOOTER || size - HEADER - FOOTER > INT32_MAX) return false;
    p->records++;
    p->last = &p->other;
    memset(p->counts, 0, p->column_count * sizeof *p->counts);
    for (Span rest = {record + HEADER, record + size - FOOTER}, body; rest.at < rest.end;) {
        uint32_t tag = read_field(&rest, &body);
        if (!tag) return false;
        if (tag == TAG(1, SIZED) && !put_entries(p, body, false)) return false;
        if (tag == TAG(2, SIZED) && p->sequence && !put_entries(p, body, true)) return false;
    }
    /* The first record's counts are the yardstick for the rest. */
    const int32_t *first = p->counts - (p->records - 1) * p->column_count;
    if (memcmp(p->counts, first, p->column_count * sizeof *first))
        for (int64_t k = 0; k < p->column_count; k++)
            p->columns[k].varies |= p->counts[k] != first[k];
    p->counts += p->column_count;
    return true;
}
