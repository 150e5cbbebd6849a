/* The binding: checks that Python's buffers fit each other, then works without the GIL.
 * _native.pyi describes the arguments. */
#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "codec.h"

#define COUNT(buffer, type) ((int64_t)((size_t)(buffer).len / sizeof(type)))
#define HOLDS(buffer, type, count) \
    (COUNT(buffer, type) == (count) && (uintptr_t)(buffer).buf % _Alignof(type) == 0)

static PyObject *misfit(void) {
    PyErr_SetString(PyExc_ValueError, "the buffers given to the native engine do not fit");
    return NULL;
}

static PyObject *finish(PyObject *result, Py_buffer *buffers, int64_t count) {
    while (count--) PyBuffer_Release(&buffers[count]);
    return result;
}

/* b[0:3] are data, starts and ends. */
static bool as_records(const Py_buffer *b, Records *r) {
    *r = (Records){b[0].buf, b[1].buf, b[2].buf, COUNT(b[1], int64_t)};
    if (!HOLDS(b[1], int64_t, r->count) || !HOLDS(b[2], int64_t, r->count)) return false;
    for (int64_t i = 0; i < r->count; i++)
        if (r->starts[i] < 0 || r->starts[i] > r->ends[i] || r->ends[i] > b[0].len) return false;
    return true;
}

/* b[0:6] are data, starts, ends, names, keys and cells. Returns the number of keys, or -1. */
static int64_t as_parse(const Py_buffer *b, Records *r) {
    const Key *keys = b[4].buf;
    int64_t count = COUNT(b[4], Key);
    if (!as_records(b, r) || count > 1 << 24 || !HOLDS(b[4], Key, count) ||
        !HOLDS(b[5], Cell, r->count * count))
        return -1;
    for (const Key *key = keys; key < keys + count; key++)
        if (key->name < 0 || key->size < 0 || key->size > b[3].len - key->name ||
            key->kind < BYTES || key->kind > INT64)
            return -1;
    return count;
}

static PyObject *py_crc32c(PyObject *self, PyObject *args) {
    Py_buffer b;
    if (!PyArg_ParseTuple(args, "y*", &b)) return NULL;
    return finish(PyLong_FromUnsignedLong(crc32c(b.buf, b.len)), &b, 1);
}

static PyObject *py_use_hardware_crc(PyObject *self, PyObject *args) {
    int hardware;
    return PyArg_ParseTuple(args, "p", &hardware) ? PyBool_FromLong(crc32c_select(hardware)) : NULL;
}

static PyObject *py_scan(PyObject *self, PyObject *args) {
    Py_buffer b[2];
    if (!PyArg_ParseTuple(args, "y*w*", b, b + 1)) return NULL;
    int64_t count = COUNT(b[1], int64_t);
    if (!HOLDS(b[1], int64_t, count)) return finish(misfit(), b, 2);
    Py_BEGIN_ALLOW_THREADS
    count = scan_records(b[0].buf, b[0].len, b[1].buf, count);
    Py_END_ALLOW_THREADS
    return finish(PyLong_FromLongLong(count), b, 2);
}

static PyObject *py_check(PyObject *self, PyObject *args) {
    Py_buffer b[3];
    Records r;
    int check;
    int64_t bad;
    if (!PyArg_ParseTuple(args, "y*y*y*i", b, b + 1, b + 2, &check)) return NULL;
    if (!as_records(b, &r)) return finish(misfit(), b, 3);
    Py_BEGIN_ALLOW_THREADS
    bad = check_records(r, check);
    Py_END_ALLOW_THREADS
    return finish(PyLong_FromLongLong(bad), b, 3);
}

static PyObject *py_read(PyObject *self, PyObject *args) {
    Py_buffer b[6];
    int check, status;
    if (!PyArg_ParseTuple(args, "y*y*y*y*y*iw*", b, b + 1, b + 2, b + 3, b + 4, &check, b + 5))
        return NULL;
    const char *paths = b[0].buf;
    const File *files = b[1].buf;
    Ranges r = {b[2].buf, b[3].buf, b[4].buf, COUNT(b[2], int64_t)};
    int64_t file_count = COUNT(b[1], File), room = b[5].len, at;
    bool fits = b[0].len && !paths[b[0].len - 1] && HOLDS(b[1], File, file_count);
    for (int i = 2; i < 5; i++) fits = fits && HOLDS(b[i], int64_t, r.count);
    for (int64_t i = 0; fits && i < r.count; i++) {
        fits = r.files[i] >= 0 && r.files[i] < file_count &&
               (uint64_t)files[r.files[i]].path < (uint64_t)b[0].len && r.sizes[i] >= 0 &&
               r.sizes[i] <= room && r.offsets[i] >= 0 && r.offsets[i] <= INT64_MAX - b[5].len;
        if (fits) room -= r.sizes[i];
    }
    if (!fits) return finish(misfit(), b, 6);
    Py_BEGIN_ALLOW_THREADS
    status = read_ranges(paths, files, r, check, b[5].buf, &at);
    Py_END_ALLOW_THREADS
    return finish(Py_BuildValue("iL", status, (long long)at), b, 6);
}

static PyObject *py_gather(PyObject *self, PyObject *args) {
    Py_buffer b[4];
    Records r;
    if (!PyArg_ParseTuple(args, "y*y*y*w*", b, b + 1, b + 2, b + 3)) return NULL;
    if (!as_records(b, &r)) return finish(misfit(), b, 4);
    int64_t room = b[3].len;
    for (int64_t i = 0; i < r.count && room >= 0; i++) room -= r.ends[i] - r.starts[i];
    if (room != 0) return finish(misfit(), b, 4);
    /* A short copy takes less time than getting the GIL back. */
    PyThreadState *thread = b[3].len > 1 << 16 ? PyEval_SaveThread() : NULL;
    uint8_t *out = b[3].buf;
    for (int64_t i = 0; i < r.count; i++) {
        memcpy(out, r.data + r.starts[i], r.ends[i] - r.starts[i]);
        out += r.ends[i] - r.starts[i];
    }
    if (thread) PyEval_RestoreThread(thread);
    return finish(Py_NewRef(Py_None), b, 4);
}

static PyObject *py_locate(PyObject *self, PyObject *args) {
    Py_buffer b[7];
    Records r;
    int sequence, status;
    if (!PyArg_ParseTuple(args, "y*y*y*y*y*w*w*p", b, b + 1, b + 2, b + 3, b + 4, b + 5, b + 6,
                          &sequence))
        return NULL;
    int64_t count = as_parse(b, &r), others = 0;
    if (count < 0 || !HOLDS(b[6], Total, count)) return finish(misfit(), b, 7);
    Py_BEGIN_ALLOW_THREADS
    status = locate_keys(r, b[3].buf, b[4].buf, count, sequence, b[5].buf, b[6].buf, &others);
    Py_END_ALLOW_THREADS
    if (status == PARSE_NO_MEMORY) return finish(PyErr_NoMemory(), b, 7);
    return finish(PyLong_FromLongLong(status == PARSE_OK ? others : -1), b, 7);
}

/* Borrows list[i] as an array of items that are `width` bytes wide. */
static bool borrow(PyObject *list, int64_t i, size_t width, Py_buffer *view) {
    PyObject *item = PyList_GetItem(list, i);
    if (!item || PyObject_GetBuffer(item, view, PyBUF_WRITABLE) < 0) return false;
    if (view->buf && ((uintptr_t)view->buf | view->len) % width == 0) return true;
    misfit();
    return false;
}

static PyObject *py_fill(PyObject *self, PyObject *args) {
    Py_buffer b[6];
    Records r;
    PyObject *list;
    if (!PyArg_ParseTuple(args, "y*y*y*y*y*y*O!", b, b + 1, b + 2, b + 3, b + 4, b + 5,
                          &PyList_Type, &list))
        return NULL;
    int64_t count = as_parse(b, &r), used = 0;
    if (count < 0) return finish(misfit(), b, 6);
    const Key *keys = b[4].buf;
    Py_buffer *views = PyMem_Calloc(2 * count, sizeof *views);
    Output *outputs = PyMem_Calloc(count, sizeof *outputs);
    bool ok = views && outputs;
    if (!ok) PyErr_NoMemory();
    for (int64_t k = 0; ok && k < count; k++) {
        Py_buffer *view = &views[used];
        if (!(ok = borrow(list, used++, keys[k].kind == FLOAT ? 4 : 8, view))) break;
        outputs[k].values = view->buf;
        outputs[k].values_end = outputs[k].values + view->len;
        if (!keys[k].is_list || !(ok = borrow(list, used++, 8, ++view))) continue;
        outputs[k].steps = view->buf;
        outputs[k].steps_end = outputs[k].steps + COUNT(*view, int64_t);
    }
    if (ok) {
        Py_BEGIN_ALLOW_THREADS
        ok = fill_columns(r, keys, count, b[5].buf, outputs);
        Py_END_ALLOW_THREADS
        if (!ok) misfit();
    }
    finish(NULL, views, used);
    PyMem_Free(views);
    PyMem_Free(outputs);
    return finish(ok ? Py_NewRef(Py_None) : NULL, b, 6);
}

#define METHOD(name) {#name, py_##name, METH_VARARGS, NULL}

static PyMethodDef methods[] = {
    METHOD(crc32c), METHOD(use_hardware_crc), METHOD(scan),   METHOD(check),
    METHOD(read),   METHOD(gather),           METHOD(locate), METHOD(fill),   {NULL},
};

static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    crc32c_init();
    return PyModule_Create(&module);
}
