/* Example and SequenceExample, in two passes: one finds and counts the values, so that Python can
 * allocate exactly, and one decodes them.
 *
 *   SequenceExample { 1: entries of Feature, 2: entries of FeatureList }   Example has only 1.
 *   entries         { 1: repeated { 1: name, 2: value } }
 *   FeatureList     { 1: repeated Feature }
 *   Feature         { one of 1: bytes list, 2: float list, 3: int64 list }
 *   list            { 1: repeated value; numbers packed, unpacked or both }
 */
#include <stdlib.h>

#include "wire.h"

/* Finds a Feature's list. `*kind` is 0 where it has none. */
INLINE bool open_feature(Span feature, int *kind, Span *list) {
    *kind = 0;
    *list = (Span){feature.end, feature.end};
    while (feature.at < feature.end) {
        Span body;
        uint32_t tag = read_field(&feature, &body);
        if (!tag) return false;
        if ((tag & 7) != SIZED || tag >> 3 > INT64) continue;
        if (*kind) return false;
        *kind = tag >> 3, *list = body;
    }
    return true;
}

INLINE bool holds_values(uint32_t tag, int kind) {
    return tag == TAG(1, SIZED) || (kind == INT64 && tag == TAG(1, VARINT)) ||
           (kind == FLOAT && tag == TAG(1, FIXED32));
}

/* ---- First pass ---- */

/* Returns the number of values in a Feature, or -1. `wanted` is a kind, or 0 for any. */
INLINE int64_t count_feature(Span feature, int wanted, Span *list) {
    int kind;
    if (!open_feature(feature, &kind, list) || (kind && wanted && kind != wanted)) return -1;
    int64_t count = 0;
    for (Span rest = *list, body; rest.at < rest.end;) {
        uint32_t tag = read_field(&rest, &body);
        if (!tag) return -1;
        if (!holds_values(tag, kind)) continue;
        int64_t size = span_size(body);
        int64_t more = kind == INT64 ? count_varints(body) : kind == BYTES ? 1
                       : size % 4    ? -1 : size / 4;
        if (more < 0) return -1;
        count += more;
    }
    return count;
}

static int64_t count_steps(Span steps, int wanted, uint32_t *step_count) {
    int64_t count = 0;
    for (Span feature, list; steps.at < steps.end;) {
        uint32_t tag = read_field(&steps, &feature);
        if (!tag) return -1;
        if (tag != TAG(1, SIZED)) continue;
        int64_t more = count_feature(feature, wanted, &list);
        if (more < 0) return -1;
        count += more, ++*step_count;
    }
    return count;
}

typedef struct {
    const uint8_t *names;
    const Key *keys;
    int32_t *slots;   /* A hash table of key numbers, at most a quarter full; -1 is empty. */
    uint32_t mask;
    int32_t *follows; /* For each key, the one that came next when it was last seen. */
    int32_t last;
    int64_t others;
} Finder;

INLINE bool is_key(const Finder *f, int32_t k, Span name, bool is_list) {
    const Key *key = &f->keys[k];
    if (key->size != span_size(name) || key->is_list != is_list) return false;
    const uint8_t *wanted = f->names + key->name;
    if (key->size > 8) return !memcmp(wanted, name.at, key->size);
    for (int i = 0; i < key->size; i++)
        if (wanted[i] != name.at[i]) return false;
    return true;
}

INLINE int32_t find_key(Finder *f, Span name, bool is_list) {
    int32_t k = f->follows[f->last];
    if (k < 0 || !is_key(f, k, name, is_list)) {
        uint32_t slot = crc32c(name.at, span_size(name));
        while ((k = f->slots[slot++ & f->mask]) >= 0 && !is_key(f, k, name, is_list)) {}
        if (k < 0) return f->others++, -1;
        f->follows[f->last] = k;
    }
    return f->last = k;
}

/* Entries that no key asks for are checked too, since protobuf would refuse a malformed one. */
INLINE bool locate_entries(Finder *f, const uint8_t *record, Span entries, bool is_list,
                           Cell *cells) {
    for (Span entry; entries.at < entries.end;) {
        uint32_t tag = read_field(&entries, &entry);
        if (!tag) return false;
        if (tag != TAG(1, SIZED)) continue;

        Span name = {record, record}, value = name;
        for (Span body; entry.at < entry.end;) {
            tag = read_field(&entry, &body);
            if (!tag || (tag == TAG(2, SIZED) && value.at != record)) return false;
            if (tag == TAG(1, SIZED)) name = body;
            if (tag == TAG(2, SIZED)) value = body;
        }
        int32_t k = find_key(f, name, is_list);
        int wanted = k < 0 ? 0 : f->keys[k].kind;
        uint32_t steps = 0;
        int64_t count = is_list ? count_steps(value, wanted, &steps)
                                : count_feature(value, wanted, &value);
        if (count < 0) return false;
        if (k >= 0) cells[k] = (Cell){value.at - record, value.end - record, count, steps};
    }
    return true;
}

static bool locate_record(Finder *f, const uint8_t *record, int64_t size, bool sequence,
                          Cell *cells) {
    if (size < HEADER + FOOTER || size - HEADER - FOOTER > INT32_MAX) return false;
    for (Span rest = {record + HEADER, record + size - FOOTER}, body; rest.at < rest.end;) {
        uint32_t tag = read_field(&rest, &body);
        if (!tag) return false;
        if (tag == TAG(1, SIZED) && !locate_entries(f, record, body, false, cells)) return false;
        if (tag == TAG(2, SIZED) && sequence && !locate_entries(f, record, body, true, cells))
            return false;
    }
    return true;
}

int locate_keys(Records r, const uint8_t *names, const Key *keys, int64_t key_count, bool sequence,
                Cell *cells, Total *totals, int64_t *others) {
    size_t slot_count = 1;
    while (slot_count < 4 * (size_t)key_count) slot_count *= 2;
    size_t table_size = (slot_count + key_count + 1) * sizeof(int32_t);
    int32_t *table = malloc(table_size);
    if (!table) return PARSE_NO_MEMORY;
    memset(table, -1, table_size);
    Finder f = {names, keys, table, slot_count - 1, table + slot_count, 0, 0};
    for (int32_t k = 0; k < key_count; k++) {
        uint32_t slot = crc32c(names + keys[k].name, keys[k].size);
        while (f.slots[slot & f.mask] >= 0) slot++;
        f.slots[slot & f.mask] = k;
        totals[k] = (Total){0, 0, r.count ? INT64_MAX : 0, 0};
    }

    int64_t i = 0;
    for (; i < r.count; i++, cells += key_count) {
        for (int64_t k = 0; k < key_count; k++) cells[k] = (Cell){0};
        f.last = key_count; /* Stands for the start of a record. */
        if (!locate_record(&f, r.data + r.starts[i], r.ends[i] - r.starts[i], sequence, cells))
            break;
        for (int64_t k = 0; k < key_count; k++) {
            int64_t count = cells[k].values;
            totals[k].values += count;
            totals[k].steps += cells[k].steps;
            if (count < totals[k].fewest) totals[k].fewest = count;
            if (count > totals[k].most) totals[k].most = count;
        }
    }
    free(table);
    *others = f.others;
    return i == r.count ? PARSE_OK : PARSE_DECLINED;
}

/* ---- Second pass ---- */

INLINE bool fill_list(const uint8_t *data, Span list, int kind, Output *out) {
    for (Span body; list.at < list.end;) {
        uint32_t tag = read_field(&list, &body);
        if (!tag) return false;
        if (!holds_values(tag, kind)) continue;
        if (kind == INT64) {
            int64_t *end = decode_varints(body, (int64_t *)out->values, (int64_t *)out->values_end);
            if (!end) return false;
            out->values = (uint8_t *)end;
            continue;
        }
        int64_t bounds[2] = {body.at - data, body.end - data};
        int64_t size = kind == FLOAT ? span_size(body) : (int64_t)sizeof bounds;
        if (size > out->values_end - out->values) return false;
        if (kind == BYTES) memcpy(out->values, bounds, sizeof bounds);
        else if (size == 4) memcpy(out->values, body.at, 4); /* One move, in place of a call. */
        else memcpy(out->values, body.at, size);
        out->values += size;
    }
    return true;
}

static bool fill_steps(const uint8_t *data, Span steps, int wanted, Output *out) {
    int width = wanted == FLOAT ? 4 : wanted == INT64 ? 8 : 16;
    for (Span feature, list; steps.at < steps.end;) {
        uint32_t tag = read_field(&steps, &feature);
        if (!tag) return false;
        if (tag != TAG(1, SIZED)) continue;
        const uint8_t *before = out->values;
        int kind;
        if (out->steps == out->steps_end || !open_feature(feature, &kind, &list) ||
            !fill_list(data, list, wanted, out))
            return false;
        *out->steps++ = (out->values - before) / width;
    }
    return true;
}

bool fill_columns(Records r, const Key *keys, int64_t key_count, const Cell *cells,
                  Output *outputs) {
    for (int64_t i = 0; i < r.count; i++) {
        const uint8_t *record = r.data + r.starts[i];
        for (int64_t k = 0; k < key_count; k++, cells++) {
            if (cells->start > cells->end || cells->end > r.ends[i] - r.starts[i]) return false;
            Span span = {record + cells->start, record + cells->end};
            if (keys[k].is_list ? !fill_steps(r.data, span, keys[k].kind, &outputs[k])
                                : !fill_list(r.data, span, keys[k].kind, &outputs[k]))
                return false;
        }
    }
    /* An output that is not full would hand uninitialised memory to the user. */
    for (int64_t k = 0; k < key_count; k++)
        if (outputs[k].values != outputs[k].values_end || outputs[k].steps != outputs[k].steps_end)
            return false;
    return true;
}
