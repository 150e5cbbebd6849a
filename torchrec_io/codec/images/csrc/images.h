/* Decodes JPEGs and resizes images, a row at a time, straight into a batch.
 *
 * Results equal Pillow's, bit for bit: the same weights in the same fixed point, one direction
 * at a time. Rows pass between the steps with four bytes a pixel, whatever their channels. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

enum { MAX_SIDE = 65535 }; /* Of an image, before and after. No product of sizes can overflow. */

/* These mirror table.py, where each x and its y are one column. */
enum { NEAREST, BILINEAR, BICUBIC, LANCZOS };
enum { FOR_PILLOW, FOR_LIBJPEG, DONE, DAMAGED };
enum { NO_FLIP, FLIP_LAST, FLIP_FIRST };
typedef struct {
    int64_t view, row, start, end;
    int64_t width, height, channels;
    double left, top, box_width, box_height;
    int64_t flip;
    int64_t scaled_width, scaled_height;
    int64_t cut_left, cut_top, shown_width, shown_height;
    int64_t out_width, out_height;
    int64_t shrink, filter, down_first, channels_last, own_huffman;
    int64_t offset;
    int64_t state;
} Job;

/* The weights of two neighbouring pixels. Each has 22 bits after the point, and is split so that
 * it suits 16-bit multipliers. */
enum { PRECISION = 22, LOW_BITS = 11 };
typedef struct {
    int16_t high[2], low[2];
} Pair;

/* How one direction is resized: output i is a weighted sum of inputs from first[i] on. */
enum { BLOCK = 8 }; /* Outputs are padded to a multiple of this, with weights of zero. */
typedef struct {
    int start, length; /* The inputs that are needed. `first` counts from `start`. */
    int count, pairs;
    int *first;
    Pair *weights; /* [count][pairs] */
} Axis;

/* The inner loops. */
typedef struct {
    /* Resizes a row. It reads up to 2 * pairs pixels past `in`, and writes whole blocks. */
    void (*across)(const Axis *axis, const uint8_t *in, uint8_t *out);
    /* Sums `count` bytes from `at` on in 2 * pairs rows. */
    void (*down)(uint8_t *const *rows, const Pair *weights, int pairs, size_t at, int count,
                 uint8_t *out);
    /* Keeps `channels` of each pixel, in planes that are `plane` apart, or side by side if 0. */
    void (*store)(const uint8_t *in, int count, int channels, size_t plane, uint8_t *out);
} Kernels;

extern const Kernels portable_kernels;
const Kernels *avx2_kernels(void); /* NULL if the CPU lacks it. */

/* Takes the rows that a job needs from the top, and writes each output row as soon as it can. */
typedef struct {
    const Kernels *kernels;
    Axis x, y;
    int channels, rows_in, rows_out;
    bool copies; /* The box is the output already. */
    bool down_first;
    int planes, run; /* An output row is a run of bytes in each plane. */
    size_t pitch;    /* How far apart the output's rows are, */
    size_t plane;    /* and its planes. */
    size_t slack;    /* How many bytes past the end of a row may be read. */
    uint8_t *wide;   /* Room for a row of the box, */
    uint8_t *line;   /* and for that row resized. */
    uint8_t *ring;   /* The last 2 * y.pairs rows that wait to be summed, */
    size_t slot;     /* of this many bytes each. */
    uint8_t **rows, *out;
} Resizer;

/* Returns false if memory is short. Call resizer_free either way. */
bool resizer_start(Resizer *r, const Job *job, const Kernels *kernels, uint8_t *out);
void resizer_push(Resizer *r, const uint8_t *row);
/* For a row with `channels` bytes a pixel and no slack. Further channels are 255. */
void resizer_push_packed(Resizer *r, const uint8_t *row, int channels);
void resizer_free(Resizer *r);

/* Fills in the size and channels of a JPEG that decode_jpeg takes, and sets the job's state. */
void read_jpeg_header(const uint8_t *data, Job *job);
/* Whether one decode serves both jobs. */
bool shares_decode(const Job *a, const Job *b);
/* Does jobs that share a decode, each into `outs[view]`. Returns DONE, DAMAGED or FOR_PILLOW. */
int decode_jpeg(const uint8_t *data, const Job *jobs, size_t count, const Kernels *kernels,
                uint8_t *const *outs);
