/* What a graph returns, where that takes no arithmetic. hcq/graph/result.py describes it, and builds all other results. */
#include "core.h"

static bool read_parts(PyObject *rows, Part **parts) {
    if (!(*parts = allocate_array(PyTuple_Size(rows), sizeof(Part)))) return false;
    for (Py_ssize_t i = 0; i < PyTuple_Size(rows); i++) {
        Part *part = *parts + i;
        if (!PyArg_ParseTuple(PyTuple_GetItem(rows, i), "iOnOKKO", &part->kind, &part->detail, &part->number,
                              &part->placeholder, &part->offset, &part->nbytes, &part->signature))
            return false;
    }
    return true;
}

bool result_init(Result *self, PyObject *description) {
    PyObject *parts, *outputs;
    if (!PyArg_ParseTuple(description, "O!O!O!", &PyTuple_Type, &parts, &PyTuple_Type, &outputs, &PyList_Type, &self->spares) ||
        !read_parts(parts, &self->parts) || !read_parts(outputs, &self->outputs))
        return false;
    self->noutputs = PyTuple_Size(outputs);
    self->description = Py_NewRef(description);
    return true;
}

void result_clear(Result *self) {
    free(self->parts);
    free(self->outputs);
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

/* A copy of the traced buffer, with an allocation in the place of its placeholder. */
static PyObject *make_view(const Part *part, PyObject *spare) {
    PyObject *allocation = PyTuple_GetItem(spare, part->number);
    PyTypeObject *type = Py_TYPE(part->detail);
    Span *span = (Span *)PyType_GenericAlloc(type, 0);
    if (!span) return NULL;
    for (const PyMemberDef *member = PyType_GetSlot(type, Py_tp_members); member->name; member++) {
        PyObject *value = *(PyObject **)((char *)part->detail + member->offset);
        *(PyObject **)((char *)span + member->offset) = Py_XNewRef(value == part->placeholder ? allocation : value);
    }
    span->allocation = (Allocation *)Py_NewRef(allocation);
    span->address = span->allocation->address + part->offset;
    span->nbytes = part->nbytes;
    span->signature = Py_NewRef(part->signature);
    return (PyObject *)span;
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
    case VIEW: return make_view(part, spare);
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
    const Part *next = self->outputs;
    return build_tuple(&next, self->noutputs, NULL, spare);
}

PyObject *result_build(const Result *self, PyObject *args, PyObject *spare) {
    const Part *next = self->parts;
    return build(&next, args, spare);
}
