/* The binding: checks that Python's buffers fit each other, then works without the GIL.
 * _native.pyi describes the arguments. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "wire.h"

#define COUNT(buffer, type) ((int64_t)((size_t)(buffer).len / sizeof(type)))
#define HOLDS(buffer, type, count) \
    (COUNT(buffer, type) == (count) && (uintptr_t)(buffer).buf % _Alignof(type) == 0)

/* A shorter copy takes less time than getting the GIL back. */
enum { LONG_COPY = 1 << 18 };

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

/* b[0:5] are paths, their table, files, offsets and sizes. */
static bool as_ranges(const Py_buffer *b, Ranges *r) {
    *r = (Ranges){b[0].buf, b[1].buf, b[2].buf, b[3].buf, b[4].buf, COUNT(b[2], int64_t)};
    int64_t file_count = COUNT(b[1], File);
    if (!b[0].len || r->paths[b[0].len - 1] || !HOLDS(b[1], File, file_count)) return false;
    for (int i = 2; i < 5; i++)
        if (!HOLDS(b[i], int64_t, r->count)) return false;
    for (int64_t i = 0; i < r->count; i++)
        if (r->files[i] < 0 || r->files[i] >= file_count ||
            (uint64_t)r->table[r->files[i]].path >= (uint64_t)b[0].len || r->sizes[i] < 0 ||
            r->offsets[i] < 0 || r->offsets[i] > INT64_MAX - r->sizes[i])
            return false;
    return true;
}

static void free_stage(PyObject *capsule) {
    Stage *stage = PyCapsule_GetPointer(capsule, NULL);
    close_stage(stage);
    PyMem_Free(stage);
}

/* Returns this thread's stage, which is closed when the thread ends; or NULL, with an error set. */
static Stage *thread_stage(void) {
    PyObject *locals = PyThreadState_GetDict();
    if (!locals) return (Stage *)PyErr_NoMemory();
    PyObject *capsule = PyDict_GetItemString(locals, "torchrec_io stage");
    if (capsule) return PyCapsule_GetPointer(capsule, NULL);
    Stage *stage = PyMem_Calloc(1, sizeof *stage);
    if (!stage) return (Stage *)PyErr_NoMemory();
    if (!(capsule = PyCapsule_New(stage, NULL, free_stage))) return PyMem_Free(stage), NULL;
    int failed = PyDict_SetItemString(locals, "torchrec_io stage", capsule);
    Py_DECREF(capsule);
    return failed ? NULL : stage;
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

static PyObject *py_scan_cached(PyObject *self, PyObject *args) {
    const char *path;
    long long offset, file_size, max_bytes;
    Py_buffer b;
    if (!PyArg_ParseTuple(args, "yLLLw*", &path, &offset, &file_size, &max_bytes, &b)) return NULL;
    int64_t count = COUNT(b, int64_t);
    if (offset < 0 || file_size < 0 || !HOLDS(b, int64_t, count)) return finish(misfit(), &b, 1);
    Py_BEGIN_ALLOW_THREADS
    count = scan_cached(path, offset, file_size, max_bytes, b.buf, count);
    Py_END_ALLOW_THREADS
    return finish(PyLong_FromLongLong(count), &b, 1);
}

static PyObject *py_check(PyObject *self, PyObject *args) {
    Py_buffer b[3];
    Records r;
    int check;
    int64_t bad;
    if (!PyArg_ParseTuple(args, "y*y*y*i", b, b + 1, b + 2, &check)) return NULL;
    if (!as_records(b, &r)) return finish(misfit(), b, 3);
    Py_BEGIN_ALLOW_THREADS
    bad = check_records(r, check, NULL);
    Py_END_ALLOW_THREADS
    return finish(bad < 0 ? Py_NewRef(Py_None) : PyLong_FromLongLong(bad), b, 3);
}

static PyObject *py_read(PyObject *self, PyObject *args) {
    Py_buffer b[6];
    Ranges r;
    int check, status;
    int64_t at;
    if (!PyArg_ParseTuple(args, "y*y*y*y*y*w*i", b, b + 1, b + 2, b + 3, b + 4, b + 5, &check))
        return NULL;
    int64_t room = as_ranges(b, &r) ? b[5].len : -1;
    for (int64_t i = 0; room >= 0 && i < r.count; i++) room -= r.sizes[i];
    Stage *stage = room < 0 ? (Stage *)misfit() : thread_stage();
    if (!stage) return finish(NULL, b, 6);
    Py_BEGIN_ALLOW_THREADS
    status = read_ranges(r, check, stage, b[5].buf, &at);
    Py_END_ALLOW_THREADS
    return finish(Py_BuildValue("iL", status, (long long)at), b, 6);
}

/* A mapping's capsule has its size as its context. */
static void free_mapping(PyObject *capsule) {
    unmap_file(PyCapsule_GetPointer(capsule, NULL), (uintptr_t)PyCapsule_GetContext(capsule));
}

static PyObject *py_map_file(PyObject *self, PyObject *args) {
    const char *path;
    long long size, mtime_ns;
    void *address;
    if (!PyArg_ParseTuple(args, "yLL", &path, &size, &mtime_ns)) return NULL;
    File file = {.size = size, .mtime_ns = mtime_ns, .fd = -1};
    Py_BEGIN_ALLOW_THREADS
    address = map_file(path, &file);
    Py_END_ALLOW_THREADS
    if (!address) Py_RETURN_NONE;
    PyObject *capsule = PyCapsule_New(address, NULL, free_mapping);
    if (!capsule) return unmap_file(address, size), NULL;
    PyCapsule_SetContext(capsule, (void *)(uintptr_t)size);
    return Py_BuildValue("LLN", (long long)(uintptr_t)address, (long long)file.inode, capsule);
}

static PyObject *py_permute(PyObject *self, PyObject *args) {
    Py_buffer b[2];
    long long size;
    int bits;
    if (!PyArg_ParseTuple(args, "w*Liy*", b, &size, &bits, b + 1)) return NULL;
    uint64_t *values = b[0].buf;
    int64_t count = COUNT(b[0], uint64_t), rounds = COUNT(b[1], uint64_t);
    bool ok = HOLDS(b[0], uint64_t, count) && HOLDS(b[1], uint64_t, rounds) && bits >= 2 &&
              bits <= 63 && size >= 0 && (uint64_t)size <= UINT64_C(1) << bits;
    for (int64_t i = 0; ok && i < count; i++) ok = values[i] < (uint64_t)size; /* Or it might not end. */
    if (!ok) return finish(misfit(), b, 2);
    Py_BEGIN_ALLOW_THREADS
    permute(values, count, size, bits, b[1].buf, rounds);
    Py_END_ALLOW_THREADS
    return finish(Py_NewRef(Py_None), b, 2);
}

static PyObject *py_locate(PyObject *self, PyObject *args) {
    Py_buffer b[4];
    if (!PyArg_ParseTuple(args, "y*y*y*w*", b, b + 1, b + 2, b + 3)) return NULL;
    int64_t count = COUNT(b[0], int64_t), spans = COUNT(b[1], ShardSpan), entries = COUNT(b[2], int64_t);
    bool ok = HOLDS(b[0], int64_t, count) && HOLDS(b[1], ShardSpan, spans) && (spans || !count) &&
              HOLDS(b[2], int64_t, entries) && HOLDS(b[3], int64_t, 4 * count) &&
              locate(b[0].buf, count, b[1].buf, spans, b[2].buf, entries, b[3].buf);
    return finish(ok ? Py_NewRef(Py_None) : misfit(), b, 4);
}

static PyObject *py_checksums(PyObject *self, PyObject *args) {
    Py_buffer b[4];
    Records r;
    if (!PyArg_ParseTuple(args, "y*y*y*w*", b, b + 1, b + 2, b + 3)) return NULL;
    if (!as_records(b, &r) || !HOLDS(b[3], uint32_t, r.count)) return finish(misfit(), b, 4);
    PyThreadState *thread = b[0].len > 1 << 20 ? PyEval_SaveThread() : NULL;
    checksum_spans(r, b[3].buf);
    if (thread) PyEval_RestoreThread(thread);
    return finish(Py_NewRef(Py_None), b, 4);
}

static PyObject *py_split_fields(PyObject *self, PyObject *args) {
    Py_buffer b[4];
    Records r;
    if (!PyArg_ParseTuple(args, "y*y*y*w*", b, b + 1, b + 2, b + 3)) return NULL;
    int64_t room = COUNT(b[3], WireField);
    if (!as_records(b, &r) || !HOLDS(b[3], WireField, room)) return finish(misfit(), b, 4);
    return finish(PyLong_FromLongLong(split_fields(r, b[3].buf, room)), b, 4);
}

static PyObject *py_decode_varints(PyObject *self, PyObject *args) {
    Py_buffer b[2];
    if (!PyArg_ParseTuple(args, "y*w*", b, b + 1)) return NULL;
    const uint8_t *data = b[0].buf;
    int64_t count = COUNT(b[1], int64_t);
    if (!HOLDS(b[1], int64_t, count)) return finish(misfit(), b, 2);
    PyThreadState *thread = b[1].len > LONG_COPY ? PyEval_SaveThread() : NULL;
    bool ok = decode_varints((Span){data, data + b[0].len}, b[1].buf, count) == count;
    if (thread) PyEval_RestoreThread(thread);
    return finish(ok ? Py_NewRef(Py_None) : misfit(), b, 2);
}

/* Where a string starts and ends. */
typedef struct { int64_t start, end; } Bounds;

/* b[0:2] are data and spans. Returns the number of spans, or -1. */
static int64_t count_spans(const Py_buffer *b) {
    const Bounds *spans = b[1].buf;
    int64_t count = COUNT(b[1], Bounds);
    if (!HOLDS(b[1], Bounds, count)) return -1;
    for (int64_t i = 0; i < count; i++)
        if (spans[i].start < 0 || spans[i].start > spans[i].end || spans[i].end > b[0].len) return -1;
    return count;
}

static PyObject *py_hash_buckets(PyObject *self, PyObject *args) {
    Py_buffer b[3];
    long long buckets;
    if (!PyArg_ParseTuple(args, "y*y*Lw*", b, b + 1, &buckets, b + 2)) return NULL;
    int64_t count = count_spans(b), *out = b[2].buf;
    if (buckets < 1 || !HOLDS(b[2], int64_t, count)) return finish(misfit(), b, 3);
    /* A few strings take less time than getting the GIL back. */
    PyThreadState *thread = b[0].len + b[1].len > 1 << 19 ? PyEval_SaveThread() : NULL;
    const uint8_t *data = b[0].buf;
    for (const Bounds *s = b[1].buf; count--; s++)
        *out++ = fingerprint64(data + s->start, s->end - s->start) % (uint64_t)buckets;
    if (thread) PyEval_RestoreThread(thread);
    return finish(Py_NewRef(Py_None), b, 3);
}

static PyObject *py_strings(PyObject *self, PyObject *args) {
    Py_buffer b[2];
    int is_text;
    if (!PyArg_ParseTuple(args, "y*y*p", b, b + 1, &is_text)) return NULL;
    int64_t count = count_spans(b);
    PyObject *list = count < 0 ? misfit() : PyList_New(count);
    const Bounds *s = b[1].buf;
    for (int64_t i = 0; list && i < count; i++, s++) {
        const char *at = (const char *)b[0].buf + s->start;
        PyObject *string = is_text ? PyUnicode_DecodeUTF8(at, s->end - s->start, NULL)
                                   : PyBytes_FromStringAndSize(at, s->end - s->start);
        if (!string || PyList_SetItem(list, i, string) < 0) Py_CLEAR(list);
    }
    return finish(list, b, 2);
}

static PyObject *py_split(PyObject *self, PyObject *args) {
    PyObject *items;
    Py_buffer b;
    if (!PyArg_ParseTuple(args, "O!y*", &PyList_Type, &items, &b)) return NULL;
    const int64_t *offsets = b.buf;
    int64_t count = COUNT(b, int64_t) - 1;
    if (count < 0 || !HOLDS(b, int64_t, count + 1)) return finish(misfit(), &b, 1);
    /* The collector would run for every few hundred new lists, and none of them is garbage. */
    int collects = PyGC_Disable();
    PyObject *rows = PyList_New(count);
    for (int64_t i = 0; rows && i < count; i++) {
        PyObject *row = PyList_GetSlice(items, offsets[i], offsets[i + 1]);
        if (!row || PyList_SetItem(rows, i, row) < 0) Py_CLEAR(rows);
    }
    if (collects) PyGC_Enable();
    return finish(rows, &b, 1);
}

static PyObject *py_collect(PyObject *self, PyObject *args) {
    PyObject *list;
    Py_buffer b[4];
    Py_ssize_t unit;
    if (!PyArg_ParseTuple(args, "O!y*y*y*w*n", &PyList_Type, &list, b, b + 1, b + 2, b + 3, &unit))
        return NULL;
    const int64_t *owners = b[0].buf, *starts = b[1].buf, *ends = b[2].buf;
    int64_t count = COUNT(b[0], int64_t), buffer_count = PyList_Size(list), room = b[3].len, end;
    Py_buffer *views = PyMem_Calloc(buffer_count, sizeof(Py_buffer));
    if (!views) return finish(PyErr_NoMemory(), b, 4);
    bool ok = unit > 0;
    for (int i = 0; i < 3; i++) ok = ok && HOLDS(b[i], int64_t, count);
    for (int64_t i = 0; ok && i < count; i++) {
        ok = owners[i] >= 0 && owners[i] < buffer_count;
        if (!ok) break;
        Py_buffer *view = &views[owners[i]];
        PyObject *item = PyList_GetItem(list, owners[i]);
        ok = (view->obj || (item && PyObject_GetBuffer(item, view, PyBUF_SIMPLE) == 0)) &&
             starts[i] >= 0 && starts[i] <= ends[i] && !__builtin_mul_overflow(ends[i], unit, &end) &&
             end <= view->len && (room -= end - starts[i] * unit) >= 0;
    }
    if ((ok = ok && room == 0)) {
        uint8_t *out = b[3].buf;
        PyThreadState *thread = b[3].len > LONG_COPY ? PyEval_SaveThread() : NULL;
        for (int64_t i = 0; i < count; i++) {
            int64_t size = (ends[i] - starts[i]) * unit;
            const uint8_t *in = size ? (uint8_t *)views[owners[i]].buf + starts[i] * unit : NULL;
            if (size == 8) memcpy(out, in, 8); /* One move, and no call. */
            else if (size) memcpy(out, in, size);
            out += size;
        }
        if (thread) PyEval_RestoreThread(thread);
    }
    finish(NULL, views, buffer_count);
    PyMem_Free(views);
    return finish(ok ? Py_NewRef(Py_None) : misfit(), b, 4);
}

/* `table` is the four arrays of the pieces, and `out` their rows, of items of `unit` bytes. */
static bool as_pieces(Py_buffer table, Py_buffer out, int64_t length, int64_t unit, Pieces *p) {
    const int64_t *first = table.buf, n = COUNT(table, int64_t) / 4;
    if (!HOLDS(table, int64_t, 4 * n) || length < 1 || unit < 1) return false;
    *p = (Pieces){first, first + n, first + 2 * n, first + 3 * n, n, out.len / unit / length, length};
    return p->rows * length * unit == out.len;
}

static PyObject *py_pack_rows(PyObject *self, PyObject *args) {
    Py_buffer b[5];
    Pieces p;
    if (!PyArg_ParseTuple(args, "y*y*y*y*w*", b, b + 1, b + 2, b + 3, b + 4)) return NULL;
    int64_t unit = b[2].len;
    if (!unit || !as_pieces(b[0], b[4], b[3].len / unit, unit, &p) || !pieces_fit(p, b[1].len / unit))
        return finish(misfit(), b, 5);
    PyThreadState *thread = b[4].len > LONG_COPY ? PyEval_SaveThread() : NULL;
    pack_rows(p, b[1].buf, b[2].buf, b[3].buf, unit, b[4].buf);
    if (thread) PyEval_RestoreThread(thread);
    return finish(Py_NewRef(Py_None), b, 5);
}

static PyObject *py_number_rows(PyObject *self, PyObject *args) {
    Py_buffer b[3];
    Pieces p;
    long long length;
    if (!PyArg_ParseTuple(args, "y*Lw*w*", b, &length, b + 1, b + 2)) return NULL;
    if (!as_pieces(b[0], b[1], length, 8, &p) || !pieces_fit(p, INT64_MAX) ||
        !HOLDS(b[1], int64_t, p.rows * length) || !HOLDS(b[2], int64_t, p.rows * length))
        return finish(misfit(), b, 3);
    PyThreadState *thread = b[1].len > LONG_COPY ? PyEval_SaveThread() : NULL;
    number_rows(p, b[1].buf, b[2].buf);
    if (thread) PyEval_RestoreThread(thread);
    return finish(Py_NewRef(Py_None), b, 3);
}

/* The name and then the prefix lie at `at` in a block of text. */
typedef struct { int64_t at, name_size, prefix_size, kind, is_list, buckets, row_bytes; } Key;

/* What one call to parse holds. */
typedef struct {
    Parser parser;
    Py_buffer *views;
    Sink **sinks;
    int64_t sink_count;
} Job;

static bool add_sink(Job *job, Sink *sink, PyObject *outputs, size_t alignment) {
    Py_buffer *view = &job->views[job->sink_count];
    PyObject *item = PyList_GetItem(outputs, job->sink_count);
    if (!item || PyObject_GetBuffer(item, view, PyBUF_WRITABLE) < 0) return false;
    job->sinks[job->sink_count++] = sink;
    *sink = (Sink){view->buf, view->len, 0};
    return (uintptr_t)view->buf % alignment == 0 || misfit();
}

/* b[0:3] are text, keys and counts. */
static bool start_job(Job *job, const Py_buffer *b, int64_t records, PyObject *outputs) {
    const Key *key = b[1].buf;
    int64_t count = COUNT(b[1], Key), slots = 1;
    if (count > 1 << 24 || !HOLDS(b[1], Key, count) || !HOLDS(b[2], int32_t, records * count))
        return misfit();
    while (slots < 4 * count) slots *= 2;
    Parser *p = &job->parser;
    p->column_count = count, p->counts = b[2].buf, p->mask = slots - 1;
    p->columns = PyMem_Calloc(count, sizeof(Column));
    p->slots = PyMem_Calloc(slots, sizeof(Column *));
    job->views = PyMem_Calloc(3 * count, sizeof(Py_buffer));
    job->sinks = PyMem_Calloc(3 * count, sizeof(Sink *));
    if (!p->columns || !p->slots || !job->views || !job->sinks) return PyErr_NoMemory();

    for (Column *c = p->columns; c < p->columns + count; c++, key++) {
        if ((key->at | key->name_size | key->prefix_size) < 0 || key->at > b[0].len ||
            key->name_size > b[0].len - key->at ||
            key->prefix_size > b[0].len - key->at - key->name_size || key->kind < BYTES ||
            key->kind > INT64)
            return misfit();
        const uint8_t *name = (const uint8_t *)b[0].buf + key->at;
        *c = (Column){.name = name, .name_size = key->name_size, .kind = key->kind,
                      .prefix = name + key->name_size, .prefix_size = key->prefix_size,
                      .is_list = key->is_list, .buckets = key->buckets, .row_bytes = key->row_bytes};
        if (!add_sink(job, &c->values, outputs, c->kind == INT64 ? 8 : 1) ||
            (c->kind == BYTES && !c->buckets && !c->row_bytes && !add_sink(job, &c->spans, outputs, 1)) ||
            (c->is_list && !add_sink(job, &c->steps, outputs, 1)))
            return false;
    }
    start_parser(p);
    return true;
}

static PyObject *report(const Job *job) {
    const Parser *p = &job->parser;
    for (const Column *c = p->columns; c < p->columns + p->column_count; c++)
        if (c->row_bytes && c->values.used != c->values.capacity) Py_RETURN_NONE; /* A record lacks it. */
    PyObject *used = PyList_New(job->sink_count), *varies = PyList_New(p->column_count);
    bool ok = used && varies;
    for (int64_t i = 0; ok && i < job->sink_count; i++) {
        PyObject *size = PyLong_FromLongLong(job->sinks[i]->used);
        ok = size && PyList_SetItem(used, i, size) == 0;
    }
    for (int64_t k = 0; ok && k < p->column_count; k++)
        ok = PyList_SetItem(varies, k, PyBool_FromLong(p->columns[k].varies)) == 0;
    PyObject *result = ok ? PyTuple_Pack(3, used, varies, p->has_others ? Py_True : Py_False) : NULL;
    Py_XDECREF(used);
    Py_XDECREF(varies);
    return result;
}

/* The source is the arguments of `check` or, with two more buffers, the first five of `read`. */
static PyObject *py_parse(PyObject *self, PyObject *args) {
    Py_buffer b[8] = {0}, *source = b + 3;
    PyObject *outputs, *result = NULL;
    int sequence, check;
    if (!PyArg_ParseTuple(args, "y*y*w*O!piy*y*y*|y*y*", b, b + 1, b + 2, &PyList_Type, &outputs,
                          &sequence, &check, b + 3, b + 4, b + 5, b + 6, b + 7))
        return NULL;
    Records records = {0};
    Ranges ranges = {0};
    Job job = {.parser.sequence = sequence};
    bool in_files = source[4].obj != NULL, ok;
    Stage *stage;
    if (in_files ? !as_ranges(source, &ranges) : !as_records(source, &records)) {
        misfit();
    } else if ((stage = thread_stage()) && start_job(&job, b, ranges.count + records.count, outputs)) {
        Py_BEGIN_ALLOW_THREADS
        ok = in_files ? parse_ranges(ranges, check, stage, &job.parser)
                      : check_records(records, check, &job.parser) < 0;
        finish_parsing();
        Py_END_ALLOW_THREADS
        result = ok ? report(&job) : Py_NewRef(Py_None);
    }
    finish(NULL, job.views, job.sink_count);
    PyMem_Free(job.parser.columns);
    PyMem_Free(job.parser.slots);
    PyMem_Free(job.views);
    PyMem_Free(job.sinks);
    return finish(result, b, 8);
}

PyObject *py_encode(PyObject *, PyObject *), *py_framed(PyObject *, PyObject *); /* encode.c */

#define METHOD(name) {#name, py_##name, METH_VARARGS, NULL}

static PyMethodDef methods[] = {
    METHOD(crc32c),    METHOD(use_hardware_crc), METHOD(scan),    METHOD(check),
    METHOD(read),      METHOD(decode_varints),   METHOD(parse),   METHOD(hash_buckets),
    METHOD(checksums), METHOD(split_fields),     METHOD(strings), METHOD(split),
    METHOD(collect),   METHOD(encode),           METHOD(framed),  METHOD(scan_cached),
    METHOD(map_file),  METHOD(permute),          METHOD(locate),  METHOD(pack_rows),
    METHOD(number_rows),
    {NULL},
};

static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods};

/* It does not declare Py_MOD_GIL_NOT_USED, so free-threaded Python turns the GIL on at import:
 * the threads of torchrec_io.data are tested only with it. */
PyMODINIT_FUNC PyInit__native(void) {
    crc32c_init();
    return PyModule_Create(&module);
}
