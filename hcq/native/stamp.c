/* Appending a template to a section of an image, with its blanks filled in. hcq/encoding/image.py describes both. */
#include "core.h"

typedef struct {
    PyObject *content, *sites; /* the section's bytearrays */
    PyObject *places, *locate; /* of its slot table */
    Py_ssize_t start;          /* of the stamp in the content */
} Stamp;

/* Returns the first of the new bytes. */
static char *extend(PyObject *array, Py_ssize_t nbytes) {
    Py_ssize_t size = PyByteArray_Size(array);
    return PyByteArray_Resize(array, size + nbytes) < 0 ? NULL : PyByteArray_AsString(array) + size;
}

static bool add_site(const Stamp *stamp, SiteRow row, int64_t slot, int64_t addend) {
    char *end = extend(stamp->sites, sizeof row);
    if (!end) return false;
    row.position += 8 * stamp->start;
    row.slot = slot;
    row.addend += addend;
    memcpy(end, &row, sizeof row);
    return true;
}

static bool fill(const Stamp *stamp, SiteRow blank, PyObject *operand);

static bool fill_with_words(const Stamp *stamp, SiteRow blank, PyObject *words) {
    for (Py_ssize_t i = 0; i < PyTuple_Size(words) && blank.width > 0; i++, blank.position += 64, blank.width -= 64) {
        SiteRow word = blank;
        if (word.width > 64) word.width = 64;
        if (!fill(stamp, word, PyTuple_GetItem(words, i))) return false;
    }
    return true;
}

/* A place is an integer, or a tuple that starts with a slot and an addend. */
static bool fill_from_place(const Stamp *stamp, SiteRow blank, PyObject *operand) {
    PyObject *id = PyLong_FromVoidPtr(operand);
    if (!id) return false;
    PyObject *place = Py_XNewRef(PyDict_GetItem(stamp->places, id));
    Py_DECREF(id);
    if (!place && !(place = PyObject_CallFunctionObjArgs(stamp->locate, operand, NULL))) return false;
    bool done = PyTuple_CheckExact(place) ? add_site(stamp, blank, PyLong_AsLongLong(PyTuple_GetItem(place, 0)),
                                                     PyLong_AsLongLong(PyTuple_GetItem(place, 1)))
                                          : fill(stamp, blank, place);
    Py_DECREF(place);
    return done;
}

static bool fill(const Stamp *stamp, SiteRow blank, PyObject *operand) {
    char *content = PyByteArray_AsString(stamp->content) + stamp->start;
    if (PyLong_Check(operand)) {
        Site site = site_of_row(&blank);
        site_apply(&site, (uint32_t *)content, PyLong_AsUnsignedLongLongMask(operand));
    } else if (PyBytes_Check(operand)) {
        if (8 * PyBytes_Size(operand) > blank.width) return PyErr_Format(PyExc_ValueError, "too many bytes"), false;
        memcpy(content + blank.position / 8, PyBytes_AsString(operand), PyBytes_Size(operand));
    } else {
        return (PyTuple_Check(operand) ? fill_with_words : fill_from_place)(stamp, blank, operand);
    }
    return true;
}

/* stamp(content, sites, places, locate, template's content, template's sites, operands, alignment, base, origin) */
PyObject *stamp_template(PyObject *Py_UNUSED(module), PyObject *const *arguments, Py_ssize_t count) {
    if (count != 10) return PyErr_Format(PyExc_TypeError, "stamp takes 10 arguments");
    Stamp stamp = {arguments[0], arguments[1], arguments[2], arguments[3], PyByteArray_Size(arguments[0])};
    PyObject *content = arguments[4], *sites = arguments[5], *operands = arguments[6];
    Py_ssize_t nbytes = PyByteArray_Size(content), padding = -stamp.start & (PyLong_AsSsize_t(arguments[7]) - 1);
    stamp.start += padding;
    int64_t base = PyLong_AsLongLong(arguments[8]);
    int64_t origin = arguments[9] == Py_None ? stamp.start : PyLong_AsLongLong(arguments[9]);
    char *end = extend(stamp.content, padding + nbytes);
    if (!end) return NULL;
    memset(end, 0, padding);
    memcpy(end + padding, PyByteArray_AsString(content), nbytes);

    const SiteRow *row = (SiteRow *)PyByteArray_AsString(sites), *last = row + PyByteArray_Size(sites) / sizeof *row;
    for (; row < last; row++) {
        if (row->slot >= 0) {
            if (!add_site(&stamp, *row, row->slot ? row->slot : base, row->slot ? 0 : origin)) return NULL;
            continue;
        }
        if (row->position + row->width > 8 * nbytes) return PyErr_Format(PyExc_ValueError, "a blank outside its template");
        PyObject *operand = PyTuple_GetItem(operands, ~row->slot);
        if (!operand || !fill(&stamp, *row, operand)) return NULL;
    }
    return PyLong_FromSsize_t(stamp.start);
}
