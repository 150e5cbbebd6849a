/* Works out a resize's weights, and leads each row through the kernels. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "images.h"

static double sinc(double x) { return x == 0 ? 1 : sin(x * M_PI) / (x * M_PI); }

/* A filter reaches as many pixels to each side as its number. */
static inline double filter_at(int filter, double x) {
    x = fabs(x);
    if (x >= filter) return 0;
    if (filter == BILINEAR) return 1 - x;
    if (filter == LANCZOS) return sinc(x) * sinc(x / 3);
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : (((x - 5) * x + 8) * x - 4) * -0.5;
}

static void set_weight(Pair *pairs, int tap, double weight) {
    int fixed = (int)(weight * (1 << PRECISION) + (weight < 0 ? -0.5 : 0.5));
    pairs[tap / 2].high[tap % 2] = fixed / (1 << LOW_BITS);
    pairs[tap / 2].low[tap % 2] = fixed % (1 << LOW_BITS);
}

/* Sets `first`, and returns how many inputs lie within `reach` of `center`. */
static int window(const Axis *a, double center, double reach, int *first) {
    *first = MAX((int)(center - reach + 0.5), 0);
    return MIN((int)(center + reach + 0.5), a->length) - *first;
}

/* One direction of a job. The box's edges may fall inside pixels. */
typedef struct {
    double from, size;
    int scaled, cut, shown, flip;
} Extent;

static void place(Axis *a, Extent e) {
    a->start = e.from;
    a->length = (int)ceil(e.from + e.size) - a->start;
    a->count = e.shown;
}

/* Leaves out the inputs that only the part that is cut off would need. */
static void trim(Axis *a) {
    int low = MIN(a->first[0], a->first[a->count - 1]);
    int high = MAX(a->first[0], a->first[a->count - 1]) + 2 * a->pairs;
    for (int i = 0; i < a->count; i++) a->first[i] -= low;
    a->start += low;
    a->length = MIN(high, a->length) - low;
}

static bool weigh(Axis *a, Extent e, int filter) {
    bool mirrors_in = e.flip == FLIP_FIRST, mirrors_out = e.flip == FLIP_LAST;
    double edge = mirrors_in ? a->start + a->length - e.from - e.size : e.from - a->start;
    double step = e.size / e.scaled, stretch = MAX(step, 1), reach = filter * stretch;
    int cut = mirrors_out ? e.scaled - e.cut - a->count : e.cut, most = 1, first;
    for (int i = 0; i < a->count; i++) {
        int taps = window(a, edge + (cut + i + 0.5) * step, reach, &first);
        most = MAX(most, taps);
    }
    a->pairs = (most + 1) / 2;
    a->first = calloc(a->count + BLOCK, sizeof(int));
    a->weights = calloc((size_t)(a->count + BLOCK) * a->pairs, sizeof(Pair));
    double *raw = malloc(most * sizeof(double));
    bool ok = a->first && a->weights && raw;

    double nearest = edge + step * 0.5; /* Pillow adds the steps up, which rounds differently. */
    for (int i = 0; i < cut; i++) nearest += step;
    for (int i = 0; ok && i < a->count; i++, nearest += step) {
        int out = mirrors_out ? a->count - 1 - i : i, taps = 1;
        double center = edge + (cut + i + 0.5) * step, sum = 0;
        if (filter == NEAREST) {
            first = MIN((int)nearest, a->length - 1);
            sum = raw[0] = 1;
        } else {
            taps = window(a, center, reach, &first);
            for (int t = 0; t < taps; t++)
                sum += raw[t] = filter_at(filter, (first + t - center + 0.5) * (1 / stretch));
        }
        Pair *weights = a->weights + (size_t)out * a->pairs;
        for (int t = 0; t < taps; t++)
            set_weight(weights, mirrors_in ? taps - 1 - t : t, raw[t] / sum);
        a->first[out] = mirrors_in ? a->length - taps - first : first;
    }
    free(raw);
    if (ok && a->count < e.scaled) trim(a);
    return ok;
}

static bool is_unchanged(Extent e) {
    return e.from == floor(e.from) && e.size == e.scaled && e.shown == e.scaled && !e.flip;
}

bool resizer_start(Resizer *r, const Job *job, const Kernels *kernels, uint8_t *out) {
    *r = (Resizer){.kernels = kernels, .channels = job->channels, .out = out + job->offset};
    Extent x = {job->left / job->shrink, job->box_width / job->shrink,
                job->scaled_width, job->cut_left, job->shown_width, job->flip};
    Extent y = {job->top / job->shrink, job->box_height / job->shrink,
                job->scaled_height, job->cut_top, job->shown_height, NO_FLIP};
    place(&r->x, x);
    place(&r->y, y);
    r->planes = job->channels_last ? 1 : r->channels;
    r->run = r->x.count * r->channels / r->planes;
    r->pitch = job->out_width * r->channels / r->planes;
    r->plane = r->pitch * job->out_height;
    r->copies = is_unchanged(x) && is_unchanged(y);
    if (!r->copies) {
        if (!weigh(&r->x, x, job->filter) || !weigh(&r->y, y, job->filter)) return false;
        r->down_first = job->down_first;
        r->slack = (size_t)r->x.pairs * 8;
        r->slot = r->down_first ? r->x.length * 4 : r->x.count * r->channels;
        r->line = calloc(r->x.count + BLOCK, 4);
        r->ring = calloc(2 * r->y.pairs, r->slot);
        r->rows = calloc(2 * r->y.pairs, sizeof(uint8_t *));
        if (!r->line || !r->ring || !r->rows) return false;
    }
    r->wide = calloc((size_t)r->x.length * 4 + r->slack, 1);
    return r->wide != NULL;
}

static void store(const Resizer *r, const uint8_t *row, size_t plane, uint8_t *out) {
    r->kernels->store(row, r->x.count, r->channels, r->planes > 1 ? plane : 0, out);
}

void resizer_push(Resizer *r, const uint8_t *row) {
    const Kernels *k = r->kernels;
    const Axis *y = &r->y;
    int taps = 2 * y->pairs, index = r->rows_in++;
    size_t run = r->run, plane = r->plane;
    if (r->copies) {
        store(r, row, plane, r->out + index * r->pitch);
        return;
    }
    if (r->rows_out == y->count || index < y->first[r->rows_out]) return; /* No output needs it. */
    uint8_t *slot = r->ring + index % taps * r->slot;
    if (r->down_first) {
        memcpy(slot, row, r->slot);
    } else {
        k->across(&r->x, row, r->line);
        store(r, r->line, run, slot);
    }

    for (; r->rows_out < y->count; r->rows_out++) {
        int first = y->first[r->rows_out];
        if (r->rows_in < MIN(first + taps, y->length)) break;
        /* Past the last row these are stale, and their weights are zero. */
        for (int t = 0, at = first % taps; t < taps; t++, at = at + 1 < taps ? at + 1 : 0)
            r->rows[t] = r->ring + at * r->slot;
        const Pair *weights = y->weights + (size_t)r->rows_out * y->pairs;
        uint8_t *out = r->out + r->rows_out * r->pitch;
        if (r->down_first) {
            k->down(r->rows, weights, y->pairs, 0, r->slot, r->wide);
            k->across(&r->x, r->wide, r->line);
            store(r, r->line, plane, out);
        } else {
            for (int p = 0; p < r->planes; p++)
                k->down(r->rows, weights, y->pairs, p * run, run, out + p * plane);
        }
    }
}

static inline void widen(const uint8_t *restrict in, int count, int channels,
                         uint8_t *restrict out) {
    for (ptrdiff_t i = 0; i < count; i++)
        for (int c = 0; c < 4; c++) out[4 * i + c] = c < channels ? in[channels * i + c] : 255;
}

void resizer_push_packed(Resizer *r, const uint8_t *row, int channels) {
    switch (channels) { /* With constants, the compiler vectorises it. */
        case 1: widen(row, r->x.length, 1, r->wide); break;
        case 2: widen(row, r->x.length, 2, r->wide); break;
        case 3: widen(row, r->x.length, 3, r->wide); break;
        default: memcpy(r->wide, row, (size_t)r->x.length * 4);
    }
    resizer_push(r, r->wide);
}

void resizer_free(Resizer *r) {
    void *blocks[] = {r->x.first, r->x.weights, r->y.first, r->y.weights,
                      r->wide,    r->line,      r->ring,    r->rows};
    for (size_t i = 0; i < sizeof blocks / sizeof *blocks; i++) free(blocks[i]);
}
