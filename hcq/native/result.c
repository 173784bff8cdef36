/* What a graph returns, where that takes no arithmetic. hcq/graph/result.py describes it, and builds all other results. */
#include "core.h"

bool result_init(Result *self, PyObject *description) {
    PyObject *rows;
    if (!PyArg_ParseTuple(description, "O!O!O!", &PyTuple_Type, &rows, &PyTuple_Type, &self->sizes, &PyList_Type,
                          &self->spares) ||
        !(self->parts = allocate_array(PyTuple_Size(rows), sizeof(Part))))
        return false;
    for (Py_ssize_t i = 0; i < PyTuple_Size(rows); i++) {
        Part *part = self->parts + i;
        if (!PyArg_ParseTuple(PyTuple_GetItem(rows, i), "iOnOOKKO", &part->kind, &part->detail, &part->number, &part->view,
                              &part->placeholder, &part->offset, &part->nbytes, &part->signature))
            return false;
    }
    self->noutputs = PyTuple_Size(self->sizes);
    self->description = Py_NewRef(description);
    return true;
}

void result_clear(Result *self) {
    free(self->parts);
    Py_XDECREF(self->description);
}

/* Every buffer, recording and export holds its allocation, so one that only the spare holds is out of all sight. */
static bool is_idle(PyObject *spare) {
    if (Py_REFCNT(spare) != 1) return false;
    for (Py_ssize_t i = 0; i < Py_SIZE(spare); i++) {
        PyObject *allocation = PyTuple_GetItem(spare, i);
        if (Py_REFCNT(allocation) != 1 || ((Allocation *)allocation)->freed) return false;
    }
    return true;
}

/* The memory of an earlier call's outputs, if the user has let go of it; or NULL. Work on it may still be queued,
 * but the replay uses every output, and comes after all earlier work on the memory that it uses. */
PyObject *result_take_spare(const Result *self) {
    for (Py_ssize_t i = 0; i < Py_SIZE(self->spares); i++)
        if (is_idle(PyList_GetItem(self->spares, i))) return Py_NewRef(PyList_GetItem(self->spares, i));
    return NULL;
}

/* A copy of an object whose class has only `__slots__`, with `new` wherever it has `old`. */
static PyObject *copy_slots(PyObject *object, PyObject *old, PyObject *new) {
    PyObject *copy = PyType_GenericAlloc(Py_TYPE(object), 0);
    for (const PyMemberDef *member = PyType_GetSlot(Py_TYPE(object), Py_tp_members); copy && member->name; member++) {
        PyObject *value = *(PyObject **)((char *)object + member->offset);
        *(PyObject **)((char *)copy + member->offset) = Py_XNewRef(value == old ? new : value);
    }
    return copy;
}

static PyObject *place_span(PyObject *object, PyObject *allocation, uint64_t offset, uint64_t nbytes, PyObject *signature) {
    Span *span = (Span *)object;
    if (!span) return NULL;
    span->allocation = (Allocation *)Py_NewRef(allocation);
    span->address = span->allocation->address + offset;
    span->nbytes = nbytes;
    span->signature = Py_NewRef(signature);
    return object;
}

/* The traced buffer, with an allocation in the place of its placeholder. */
static PyObject *make_buffer(const Part *part, PyObject *spare) {
    PyObject *allocation = PyTuple_GetItem(spare, part->number);
    PyObject *view = copy_slots(part->view, part->placeholder, allocation);
    PyObject *buffer = view ? copy_slots(part->detail, part->view, view) : NULL;
    Py_XDECREF(view);
    return place_span(buffer, allocation, part->offset, part->nbytes, part->signature);
}

static PyObject *follow(PyObject *path, PyObject *args) {
    PyObject *found = Py_NewRef(args);
    for (Py_ssize_t i = 0; found && i < Py_SIZE(path); i++) {
        PyObject *container = found;
        found = PyObject_GetItem(container, PyTuple_GetItem(path, i));
        Py_DECREF(container);
    }
    return found;
}

static PyObject *build(const Part **next, PyObject *args, PyObject *spare);

static PyObject *build_tuple(const Part **next, Py_ssize_t count, PyObject *args, PyObject *spare) {
    PyObject *items = PyTuple_New(count);
    for (Py_ssize_t i = 0; items && i < count; i++) {
        PyObject *item = build(next, args, spare);
        if (!item || PyTuple_SetItem(items, i, item) < 0) Py_CLEAR(items);
    }
    return items;
}

static PyObject *build(const Part **next, PyObject *args, PyObject *spare) {
    const Part *part = (*next)++;
    switch (part->kind) {
    case FIXED: return Py_NewRef(part->detail);
    case ARGUMENT: return follow(part->detail, args);
    case VIEW: return make_buffer(part, spare);
    default: break;
    }
    PyObject *items = build_tuple(next, part->number, args, spare);
    if (!items || part->detail == Py_None) return items;
    PyObject *container = PyObject_CallFunctionObjArgs(part->detail, items, NULL);
    Py_DECREF(items);
    return container;
}

/* The outputs as the graph's executable takes them. */
PyObject *result_outputs(const Result *self, PyObject *spare) {
    PyObject *spans = PyTuple_New(self->noutputs);
    for (Py_ssize_t i = 0; spans && i < self->noutputs; i++) {
        uint64_t nbytes = PyLong_AsUnsignedLongLong(PyTuple_GetItem(self->sizes, i));
        PyObject *span = place_span(PyType_GenericAlloc(span_type, 0), PyTuple_GetItem(spare, i), 0, nbytes, Py_None);
        if (!span || PyTuple_SetItem(spans, i, span) < 0) Py_CLEAR(spans);
    }
    return spans;
}

PyObject *result_build(const Result *self, PyObject *args, PyObject *spare) {
    const Part *next = self->parts;
    return build(&next, args, spare);
}
