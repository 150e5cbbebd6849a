/* Writing: a dict of plain Python values as an Example, and a payload as a record.
 *
 * This takes only values that are sure to come back the same, and leaves all others to a Python
 * function. So it never has to refuse anything. It holds the GIL throughout. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <math.h>

#include "codec.h"

/* What a feature takes; see Rule in interface.py. A kind of 0 is taken from the first value. */
typedef struct { int64_t kind, low, high, size, is_fixed, is_text; } Rule;

/* A buffer that grows. Once memory has run out, it takes nothing more. */
typedef struct { char *base; size_t used, capacity; bool failed; } Buffer;

static void append(Buffer *b, const void *data, size_t size) {
    if (!b->failed && size > b->capacity - b->used) {
        char *larger = PyMem_Realloc(b->base, b->capacity = b->used * 2 + size + 256);
        if (larger) b->base = larger;
        else b->failed = true;
    }
    if (!b->failed && size) memcpy(b->base + b->used, data, size), b->used += size;
}

static void append_varint(Buffer *b, uint64_t number) {
    uint8_t bytes[10], count = 0;
    for (; number > 127; number >>= 7) bytes[count++] = number | 128;
    bytes[count++] = number;
    append(b, bytes, count);
}

static void append_heading(Buffer *b, int field, size_t size) {
    append_varint(b, field << 3 | 2), append_varint(b, size);
}

/* The size of a field whose body has `size` bytes. */
static size_t with_heading(size_t size) {
    size_t total = size + 2;
    while (size >>= 7) total++;
    return total;
}

/* ---- Values. Each function returns whether it took them. ---- */

static bool take_integer(Buffer *b, Rule *r, int64_t value) {
    if (!r->kind) r->kind = INT64;
    if (r->kind != INT64 || value < r->low || value > r->high) return false;
    return append_varint(b, value), true;
}

static bool take_float(Buffer *b, Rule *r, double value) {
    float rounded = value;
    if (!r->kind) r->kind = FLOAT;
    if (r->kind != FLOAT || (isinf(rounded) && !isinf(value))) return false;
    return append(b, &rounded, 4), true;
}

static bool take_one(Buffer *b, Rule *r, PyObject *value) {
    if (PyFloat_CheckExact(value)) return take_float(b, r, PyFloat_AsDouble(value));
    if (PyLong_CheckExact(value) || PyBool_Check(value)) {
        int overflow;
        int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
        if (overflow) return false;
        bool is_exact_float = r->kind == FLOAT && number >= -(1 << 24) && number <= 1 << 24;
        return is_exact_float ? take_float(b, r, number) : take_integer(b, r, number);
    }
    const char *string = NULL;
    Py_ssize_t size = 0;
    if (PyUnicode_CheckExact(value)) string = PyUnicode_AsUTF8AndSize(value, &size);
    else if (PyBytes_CheckExact(value) && !r->is_text)
        string = PyBytes_AsString(value), size = PyBytes_Size(value);
    if (!string || (r->kind && r->kind != BYTES)) return false;
    r->kind = BYTES;
    return append_heading(b, 1, size), append(b, string, size), true;
}

static bool take_array(Buffer *b, Rule *r, PyObject *array, int64_t *count) {
    Py_buffer view;
    if (PyObject_GetBuffer(array, &view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT)) return false;
    char type = view.format[0];
    bool ok = view.ndim <= 1 && type && strchr("ilqfd", type) && !view.format[1];
    *count = ok ? view.len / view.itemsize : 0;
    for (int64_t i = 0; ok && i < *count; i++) {
        union { int32_t i32; int64_t i64; float f; double d; } item;
        if (view.itemsize == 8) memcpy(&item, (char *)view.buf + 8 * i, 8);
        else memcpy(&item, (char *)view.buf + 4 * i, 4);
        if (type == 'f' || type == 'd') ok = take_float(b, r, type == 'f' ? item.f : item.d);
        else ok = take_integer(b, r, view.itemsize == 8 ? item.i64 : item.i32);
    }
    return PyBuffer_Release(&view), ok;
}

static bool take_all(Buffer *b, Rule *r, PyObject *value, PyObject *array_types) {
#ifdef Py_GIL_DISABLED /* Another thread could free an item that is borrowed from the user's list. */
    if (PyList_CheckExact(value)) {
        PyObject *copy = PyList_AsTuple(value);
        bool took = copy && take_all(b, r, copy, array_types);
        Py_XDECREF(copy);
        return took;
    }
#endif
    int64_t count = 1;
    bool ok = true, is_list = PyList_CheckExact(value);
    if (is_list || PyTuple_CheckExact(value)) {
        count = is_list ? PyList_Size(value) : PyTuple_Size(value);
        for (int64_t i = 0; ok && i < count; i++)
            ok = take_one(b, r, is_list ? PyList_GetItem(value, i) : PyTuple_GetItem(value, i));
    } else if (!take_one(b, r, value)) {
        if (PyErr_Occurred()) return false;
        bool is_array = PySet_Contains(array_types, (PyObject *)Py_TYPE(value)) > 0;
        PyObject *array = is_array ? Py_NewRef(value) : PyObject_CallMethod(value, "numpy", NULL);
        ok = array && PySet_Contains(array_types, (PyObject *)Py_TYPE(array)) > 0 &&
             take_array(b, r, array, &count);
        Py_XDECREF(array);
    }
    return ok && r->kind && (r->is_fixed ? count == r->size : count % r->size == 0);
}

/* ---- Messages ---- */

static void append_key(Buffer *out, const char *key, size_t key_size, size_t feature_size) {
    append_heading(out, 1, with_heading(key_size) + with_heading(feature_size));
    append_heading(out, 1, key_size), append(out, key, key_size);
    append_heading(out, 2, feature_size);
}

static void append_entry(Buffer *out, const char *key, size_t key_size, int kind, Buffer *values) {
    bool is_packed = kind != BYTES && values->used;
    size_t list_size = is_packed ? with_heading(values->used) : values->used;
    append_key(out, key, key_size, with_heading(list_size));
    append_heading(out, kind, list_size);
    if (is_packed) append_heading(out, 1, values->used);
    append(out, values->base, values->used);
}

PyObject *py_encode(PyObject *self, PyObject *args) {
    PyObject *keys, *values, *array_types, *other;
    const char *rules;
    Py_ssize_t rules_size;
    if (!PyArg_ParseTuple(args, "O!O!O!y#O", &PyFrozenSet_Type, &array_types, &PyTuple_Type, &keys,
                          &PyTuple_Type, &values, &rules, &rules_size, &other))
        return NULL;
    Py_ssize_t count = PyTuple_Size(keys);
    if (count != PyTuple_Size(values) || (rules_size && rules_size != count * (int)sizeof(Rule)))
        return PyErr_Format(PyExc_ValueError, "the keys, values and rules differ in number");
    Buffer out = {0}, scratch = {0};
    for (Py_ssize_t i = 0, key_size, size; i < count && !PyErr_Occurred(); i++) {
        const char *key = PyUnicode_AsUTF8AndSize(PyTuple_GetItem(keys, i), &key_size);
        if (!key) break;
        PyObject *value = PyTuple_GetItem(values, i), *feature;
        Rule rule = {.low = INT64_MIN, .high = INT64_MAX, .size = 1};
        if (rules_size) memcpy(&rule, rules + i * sizeof rule, sizeof rule);
        scratch.used = 0;
        if (rule.size > 0 && take_all(&scratch, &rule, value, array_types)) {
            append_entry(&out, key, key_size, rule.kind, &scratch);
            continue;
        }
        if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) break;
        PyErr_Clear();
        char *encoded;
        feature = PyObject_CallFunction(other, "nO", i, value);
        if (feature && !PyBytes_AsStringAndSize(feature, &encoded, &size))
            append_key(&out, key, key_size, size), append(&out, encoded, size);
        Py_XDECREF(feature);
    }
    scratch.used = 0;
    append_heading(&scratch, 1, out.used);
    if ((out.failed || scratch.failed) && !PyErr_Occurred()) PyErr_NoMemory();
    PyObject *result = NULL;
    if (!PyErr_Occurred() && (result = PyBytes_FromStringAndSize(NULL, scratch.used + out.used))) {
        memcpy(PyBytes_AsString(result), scratch.base, scratch.used);
        if (out.used) memcpy(PyBytes_AsString(result) + scratch.used, out.base, out.used);
    }
    return PyMem_Free(out.base), PyMem_Free(scratch.base), result;
}

static void store_masked_crc(char *at, const char *data, size_t size) {
    uint32_t crc = crc32c((const uint8_t *)data, size);
    memcpy(at, &(uint32_t){(crc >> 15 | crc << 17) + 0xA282EAD8}, 4);
}

PyObject *py_framed(PyObject *self, PyObject *args) {
    const char *payload;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "y#", &payload, &size)) return NULL;
    PyObject *record = PyBytes_FromStringAndSize(NULL, size + 16);
    if (!record) return NULL;
    char *out = PyBytes_AsString(record);
    memcpy(out, &(uint64_t){size}, 8), store_masked_crc(out + 8, out, 8);
    memcpy(out + 12, payload, size), store_masked_crc(out + 12 + size, payload, size);
    return record;
}
