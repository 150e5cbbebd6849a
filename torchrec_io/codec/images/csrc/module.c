/* The binding: checks that each job fits Python's buffers, then works without the GIL.
 * _native.pyi describes the arguments. */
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

/* A NaN fails these tests too. */
static bool box_fits(double from, double size, int64_t whole) {
    return within(whole, 1, MAX_SIDE) && from >= 0 && size >= 1.0 / 64 && from + size <= whole;
}

static bool cut_fits(int64_t scaled, int64_t cut, int64_t shown, int64_t out) {
    return within(scaled, 1, MAX_SIDE) && within(out, 1, MAX_SIDE) && within(shown, 1, out) &&
           within(cut, 0, scaled - shown);
}

static bool job_fits(const Job *j, const Py_buffer *out) {
    return within(j->filter, NEAREST, LANCZOS) && within(j->channels, 1, 4) &&
           box_fits(j->left, j->box_width, j->width) &&
           box_fits(j->top, j->box_height, j->height) &&
           cut_fits(j->scaled_width, j->cut_left, j->shown_width, j->out_width) &&
           cut_fits(j->scaled_height, j->cut_top, j->shown_height, j->out_height) &&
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

/* Does each run of jobs that share a decode. */
static void decode_all(const uint8_t *data, Job *job, const Job *end, uint8_t *const *outs) {
    for (Job *next; job < end; job = next) {
        next = job + 1;
        if (job->state != FOR_LIBJPEG) continue;
        while (next < end && next->state == FOR_LIBJPEG && shares_decode(job, next)) next++;
        int state = decode_jpeg(data, job, next - job, kernels, outs);
        while (job < next) job++->state = state;
    }
}

static PyObject *py_decode(PyObject *self, PyObject *args) {
    Py_buffer b[2], *data = b, *table = b + 1;
    PyObject *arrays;
    if (!PyArg_ParseTuple(args, "y*w*O!", data, table, &PyTuple_Type, &arrays)) return NULL;
    Py_ssize_t views = PyTuple_Size(arrays), held = 0;
    Py_buffer *outs = PyMem_Calloc(views, sizeof(Py_buffer));
    uint8_t **starts = PyMem_Calloc(views, sizeof(uint8_t *));
    for (; outs && starts && held < views; held++) {
        if (PyObject_GetBuffer(PyTuple_GetItem(arrays, held), outs + held, PyBUF_WRITABLE)) break;
        starts[held] = outs[held].buf;
    }
    bool fits = held == views && holds_jobs(table);
    Job *jobs = table->buf;
    size_t count = table->len / sizeof(Job);
    for (size_t i = 0; fits && i < count; i++) {
        const Job *j = jobs + i;
        if (j->state != FOR_LIBJPEG) continue;
        fits = span_fits(j, data) && within(j->view, 0, views - 1) && job_fits(j, outs + j->view);
    }
    Py_BEGIN_ALLOW_THREADS
    if (fits) decode_all(data->buf, jobs, jobs + count, starts);
    Py_END_ALLOW_THREADS
    while (held--) PyBuffer_Release(outs + held);
    PyMem_Free(outs);
    PyMem_Free(starts);
    return finish(fits, b, 2);
}

static PyObject *py_resize(PyObject *self, PyObject *args) {
    Py_buffer b[3], *pixels = b, *jobs = b + 1, *out = b + 2;
    if (!PyArg_ParseTuple(args, "y*y*w*", pixels, jobs, out)) return NULL;
    const Job *job = jobs->buf;
    if (!holds_jobs(jobs) || jobs->len != sizeof(Job) || !job_fits(job, out))
        return finish(false, b, 3);
    int64_t stride = (job->width + job->shrink - 1) / job->shrink * job->channels;
    if (pixels->len != (job->height + job->shrink - 1) / job->shrink * stride)
        return finish(false, b, 3);

    bool has_memory;
    Py_BEGIN_ALLOW_THREADS
    Resizer r;
    has_memory = resizer_start(&r, job, kernels, out->buf);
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
