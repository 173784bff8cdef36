/* Appending to a section of an image: words, or a template with its blanks filled in. See hcq/encoding/image.py. */
#include "core.h"

enum { MOST_DOUBLED_BYTES = 4 << 20 };

typedef struct {
    PyObject_HEAD
    PyObject *content, *sites; /* bytearrays */
    PyObject *places, *locate; /* of its slot table */
    PyObject *expression;      /* their class. They cannot be hashed, so `places` has their ids */
    PyObject *cuts;            /* a list: the words at which its commands may be split */
    Py_ssize_t piece_bytes, last_cut;
} Section;

typedef struct {
    Section *section;
    Py_ssize_t start; /* in its content */
} Stamp;

/* What hcq/amd/runs.py has learned of a launch in one state. */
typedef struct {
    const Section *segment;
    Py_ssize_t alignment;
    const Section *commands;
    Py_ssize_t next_state;
} Learned;

/* Returns the first of the new bytes. By itself an array grows by an eighth, and so is moved many times over; but it
 * keeps its memory when it shrinks by less than half. */
static char *bytearray_extend(PyObject *array, Py_ssize_t nbytes) {
    Py_ssize_t size = Py_SIZE(array);
    bool passes_power_of_two = (size ^ (size + nbytes)) > size;
    if (passes_power_of_two && size && size < MOST_DOUBLED_BYTES && PyByteArray_Resize(array, 2 * (size + nbytes) - 2) < 0) return NULL;
    return PyByteArray_Resize(array, size + nbytes) < 0 ? NULL : PyByteArray_AsString(array) + size;
}

static bool add_site(const Stamp *stamp, SiteRow row, int64_t slot, int64_t addend) {
    char *end = bytearray_extend(stamp->section->sites, sizeof row);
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
    bool is_expression = PyObject_TypeCheck(operand, (PyTypeObject *)stamp->section->expression);
    PyObject *key = is_expression ? PyLong_FromVoidPtr(operand) : Py_NewRef(operand);
    if (!key) return false;
    PyObject *place = Py_XNewRef(PyDict_GetItemWithError(stamp->section->places, key));
    Py_DECREF(key);
    if (!place && PyErr_Occurred()) return false;
    if (!place && !(place = PyObject_CallFunctionObjArgs(stamp->section->locate, operand, NULL))) return false;
    bool done = PyTuple_CheckExact(place) ? add_site(stamp, blank, PyLong_AsLongLong(PyTuple_GetItem(place, 0)),
                                                     PyLong_AsLongLong(PyTuple_GetItem(place, 1)))
                                          : fill(stamp, blank, place);
    Py_DECREF(place);
    return done && !PyErr_Occurred();
}

/* If it is an integer, or a view whose address is one: what is to be added to `*base`. */
static inline PyObject *as_constant(PyObject *operand, uint64_t *base) {
    const Allocation *root = Py_TYPE(operand) == view_type ? as_allocation(peek(operand, root)) : NULL;
    PyObject *number = root ? peek(operand, offset) : operand;
    *base = root ? root->address : 0;
    return PyLong_CheckExact(number) || (!root && PyLong_Check(number)) ? number : NULL;
}

static bool fill(const Stamp *stamp, SiteRow blank, PyObject *operand) {
    char *content = PyByteArray_AsString(stamp->section->content) + stamp->start;
    uint64_t base;
    PyObject *number = as_constant(operand, &base);
    if (number) {
        Site site = site_of_row(&blank);
        site_apply(&site, (uint32_t *)content, base + PyLong_AsUnsignedLongLongMask(number));
    } else if (PyBytes_Check(operand)) {
        if (8 * PyBytes_Size(operand) > blank.width) return PyErr_Format(PyExc_ValueError, "too many bytes"), false;
        memcpy(content + blank.position / 8, PyBytes_AsString(operand), PyBytes_Size(operand));
    } else {
        return (PyTuple_Check(operand) ? fill_with_words : fill_from_place)(stamp, blank, operand);
    }
    return true;
}

/* The template's addresses in the image count from `origin` past the slot `base`. Returns where it starts, or -1. */
static Py_ssize_t append_template(Section *self, const Section *template, PyObject *operands, Py_ssize_t padding, int64_t origin,
                                  int64_t base) {
    Stamp stamp = {self, Py_SIZE(self->content) + padding};
    Py_ssize_t nbytes = Py_SIZE(template->content);
    char *end = bytearray_extend(self->content, padding + nbytes);
    if (!end) return -1;
    memset(end, 0, padding);
    memcpy(end + padding, PyByteArray_AsString(template->content), nbytes);

    const SiteRow *row = (SiteRow *)PyByteArray_AsString(template->sites);
    for (const SiteRow *last = row + Py_SIZE(template->sites) / sizeof *row; row < last; row++) {
        if (row->slot >= 0) {
            if (!add_site(&stamp, *row, row->slot ? row->slot : base, row->slot ? 0 : origin)) return -1;
            continue;
        }
        if (row->position + row->width > 8 * nbytes) return PyErr_Format(PyExc_ValueError, "a blank outside its template"), -1;
        PyObject *operand = PyTuple_GetItem(operands, ~row->slot);
        if (!operand || !fill(&stamp, *row, operand)) return -1;
    }
    return stamp.start;
}

static bool has_template(PyObject *const *arguments, Py_ssize_t count, Py_ssize_t least) {
    if (count >= least && count <= 4 && PyObject_TypeCheck(arguments[0], section_type)) return true;
    return PyErr_Format(PyExc_TypeError, "expected a template, its operands and up to two numbers"), false;
}

static int64_t number_or_zero(PyObject *const *arguments, Py_ssize_t count, Py_ssize_t index) {
    return index < count ? PyLong_AsLongLong(arguments[index]) : 0;
}

/* A packet is never split, so one that would make its piece too long starts the next. */
static bool begin_packet(Section *self, Py_ssize_t nbytes) {
    Py_ssize_t size = Py_SIZE(self->content);
    if (size + nbytes <= self->last_cut + self->piece_bytes || size == self->last_cut) return true;
    PyObject *cut = PyLong_FromSsize_t((self->last_cut = size) / 4);
    bool is_cut = cut && PyList_Append(self->cuts, cut) == 0;
    Py_XDECREF(cut);
    return is_cut;
}

static Py_ssize_t place(Section *self, const Section *template, PyObject *operands, Py_ssize_t alignment, int64_t base) {
    Py_ssize_t size = Py_SIZE(self->content), padding = -size & (alignment - 1);
    return append_template(self, template, operands, padding, size + padding, base);
}

static bool stamp(Section *self, const Section *template, PyObject *operands, int64_t origin, int64_t base) {
    return begin_packet(self, Py_SIZE(template->content)) && append_template(self, template, operands, 0, origin, base) >= 0;
}

static PyObject *section_place(Section *self, PyObject *const *arguments, Py_ssize_t count) {
    if (!has_template(arguments, count, 3)) return NULL;
    int64_t alignment = PyLong_AsLongLong(arguments[2]), base = number_or_zero(arguments, count, 3);
    Py_ssize_t start = PyErr_Occurred() ? -1 : place(self, (Section *)arguments[0], arguments[1], alignment, base);
    return start < 0 ? NULL : PyLong_FromSsize_t(start);
}

static PyObject *section_stamp(Section *self, PyObject *const *arguments, Py_ssize_t count) {
    if (!has_template(arguments, count, 2)) return NULL;
    int64_t origin = number_or_zero(arguments, count, 2), base = number_or_zero(arguments, count, 3);
    return !PyErr_Occurred() && stamp(self, (Section *)arguments[0], arguments[1], origin, base) ? Py_NewRef(Py_None) : NULL;
}

static bool are_constant(PyObject *operands) {
    uint64_t base;
    for (Py_ssize_t i = 0; i < Py_SIZE(operands); i++) {
        PyObject *operand = PyTuple_GetItem(operands, i);
        if (!operand || !(as_constant(operand, &base) || PyBytes_Check(operand))) return false;
    }
    return true;
}

/* From the table for this state and barrier. `learn` puts it there if it is missing. */
static bool find_learned(PyObject *tables, PyObject *learn, Py_ssize_t state, PyObject *dispatch, int barrier, Learned *found) {
    PyObject *step = PyDict_GetItemWithError(PyList_GetItem(tables, 2 * state + barrier), dispatch);
    if (!step) Py_XDECREF(step = PyObject_CallFunction(learn, "nOi", state, dispatch, barrier));
    if (!step) return false;
    *found = (Learned){(Section *)PyTuple_GetItem(step, 0), PyLong_AsSsize_t(PyTuple_GetItem(step, 1)),
                       (Section *)PyTuple_GetItem(step, 2), PyLong_AsSsize_t(PyTuple_GetItem(step, 3))};
    return true;
}

/* The segments that calls patch come first and together, so that a replay touches few pages. */
static PyObject *section_stamp_run(Section *self, PyObject *args) {
    Section *data;
    PyObject *dispatches, *arguments, *barriers, *tables, *learn, *gate;
    Py_ssize_t start, stop, state, number;
    if (!PyArg_ParseTuple(args, "O!O!O!O!nnO!nOnO", section_type, &data, &PyList_Type, &dispatches, &PyList_Type, &arguments,
                          &PyList_Type, &barriers, &start, &stop, &PyList_Type, &tables, &state, &learn, &number, &gate))
        return NULL;
    struct { Learned step; Py_ssize_t origin; } *launches = allocate_array(stop - start, sizeof *launches), *launch = launches;
    PyObject *operands = launches ? PyTuple_Pack(2, Py_None, gate) : NULL;
    bool goes_on = operands;
    for (Py_ssize_t i = start; goes_on && i < stop; i++, state = launch++->step.next_state) {
        int barrier = i > start && PyObject_IsTrue(PyList_GetItem(barriers, i));
        PyObject *own = PyList_GetItem(arguments, i);
        launch->origin = -1;
        goes_on = find_learned(tables, learn, state, PyList_GetItem(dispatches, i), barrier, &launch->step) &&
                  (are_constant(own) || (launch->origin = place(data, launch->step.segment, own, launch->step.alignment, 0)) >= 0);
    }
    launch = launches;
    for (Py_ssize_t i = start; goes_on && i < stop; i++, launch++) {
        if (launch->origin < 0) launch->origin = place(data, launch->step.segment, PyList_GetItem(arguments, i), launch->step.alignment, 0);
        PyObject *count = launch->origin < 0 ? NULL : PyLong_FromSsize_t(number++);
        goes_on = count && PyTuple_SetItem(operands, 0, count) == 0 && stamp(self, launch->step.commands, operands, launch->origin, 0);
    }
    Py_XDECREF(operands);
    free(launches);
    return goes_on ? PyLong_FromSsize_t(state) : NULL;
}

static PyObject *section_append_packet(Section *self, PyObject *packet) {
    Py_ssize_t nbytes = PyBytes_Size(packet), start = Py_SIZE(self->content);
    char *end = nbytes >= 0 && begin_packet(self, nbytes) ? bytearray_extend(self->content, nbytes) : NULL;
    if (!end) return NULL;
    memcpy(end, PyBytes_AsString(packet), nbytes);
    return PyLong_FromSsize_t(start);
}

static int section_init(Section *self, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    PyObject *places, *locate, *expression;
    if (!PyArg_ParseTuple(args, "O!OO!n", &PyDict_Type, &places, &locate, &PyType_Type, &expression, &self->piece_bytes)) return -1;
    self->expression = Py_NewRef(expression);
    self->places = Py_NewRef(places);
    self->locate = Py_NewRef(locate);
    self->content = PyByteArray_FromStringAndSize(NULL, 0);
    self->sites = PyByteArray_FromStringAndSize(NULL, 0);
    self->cuts = Py_BuildValue("[i]", 0);
    return self->content && self->sites && self->cuts ? 0 : -1;
}

static void section_dealloc(Section *self) {
    Py_XDECREF(self->content);
    Py_XDECREF(self->sites);
    Py_XDECREF(self->places);
    Py_XDECREF(self->locate);
    Py_XDECREF(self->expression);
    Py_XDECREF(self->cuts);
    free_object(self);
}

PyType_Spec section_spec = {
    "hcq.native.core.Section", sizeof(Section), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    (PyType_Slot[]){
        {Py_tp_init, section_init},
        {Py_tp_dealloc, section_dealloc},
        {Py_tp_methods, (PyMethodDef[]){{"place", (PyCFunction)(void (*)(void))section_place, METH_FASTCALL, NULL},
                                        {"stamp", (PyCFunction)(void (*)(void))section_stamp, METH_FASTCALL, NULL},
                                        {"stamp_run", (PyCFunction)section_stamp_run, METH_VARARGS, NULL},
                                        {"append_packet", (PyCFunction)section_append_packet, METH_O, NULL}, {0}}},
        /* Writable for `+=`, which stores the same array again. */
        {Py_tp_members, (PyMemberDef[]){{"content", T_OBJECT_EX, offsetof(Section, content), 0, NULL},
                                        {"sites", T_OBJECT_EX, offsetof(Section, sites), 0, NULL},
                                        MEMBER(Section, cuts, T_OBJECT_EX), {0}}},
        {0},
    },
};
