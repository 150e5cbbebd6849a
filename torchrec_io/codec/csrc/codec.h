/* The native engine: what module.c offers to Python.
 *
 * Nothing declared here touches a Python object, so all of it runs without the GIL. Python
 * allocates every output. A function that meets bad input returns where it stopped, and Python
 * words the error. module.c checks the spans that Python passes; the functions check every length
 * that comes from a file. */
#ifndef TORCHREC_IO_CODEC_H
#define TORCHREC_IO_CODEC_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The native engine needs a little-endian machine."
#endif

/* Payloads are not aligned, so every wide load goes through memcpy. */
static inline uint32_t load32(const uint8_t *p) { uint32_t v; memcpy(&v, p, 4); return v; }
static inline uint64_t load64(const uint8_t *p) { uint64_t v; memcpy(&v, p, 8); return v; }

/* Records in memory: record i, framing included, is data[starts[i]:ends[i]]. */
typedef struct {
    const uint8_t *data;
    const int64_t *starts, *ends;
    int64_t count;
} Records;

/* ---- crc32c.c ---- */

void crc32c_init(void);
/* Chooses the implementation, and returns whether it is the CPU's instruction. */
bool crc32c_select(bool hardware);
extern uint32_t (*crc32c)(const uint8_t *data, size_t size);

/* ---- framing.c ---- */

enum { HEADER = 12, FOOTER = 4 };
enum { CHECK_NOTHING, CHECK_HEADERS, CHECK_PAYLOADS };
enum { READ_OK = 0, READ_CHANGED = -1, READ_DAMAGED = -2 }; /* Anything else is an errno. */

/* `path` is an offset into a block of C strings. A size or time of -1 is not compared. */
typedef struct { int64_t path, size, mtime_ns; } File;

typedef struct {
    const int64_t *files, *offsets, *sizes;
    int64_t count;
} Ranges;

/* Stores the ends of the whole records with sound headers that `data` begins with. */
int64_t scan_records(const uint8_t *data, int64_t size, int64_t *ends, int64_t capacity);
/* Returns the first record that fails the check, or -1. */
int64_t check_records(Records records, int check);
/* Reads the ranges end to end into `out`. On failure, `*at` is the range that failed. */
int read_ranges(const char *paths, const File *files, Ranges ranges, int check, uint8_t *out,
                int64_t *at);

/* ---- example.c ---- */

enum { BYTES = 1, FLOAT = 2, INT64 = 3 }; /* The field numbers in a Feature. */
enum { PARSE_OK, PARSE_DECLINED, PARSE_NO_MEMORY };

/* `name` is an offset into a block of names. */
typedef struct { int64_t name, size, kind, is_list; } Key;

/* Where one record keeps one key: a list of values, or a FeatureList. Offsets count from the
 * record's start. All zeros means absent. */
typedef struct { uint32_t start, end, values, steps; } Cell;

/* One key over a batch. `fewest` and `most` are values a record. */
typedef struct { int64_t values, steps, fewest, most; } Total;

/* Room for one key's values (a bytes value is its start and end in the data), and for the number
 * of values in each step of a feature list. fill_columns advances the pointers. */
typedef struct {
    uint8_t *values, *values_end;
    int64_t *steps, *steps_end;
} Output;

/* Fills cells[record][key] and totals[key], and counts the entries that no key asked for.
 * Declines a batch that is malformed, holds a wrong kind or uses a rare encoding (groups, a value
 * in several parts): the reference engine then reads it, or says what is wrong. */
int locate_keys(Records records, const uint8_t *names, const Key *keys, int64_t key_count,
                bool sequence, Cell *cells, Total *totals, int64_t *others);
/* Decodes what locate_keys found. False if the cells or outputs do not fit the records. */
bool fill_columns(Records records, const Key *keys, int64_t key_count, const Cell *cells,
                  Output *outputs);

#endif
