/* Decodes the rows and columns of a JPEG that some boxes need. Rare kinds are left to Pillow. */
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>

#include "huffman.h"
#include "images.h"

#include <jerror.h> /* After jpeglib.h. */

#if !defined(LIBJPEG_TURBO_VERSION_NUMBER) || LIBJPEG_TURBO_VERSION_NUMBER < 2001000
#error "This needs libjpeg-turbo 2.1 or later. Earlier ones skip rows wrongly."
#endif

/* Colour is interpolated from its neighbours, so a box's edge needs pixels from beyond it. */
enum { MARGIN = 4 };
enum { ROWS_AT_ONCE = 2 };
enum { MAX_SCANS = 100 }; /* As in formats.py, which says why. */

/* Jobs that share a decode. */
typedef struct {
    const Job *jobs;
    size_t count;
    const Kernels *kernels;
    uint8_t *const *outs;
} Work;

/* It lives in the frame above the setjmp, so a longjmp leaves all of it intact. */
typedef struct {
    struct jpeg_decompress_struct info; /* First, so that a handler can find the rest. */
    struct jpeg_error_mgr errors;
    struct jpeg_progress_mgr progress;
    jmp_buf escape;
    int failure;
    Resizer *resizers; /* One for each job. */
    uint8_t *rows[ROWS_AT_ONCE];
    Huffman *huffman;
    JDIMENSION mcu, first_mcu, end_mcu; /* The next column of MCUs, and those that are kept. */
} Decoder;

static void fail(j_common_ptr info, int state) {
    Decoder *d = (Decoder *)info;
    d->failure = state;
    longjmp(d->escape, 1);
}

/* Pillow words the error, or turns out to know this kind of JPEG. */
static void on_error(j_common_ptr info) { fail(info, FOR_PILLOW); }

/* After these warnings libjpeg would make pixels up. The others are about harmless oddities. */
static void on_message(j_common_ptr info, int level) {
    int code = info->err->msg_code;
    if (level < 0 && code != JWRN_EXTRANEOUS_DATA && code != JWRN_JFIF_MAJOR &&
        code != JWRN_ADOBE_XFORM && code != JWRN_NOT_SEQUENTIAL)
        fail(info, code == JWRN_BOGUS_PROGRESSION ? FOR_PILLOW : DAMAGED);
}

static void on_progress(j_common_ptr info) {
    if (((j_decompress_ptr)info)->input_scan_number > MAX_SCANS) fail(info, FOR_PILLOW);
}

/* Decoding may stop above the place where a file was cut, so look for its end marker. */
static bool has_end(const struct jpeg_source_mgr *source) {
    const uint8_t *rest = source->next_input_byte;
    for (size_t at = source->bytes_in_buffer; at >= 2; at--)
        if (rest[at - 2] == 0xFF && rest[at - 1] == JPEG_EOI) return true;
    return false;
}

static int open_jpeg(Decoder *d, const uint8_t *data, const Job *job) {
    struct jpeg_decompress_struct *info = &d->info;
    info->err = jpeg_std_error(&d->errors);
    d->errors.error_exit = on_error;
    d->errors.emit_message = on_message;
    jpeg_create_decompress(info);
    d->progress.progress_monitor = on_progress;
    info->progress = &d->progress;
    jpeg_mem_src(info, data + job->start, job->end - job->start);
    jpeg_read_header(info, TRUE);
    if (info->data_precision != 8 || (info->num_components != 1 && info->num_components != 3))
        return FOR_PILLOW;
    return has_end(info->src) ? FOR_LIBJPEG : DAMAGED;
}

static boolean decode_mcu(j_decompress_ptr info, JBLOCKROW *blocks) {
    Decoder *d = (Decoder *)info;
    bool is_kept = d->first_mcu <= d->mcu && d->mcu < d->end_mcu;
    d->mcu = d->mcu + 1 < info->MCUs_per_row ? d->mcu + 1 : 0;
    if (!huffman_decode(d->huffman, is_kept ? blocks : NULL)) fail((j_common_ptr)info, DAMAGED);
    return TRUE;
}

/* How libjpeg's entropy decoder begins. Its header for that, jpegint.h, is not always installed. */
struct jpeg_entropy_decoder {
    void (*start_pass)(j_decompress_ptr info);
    boolean (*decode_mcu)(j_decompress_ptr info, JBLOCKROW *blocks);
};

/* The layout is known up to version 3, and __init__.py checks that the result is libjpeg's. */
static void take_over_huffman(Decoder *d, JDIMENSION left, JDIMENSION width, int shrink) {
    struct jpeg_decompress_struct *info = &d->info;
    if (LIBJPEG_TURBO_VERSION_NUMBER >= 4000000 || !(d->huffman = huffman_start(info))) return;
    int blocks_across = info->num_components > 1 ? info->max_h_samp_factor : 1;
    JDIMENSION mcu_width = blocks_across * DCTSIZE / shrink;
    d->first_mcu = left / mcu_width;
    d->end_mcu = (left + width + mcu_width - 1) / mcu_width;
    info->entropy->decode_mcu = decode_mcu;
}

/* A channel gets its table at its first scan. Without one libjpeg makes it gray, and is silent. */
static bool lacks_channel(const struct jpeg_decompress_struct *info) {
    for (int c = 0; c < info->num_components; c++)
        if (!info->comp_info[c].quant_table) return true;
    return false;
}

/* libjpeg smooths a progressive image whose last scans are absent, each version in its own way. */
static bool lacks_scans(const struct jpeg_decompress_struct *info) {
    for (int c = 0; info->coef_bits && c < info->num_components; c++)
        for (int i = 0; i < DCTSIZE2; i++)
            if (info->coef_bits[c][i]) return true;
    return false;
}

static bool is_gray(const Job *job) { return job->channels < 3; }

bool shares_decode(const Job *a, const Job *b) {
    return a->start == b->start && a->end == b->end && a->width == b->width &&
           a->height == b->height && a->shrink == b->shrink && is_gray(a) == is_gray(b);
}

/* Gives row `y`, which begins at column `left`, to each resizer that needs it. */
static void deal(Decoder *d, const Work *work, const uint8_t *row, int left, int y) {
    for (Resizer *r = d->resizers; r < d->resizers + work->count; r++) {
        if (y < r->y.start || y >= r->y.start + r->y.length) continue;
        if (is_gray(work->jobs))
            resizer_push_packed(r, row + r->x.start - left, 1);
        else
            resizer_push(r, row + 4 * (r->x.start - left));
    }
}

static int read_boxes(Decoder *d, const Work *work) {
    struct jpeg_decompress_struct *info = &d->info;
    const Job *job = work->jobs;
    if (info->image_width != job->width || info->image_height != job->height) return FOR_PILLOW;
    info->out_color_space = is_gray(job) ? JCS_GRAYSCALE : JCS_EXT_RGBA;
    info->scale_num = 1;
    info->scale_denom = job->shrink;
    jpeg_start_decompress(info);
    if (info->output_width != (job->width + job->shrink - 1) / job->shrink ||
        info->output_height != (job->height + job->shrink - 1) / job->shrink)
        return FOR_PILLOW; /* A lossless JPEG cannot be shrunk. */
    if (lacks_channel(info)) return DAMAGED;
    if (lacks_scans(info)) return FOR_PILLOW;

    int first = MAX_SIDE, top = MAX_SIDE, right = 0, bottom = 0; /* Around all the boxes. */
    size_t slack = 0;
    for (size_t i = 0; i < work->count; i++) {
        Resizer *r = d->resizers + i;
        if (!resizer_start(r, job + i, work->kernels, work->outs[job[i].view])) return FOR_PILLOW;
        first = MIN(first, r->x.start);
        top = MIN(top, r->y.start);
        right = MAX(right, r->x.start + r->x.length);
        bottom = MAX(bottom, r->y.start + r->y.length);
        slack = MAX(slack, r->slack);
    }
    JDIMENSION left = 0, width = info->output_width;
    /* libjpeg-turbo 2.1 crops wrongly when it also shrinks a JPEG with 4x2 or 2x4 sampling. */
    if (job->shrink == 1 || info->max_h_samp_factor * info->max_v_samp_factor <= 4) {
        left = MAX(first - MARGIN, 0);
        width = MIN(right + MARGIN, (int)width) - left;
        jpeg_crop_scanline(info, &left, &width); /* It moves `left` back to the edge of a block. */
    }
    if (job->own_huffman) take_over_huffman(d, left, width, job->shrink);
    if (top) jpeg_skip_scanlines(info, top);

    JSAMPROW rows[ROWS_AT_ONCE];
    for (int i = 0; i < ROWS_AT_ONCE; i++) {
        if (!(d->rows[i] = calloc(4 + 4 * width + slack, 1))) return FOR_PILLOW;
        /* libjpeg-turbo stores an aligned row past the CPU's cache, and reading it back from
         * memory would take several times as long as resizing it. */
        rows[i] = d->rows[i] + 4;
    }
    for (int y = top; y < bottom;) {
        int count = jpeg_read_scanlines(info, rows, MIN(bottom - y, ROWS_AT_ONCE));
        if (!count) return FOR_PILLOW;
        for (int i = 0; i < count; i++) deal(d, work, rows[i], left, y++);
    }
    return (int)info->output_scanline == bottom ? DONE : FOR_PILLOW;
}

/* Reads the header, and with `work` the pixels too. Returns the job's new state. */
static __attribute__((noinline)) int attempt(Decoder *d, const uint8_t *data, const Job *job,
                                             const Work *work) {
    if (setjmp(d->escape)) return d->failure;
    int state = open_jpeg(d, data, job);
    return state == FOR_LIBJPEG && work ? read_boxes(d, work) : state;
}

void read_jpeg_header(const uint8_t *data, Job *job) {
    const uint8_t *start = data + job->start;
    job->state = FOR_PILLOW;
    if (job->end - job->start < 3 || memcmp(start, "\xFF\xD8\xFF", 3)) return;
    Decoder d = {0};
    if (attempt(&d, data, job, NULL) == FOR_LIBJPEG) {
        job->width = d.info.image_width;
        job->height = d.info.image_height;
        job->channels = d.info.num_components;
        job->state = FOR_LIBJPEG;
    }
    jpeg_destroy_decompress(&d.info);
}

int decode_jpeg(const uint8_t *data, const Job *jobs, size_t count, const Kernels *kernels,
                uint8_t *const *outs) {
    Decoder d = {.resizers = calloc(count, sizeof(Resizer))};
    if (!d.resizers) return FOR_PILLOW;
    int state = attempt(&d, data, jobs, &(Work){jobs, count, kernels, outs});
    jpeg_destroy_decompress(&d.info);
    for (size_t i = 0; i < count; i++) resizer_free(d.resizers + i);
    free(d.resizers);
    free(d.huffman);
    for (int i = 0; i < ROWS_AT_ONCE; i++) free(d.rows[i]);
    return state;
}
