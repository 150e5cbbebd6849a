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

/* ---- example.c ---- */

enum { BYTES = 1, FLOAT = 2, INT64 = 3 }; /* The field numbers in a Feature. */

/* An output. Once it is full, nothing more is written, but `used` goes on counting: Python then
 * knows how much to allocate for a second try. */
typedef struct { uint8_t *base; int64_t capacity, used; } Sink;

typedef struct Column {
    const uint8_t *name, *prefix; /* Each bytes value must begin with `prefix`, which is cut off. */
    int64_t name_size, prefix_size, kind;
    uint64_t buckets; /* Unless 0, each bytes value becomes an int64: its fingerprint, modulo this. */
    int64_t row_bytes; /* Unless 0, each record must add this much to `values`, in one string at most. */
    bool is_list;
    Sink values; /* int64s, floats, or the bytes of strings end to end. */
    Sink spans;  /* For each string, its start and end in `values`. */
    Sink steps;  /* For each step of a feature list, its number of values. */
    bool varies; /* Whether the records' counts differ. */
    int64_t last_record;
    struct Column *next;
} Column;

/* The caller sets the first group of fields, and zeroes the rest. */
typedef struct {
    Column *columns;
    int64_t column_count;
    bool sequence;   /* Whether to look at feature lists. */
    int32_t *counts; /* [record][column]: its number of values or, for a feature list, of steps. */
    Column **slots;  /* An empty hash table, of more than column_count slots. */
    uint32_t mask;   /* Its size, a power of two, less one. */

    bool has_others; /* Whether a record held a key that no column asked for. */
    int64_t records;
    Column *last, other;
} Parser;

void start_parser(Parser *parser);
/* Appends a framed record's values to the columns. Declines one that is malformed, holds a wrong
 * kind or uses a rare encoding (groups, a key twice, a value in several parts): the reference
 * engine then reads the batch, or says what is wrong with it. */
bool parse_record(Parser *parser, const uint8_t *record, int64_t size);
/* Follows the last record, on the same thread. */
void finish_parsing(void);

/* ---- spans.c ---- */

/* A field of message `owner`. Its body is data[start:end]. */
typedef struct { int64_t owner, number, start, end; } WireField;

void checksum_spans(Records spans, uint32_t *out);
/* Lists the fields of protobuf messages, and returns how many there are, even past `capacity`.
 * Returns -1 unless all are length-delimited, with a one-byte tag. */
int64_t split_fields(Records messages, WireField *out, int64_t capacity);

/* ---- fingerprint.c ---- */

uint64_t fingerprint64(const uint8_t *data, uint64_t size);

/* ---- framing.c ---- */

enum { HEADER = 12, FOOTER = 4 };
enum { CHECK_NOTHING, CHECK_HEADERS, CHECK_PAYLOADS };

/* Returns the length in a header, or -1 if that fails its checksum or is over `most`. */
int64_t payload_length(const uint8_t *header, int64_t most);
/* Stores the ends of the whole records with sound headers that `data` begins with. */
int64_t scan_records(const uint8_t *data, int64_t size, int64_t *ends, int64_t capacity);
/* Checks a record, and parses it if there is a parser. */
bool accept_record(const uint8_t *record, int64_t size, int check, Parser *parser);
/* Returns the first record that is not accepted, or -1. */
int64_t check_records(Records records, int check, Parser *parser);

/* ---- files.c ---- */

enum { READ_OK = 0, READ_CHANGED = -1, READ_DAMAGED = -2 }; /* Anything else is an errno. */

/* `path` is an offset into a block of C strings. A size or time of -1 is not compared. Unless `fd`
 * is -1, it is the file, which Python keeps open. Unless `mapping` is 0, it is the address at which
 * Python keeps the file mapped, and `inode` is that file's. */
typedef struct { int64_t path, size, mtime_ns, fd, mapping, inode; } File;

/* Another thread may be setting these two. */
static inline int kept_fd_of(const File *f) { return __atomic_load_n(&f->fd, __ATOMIC_RELAXED); }
static inline int64_t mapping_of(const File *f) { return __atomic_load_n(&f->mapping, __ATOMIC_ACQUIRE); }

/* A thread's buffer for gathered records: a memfd, and its mapping. Zeroed, it is closed. */
typedef struct { int fd, pid; uint8_t *data; } Stage;

/* Range i is sizes[i] bytes at offsets[i] in the file table[files[i]]. */
typedef struct {
    const char *paths;
    const File *table;
    const int64_t *files, *offsets, *sizes;
    int64_t count;
} Ranges;

/* Compares a file's size and time with the table's: by `fd`, or by `path` if that is not NULL. */
int check_file(const File *file, int fd, const char *path);
/* Reads and checks the ranges, end to end into `out`, which has room for them. On failure, `*at`
 * is the range, and all before it have been read. */
int read_ranges(Ranges ranges, int check, Stage *stage, uint8_t *out, int64_t *at);
/* Reads, checks and parses the ranges, a few at a time. */
bool parse_ranges(Ranges ranges, int check, Stage *stage, Parser *parser);
/* Like scan_records, from `offset` in a file, until the records reach `max_bytes`. It reads only
 * headers, and stops at a record that the page cache does not seem to hold. */
int64_t scan_cached(const char *path, int64_t offset, int64_t file_size, int64_t max_bytes,
                    int64_t *ends, int64_t capacity);

/* ---- gather.c ---- */

enum { MAX_GATHERED = 16 << 10 };

/* Maps a whole file if it is as the table says, and stores its inode; or returns NULL. */
void *map_file(const char *path, File *file);
void unmap_file(void *address, int64_t size);
/* Makes a stage ready for this process, unless the system cannot. */
bool open_stage(Stage *stage);
void close_stage(Stage *stage);
/* Returns how often this thread has waited for a device to fill a mapped page. */
int64_t major_faults(void);
/* Copies up to `most` small, mapped ranges from `first` on into the stage, and stores their total
 * size. Returns how many, or -1 if the copy failed. */
int64_t gather_ranges(Ranges ranges, int64_t first, int64_t most, const Stage *stage, int64_t *size);

/* ---- pack.c ---- */

/* Piece i is the next counts[i] items of row owners[i]: values from starts[i] on and, if those run
 * out at ends[i], one eos. There are `rows` rows of `length` items. */
typedef struct {
    const int64_t *owners, *counts, *starts, *ends;
    int64_t count, rows, length;
} Pieces;

/* Whether the pieces are in the order of their rows, and within both those and the values. */
bool pieces_fit(Pieces pieces, int64_t value_count);
/* Fills the rows with their pieces, and then from a row of padding. An item is `unit` bytes. */
void pack_rows(Pieces pieces, const uint8_t *values, const uint8_t *eos, const uint8_t *padding,
               int64_t unit, uint8_t *out);
/* Gives each item its piece's number, from 1, and its place in that. Both are 0 on padding. */
void number_rows(Pieces pieces, int64_t *segments, int64_t *positions);

/* ---- order.c ---- */

/* Consecutive records of one file. The first is `first_index` in the dataset, `first_number` in its
 * file, and `first_entry` among the entries of all indexes. */
typedef struct { int64_t first_index, file, first_number, first_entry; } ShardSpan;

/* Maps values, each below `size`, through a Feistel network on 2 to 63 bits. */
void permute(uint64_t *values, int64_t count, uint64_t size, int bits, const uint64_t *seeds,
             int64_t rounds);
/* Fills the rows of `out` with each index's file, number and, given entries, offset and size.
 * There is at least one span. Returns false if an index leads outside the entries. */
bool locate(const int64_t *indices, int64_t count, const ShardSpan *spans, int64_t span_count,
            const int64_t *entries, int64_t entry_count, int64_t *out);

#endif
