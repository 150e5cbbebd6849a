/* The binding: checks that each job fits Python's buffers, then works without the GIL.
 * _native.pyi describes the arguments. */
#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "images.h"

static const Kernels *kernels;

/* Releases the buffers, and returns None or raises. */
static PyObject *finish(bool fits, Py_buffer *buffers, int count) {
    while (count--) PyBuffer_Release(&buffers[count]);
    if (fits) Py_RETURN_NONE;
    PyErr_SetString(PyExc_ValueError, "the buffers given to the image engine do not fit");
    return NULL;
}

static bool within(int64_t value, int64_t least, int64_t most) {
    return least <= value && value <= most;
}

static bool holds_jobs(const Py_buffer *b) {
    return b->len % sizeof(Job) == 0 && (uintptr_t)b->buf % _Alignof(Job) == 0;
}

static bool span_fits(const Job *j, const Py_buffer *data) {
    return within(j->end, 0, data->len) && within(j->start, 0, j->end);
}

static bool box_fits(const Job *j, int filter, const Py_buffer *out) {
    return within(filter, NEAREST, LANCZOS) && within(j->channels, 1, 4) &&
           within(j->width, 1, MAX_SIDE) && within(j->height, 1, MAX_SIDE) &&
           within(j->out_width, 1, MAX_SIDE) && within(j->out_height, 1, MAX_SIDE) &&
           within(j->box_width, 1, j->width) && within(j->left, 0, j->width - j->box_width) &&
           within(j->box_height, 1, j->height) && within(j->top, 0, j->height - j->box_height) &&
           (j->shrink == 1 || j->shrink == 2 || j->shrink == 4 || j->shrink == 8) &&
           within(j->offset, 0, out->len - j->channels * j->out_width * j->out_height);
}

static PyObject *py_read_headers(PyObject *self, PyObject *args) {
    Py_buffer b[2], *data = b, *jobs = b + 1;
    if (!PyArg_ParseTuple(args, "y*w*", data, jobs)) return NULL;
    bool fits = holds_jobs(jobs);
    Py_BEGIN_ALLOW_THREADS
    for (size_t i = 0; fits && i < jobs->len / sizeof(Job); i++) {
        Job *job = (Job *)jobs->buf + i;
        if ((fits = span_fits(job, data))) read_jpeg_header(data->buf, job);
    }
    Py_END_ALLOW_THREADS
    return finish(fits, b, 2);
}

static PyObject *py_decode(PyObject *self, PyObject *args) {
    Py_buffer b[3], *data = b, *jobs = b + 1, *out = b + 2;
    int filter, channels_last;
    if (!PyArg_ParseTuple(args, "y*w*w*ip", data, jobs, out, &filter, &channels_last)) return NULL;
    Style style = {kernels, filter, channels_last};
    bool fits = holds_jobs(jobs);
    Py_BEGIN_ALLOW_THREADS
    for (size_t i = 0; fits && i < jobs->len / sizeof(Job); i++) {
        Job *job = (Job *)jobs->buf + i;
        if (job->state != FOR_LIBJPEG) continue;
        if ((fits = span_fits(job, data) && box_fits(job, filter, out)))
            decode_jpeg(data->buf, job, style, (uint8_t *)out->buf + job->offset);
    }
    Py_END_ALLOW_THREADS
    return finish(fits, b, 3);
}

static PyObject *py_resize(PyObject *self, PyObject *args) {
    Py_buffer b[3], *pixels = b, *jobs = b + 1, *out = b + 2;
    int filter, channels_last;
    if (!PyArg_ParseTuple(args, "y*y*w*ip", pixels, jobs, out, &filter, &channels_last))
        return NULL;
    const Job *job = jobs->buf;
    if (!holds_jobs(jobs) || jobs->len != sizeof(Job) || !box_fits(job, filter, out))
        return finish(false, b, 3);
    int64_t stride = (job->width + job->shrink - 1) / job->shrink * job->channels;
    if (pixels->len != (job->height + job->shrink - 1) / job->shrink * stride)
        return finish(false, b, 3);

    Style style = {kernels, filter, channels_last};
    bool has_memory;
    Py_BEGIN_ALLOW_THREADS
    Resizer r;
    has_memory = resizer_start(&r, job, style, (uint8_t *)out->buf + job->offset);
    const uint8_t *corner = (uint8_t *)pixels->buf + r.y.start * stride + r.x.start * r.channels;
    for (int y = 0; has_memory && y < r.y.length; y++)
        resizer_push_packed(&r, corner + y * stride, r.channels);
    resizer_free(&r);
    Py_END_ALLOW_THREADS
    PyObject *none = finish(true, b, 3);
    if (has_memory) return none;
    Py_DECREF(none);
    return PyErr_NoMemory();
}

static bool select_kernels(bool simd) {
    const Kernels *fast = simd ? avx2_kernels() : NULL;
    kernels = fast ? fast : &portable_kernels;
    return fast;
}

static PyObject *py_use_avx2(PyObject *self, PyObject *args) {
    int simd;
    return PyArg_ParseTuple(args, "p", &simd) ? PyBool_FromLong(select_kernels(simd)) : NULL;
}

#define METHOD(name) {#name, py_##name, METH_VARARGS, NULL}

static PyMethodDef methods[] = {
    METHOD(read_headers), METHOD(decode), METHOD(resize), METHOD(use_avx2), {NULL},
};

static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    select_kernels(true);
    return PyModule_Create(&module);
}
