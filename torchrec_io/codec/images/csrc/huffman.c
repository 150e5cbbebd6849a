/* Huffman decoding for ordinary JPEGs, in place of libjpeg's, which takes two thirds of its time.
 *
 * Every block down to a box's last row must be decoded, so cropping cannot spare this work. It is
 * quicker here because stuffed bytes are removed beforehand, one look-up gives up to two
 * coefficients, and the only unpredictable branch is the end of a block. */
#include <stdlib.h>
#include <string.h>

#include "huffman.h"

enum { DC_BITS = 8, AC_BITS = 10, LONGEST_CODE = 16 };
/* Steps that no valid symbol takes, so that one test after a block tells how it ended. */
enum { INVALID = 80, END_OF_BLOCK = 160 };
/* More than one MCU can read: ten blocks of 64 symbols, of 31 bits at most. */
enum { PADDING = 4096 };

/* What the next bits begin with. A symbol is a code and then a value. An entry has a first symbol
 * that lies wholly in its index, and a last one whose code and sign do. If only one fits, that is
 * the last, but it has `first_step` and `first_bits` too. */
typedef struct {
    uint8_t bits, first_bits;      /* Up to the end of each. `bits` is 0 for a long code. */
    uint8_t first_step, last_step; /* The zeros before each value, plus one. */
    uint16_t first_value;
    uint16_t bias; /* Added to all the entry's bits, it cancels the codes and leaves the value. */
} Entry;

typedef struct {
    Entry entries[1 << AC_BITS];
    const JHUFF_TBL *codes;
    /* For each length: its last code plus one, and what to add to a code to find its symbol. */
    int32_t ends[LONGEST_CODE + 1], offsets[LONGEST_CODE + 1];
} Table;

typedef struct {
    const Table *dc, *ac;
    unsigned *last_dc;
} Coding;

typedef struct {
    const uint8_t *data;
    size_t position; /* In bits. */
    uint64_t ahead;  /* From its top down, enough of the bits at `position` for an index. */
} Reader;

struct Huffman {
    Reader reader;
    size_t size;
    int blocks;
    Coding codings[D_MAX_BLOCKS_IN_MCU];
    unsigned last_dc[MAX_COMPS_IN_SCAN];
    Table dc[NUM_HUFF_TBLS], ac[NUM_HUFF_TBLS];
    uint8_t data[];
};

/* `sign` is the bit after the code. A value that begins with 0 is negative. */
static Entry single(unsigned code, int length, int meaning, bool sign, bool is_ac) {
    int zeros = is_ac ? meaning >> 4 : 0, size = meaning & 15;
    int step = is_ac && !size && zeros != 15 ? END_OF_BLOCK : zeros + 1;
    unsigned bias = (sign ? 0 : 1 - (1u << size)) - (code << size);
    return (Entry){length + size, length + size, step, .bias = bias};
}

static bool build(Table *t, const JHUFF_TBL *codes, bool is_ac) {
    if (!codes) return false;
    if (t->codes) return true;
    int index_bits = is_ac ? AC_BITS : DC_BITS, size = 1 << index_bits, code = 0, seen = 0;
    Entry singles[1 << AC_BITS];
    uint8_t needs[1 << AC_BITS]; /* How many bits of the index decide each. */
    memset(singles, 0, size * sizeof(Entry));
    memset(needs, index_bits + 1, size);
    for (int length = 1; length <= LONGEST_CODE; length++, code *= 2) {
        int count = codes->bits[length], spare = index_bits - length - 1;
        if (seen + count > 256 || code + count > 1 << length) return false;
        t->offsets[length] = seen - code;
        for (; count--; code++, seen++)
            for (int sign = 0; spare >= 0 && sign < 2; sign++) {
                Entry entry = single(code, length, codes->huffval[seen], sign, is_ac);
                int from = (2 * code + sign) << spare;
                for (int i = from; i < from + (1 << spare); i++) singles[i] = entry;
                memset(needs + from, length + (entry.bits > length), 1 << spare);
            }
        t->ends[length] = code;
    }
    for (int i = 0; i < size; i++) {
        Entry first = t->entries[i] = singles[i];
        if (!is_ac || !first.bits || first.bits >= index_bits) continue;
        unsigned head = i >> (index_bits - first.bits), rest = (i << first.bits) & (size - 1);
        if (first.bits + needs[rest] > index_bits) continue;
        Entry last = singles[rest];
        t->entries[i] = (Entry){
            .bits = first.bits + last.bits, .first_bits = first.bits,
            .first_step = first.first_step, .last_step = last.first_step,
            .first_value = head + first.bias, .bias = last.bias - (head << last.bits)};
    }
    t->codes = codes;
    return true;
}

static Entry long_code(const Table *t, uint64_t bits, bool is_ac) {
    for (int length = is_ac ? AC_BITS : DC_BITS; length <= LONGEST_CODE; length++) {
        int code = bits >> (64 - length), sign = bits >> (63 - length) & 1;
        if (code < t->ends[length])
            return single(code, length, t->codes->huffval[code + t->offsets[length]], sign, is_ac);
    }
    return (Entry){LONGEST_CODE, LONGEST_CODE, .first_step = INVALID};
}

/* Returns 57 bits or more, of which an entry uses 31 at most. */
static inline uint64_t peek(const Reader *r) {
    uint64_t word;
    memcpy(&word, r->data + r->position / 8, 8);
#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
    word = __builtin_bswap64(word);
#endif
    return word << r->position % 8;
}

/* The index comes from `ahead`, so that this load need not wait for the one in `peek`. */
static inline const Entry *look_up(const Reader *r, const Table *t, bool is_ac, Entry *spare) {
    const Entry *entry = &t->entries[r->ahead >> (64 - (is_ac ? AC_BITS : DC_BITS))];
    if (__builtin_expect(entry->bits != 0, 1)) return entry;
    *spare = long_code(t, peek(r), is_ac);
    return spare;
}

static inline JCOEF last_value(const Entry *entry, uint64_t bits) {
    return (bits >> (64 - entry->bits)) + entry->bias;
}

/* Where the nth coefficient lies in its block, counting from 1. Past the 64th, see decode_block. */
static const uint8_t ZIGZAG[64 + 2 * END_OF_BLOCK] = {
    0,  0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,  12, 19, 26, 33, 40,
    48, 41, 34, 27, 20, 13, 6,  7,  14, 21, 28, 35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15,
    23, 30, 37, 44, 51, 58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63};

/* Fills a zeroed block, or with NULL passes over it. Returns false if the data is damaged. */
static inline __attribute__((always_inline)) bool decode_block(Reader *r, Coding c, JCOEF *block) {
    Entry spare;
    const Entry *entry = look_up(r, c.dc, false, &spare);
    if (entry->first_step == INVALID) return false;
    uint64_t bits = peek(r);
    *c.last_dc += last_value(entry, bits);
    r->position += entry->bits;
    r->ahead = bits << entry->bits;

    size_t n = 1, middle;
    do {
        entry = look_up(r, c.ac, true, &spare);
        bits = peek(r);
        r->position += entry->bits;
        r->ahead = bits << entry->bits;
        middle = n + entry->first_step;
        n = middle + entry->last_step;
        if (block) {
            JCOEF first = entry->first_value, last = last_value(entry, bits);
            block[ZIGZAG[middle]] = first;
            block[ZIGZAG[n]] = last;
        }
    } while (n < 64);

    /* If the block ended in the middle of an entry, the rest belongs to the next block. */
    bool is_over = middle >= 64;
    int surplus = (entry->bits - entry->first_bits) & -is_over;
    r->position -= surplus;
    r->ahead = bits << (entry->bits - surplus);
    n -= entry->last_step & -is_over;
    if (block) block[0] = *c.last_dc; /* Last, since steps past the end write there. */
    return (n == 64) | (n > END_OF_BLOCK);
}

bool huffman_decode(Huffman *h, JBLOCKROW *blocks) {
    Reader r = h->reader;
    for (int b = 0; blocks && b < h->blocks; b++)
        if (!decode_block(&r, h->codings[b], blocks[b][0])) return false;
    for (int b = 0; !blocks && b < h->blocks; b++)
        if (!decode_block(&r, h->codings[b], NULL)) return false;
    h->reader = r;
    return r.position <= 8 * h->size;
}

/* Copies coded data up to the next marker, without the zero that follows each 0xFF. */
static size_t unstuff(const uint8_t *in, size_t size, uint8_t *out) {
    const uint8_t *end = in + size, *found;
    size_t done = 0;
    while ((found = memchr(in, 0xFF, end - in))) {
        memcpy(out + done, in, found - in);
        done += found - in;
        for (in = found; in < end && *in == 0xFF;) in++;
        if (in == end || *in++) break;
        out[done++] = 0xFF;
    }
    return done;
}

Huffman *huffman_start(j_decompress_ptr info) {
    if (info->arith_code || info->restart_interval || jpeg_has_multiple_scans(info)) return NULL;
    Huffman *h = malloc(sizeof(Huffman) + info->src->bytes_in_buffer + PADDING);
    if (!h) return NULL;
    for (int i = 0; i < NUM_HUFF_TBLS; i++) h->dc[i].codes = h->ac[i].codes = NULL;
    h->blocks = info->blocks_in_MCU;
    for (int b = 0; b < h->blocks; b++) {
        int c = info->MCU_membership[b];
        unsigned dc = info->cur_comp_info[c]->dc_tbl_no, ac = info->cur_comp_info[c]->ac_tbl_no;
        if (dc >= NUM_HUFF_TBLS || !build(&h->dc[dc], info->dc_huff_tbl_ptrs[dc], false) ||
            ac >= NUM_HUFF_TBLS || !build(&h->ac[ac], info->ac_huff_tbl_ptrs[ac], true)) {
            free(h);
            return NULL;
        }
        h->codings[b] = (Coding){&h->dc[dc], &h->ac[ac], &h->last_dc[c]};
        h->last_dc[c] = 0;
    }
    h->size = unstuff(info->src->next_input_byte, info->src->bytes_in_buffer, h->data);
    memset(h->data + h->size, 0, PADDING);
    h->reader = (Reader){.data = h->data};
    h->reader.ahead = peek(&h->reader);
    return h;
}
