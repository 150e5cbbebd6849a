/* Decodes the rows and columns of a JPEG that a box needs. Rare kinds are left to Pillow. */
#include <setjmp.h>
#include <stdio.h>

#include <jpeglib.h>
#include <jerror.h>

#include "images.h"

#ifndef JCS_ALPHA_EXTENSIONS
#error "This needs libjpeg-turbo, not another libjpeg."
#endif

/* Colour is interpolated from its neighbours, so a box's edge needs pixels from beyond it. */
enum { MARGIN = 4 };
enum { ROWS_AT_ONCE = 2 };

/* It lives in the frame above the setjmp, so a longjmp leaves all of it intact. */
typedef struct {
    struct jpeg_decompress_struct info; /* First, so that a handler can find the rest. */
    struct jpeg_error_mgr errors;
    jmp_buf escape;
    int failure;
    Resizer resizer;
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
    jpeg_mem_src(info, data + job->start, job->end - job->start);
    jpeg_read_header(info, TRUE);
    if (info->data_precision != 8 || (info->num_components != 1 && info->num_components != 3))
        return FOR_PILLOW;
    return has_end(info->src) ? FOR_LIBJPEG : DAMAGED;
}

/* libjpeg smooths a progressive image whose last scans are absent, each version in its own way. */
static bool lacks_scans(const struct jpeg_decompress_struct *info) {
    for (int c = 0; info->coef_bits && c < info->num_components; c++)
        for (int i = 0; i < DCTSIZE2; i++)
            if (info->coef_bits[c][i]) return true;
    return false;
}

static int read_box(Decoder *d, const Job *job, Style style, uint8_t *out) {
    struct jpeg_decompress_struct *info = &d->info;
    Resizer *r = &d->resizer;
    if (info->image_width != job->width || info->image_height != job->height) return FOR_PILLOW;
    bool is_gray = job->channels < 3;
    info->out_color_space = is_gray ? JCS_GRAYSCALE : JCS_EXT_RGBA;
    info->scale_num = 1;
    info->scale_denom = job->shrink;
    jpeg_start_decompress(info);
    if (lacks_scans(info) || !resizer_start(r, job, style, out)) return FOR_PILLOW;

    JDIMENSION right = r->x.start + r->x.length, bottom = r->y.start + r->y.length;
    if (right > info->output_width || bottom > info->output_height) return FOR_PILLOW;
    JDIMENSION left = 0, width = info->output_width;
    /* libjpeg-turbo 2.1 crops wrongly when it also shrinks a JPEG with 4x2 or 2x4 sampling. */
    if (job->shrink == 1 || info->max_h_samp_factor * info->max_v_samp_factor <= 4) {
        left = MAX(r->x.start - MARGIN, 0);
        width = MIN(right + MARGIN, width) - left;
        jpeg_crop_scanline(info, &left, &width); /* It moves `left` back to the edge of a block. */
    }
    if (r->y.start) jpeg_skip_scanlines(info, r->y.start);

    JSAMPARRAY rows = info->mem->alloc_sarray((j_common_ptr)info, JPOOL_IMAGE,
                                              4 * width + r->slack, ROWS_AT_ONCE);
    size_t inset = r->x.start - left;
    while (info->output_scanline < bottom) {
        JDIMENSION wanted = MIN(bottom - info->output_scanline, ROWS_AT_ONCE);
        JDIMENSION count = jpeg_read_scanlines(info, rows, wanted);
        if (!count) return FOR_PILLOW;
        for (JDIMENSION i = 0; i < count; i++)
            if (is_gray)
                resizer_push_packed(r, rows[i] + inset, 1);
            else
                resizer_push(r, rows[i] + 4 * inset);
    }
    return r->rows_in == r->y.length ? DONE : FOR_PILLOW;
}

/* Reads the header, and with `out` the pixels too. Returns the job's new state. */
static __attribute__((noinline)) int attempt(Decoder *d, const uint8_t *data, const Job *job,
                                             const Style *style, uint8_t *out) {
    if (setjmp(d->escape)) return d->failure;
    int state = open_jpeg(d, data, job);
    return state == FOR_LIBJPEG && out ? read_box(d, job, *style, out) : state;
}

void read_jpeg_header(const uint8_t *data, Job *job) {
    const uint8_t *start = data + job->start;
    job->state = FOR_PILLOW;
    if (job->end - job->start < 3 || start[0] != 0xFF || start[1] != 0xD8 || start[2] != 0xFF) return;
    Decoder d = {0};
    if (attempt(&d, data, job, NULL, NULL) == FOR_LIBJPEG) {
        job->width = d.info.image_width;
        job->height = d.info.image_height;
        job->channels = d.info.num_components;
        job->state = FOR_LIBJPEG;
    }
    jpeg_destroy_decompress(&d.info);
}

void decode_jpeg(const uint8_t *data, Job *job, Style style, uint8_t *out) {
    Decoder d = {0};
    job->state = attempt(&d, data, job, &style, out);
    jpeg_destroy_decompress(&d.info);
    resizer_free(&d.resizer);
}
