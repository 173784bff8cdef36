/* What a graph returns. hcq/graph/result.py describes it. */
#include "core.h"
#include <stdio.h>

/* What a part is made of in one call. */
typedef struct {
    PyObject *object; /* the span that it is, or is a view of */
    PyObject *built;  /* a view or a container, once it is made */
    Value value;
} Ingredient;

bool result_init(Result *self, PyObject *description) {
    PyObject *parts, *outputs;
    if (!PyArg_ParseTuple(description, "O!O!", &PyTuple_Type, &parts, &PyTuple_Type, &outputs) ||
        !(self->parts = allocate_array(self->nparts = PyTuple_Size(parts), sizeof(Part))) ||
        !(self->outputs = allocate_array(self->noutputs = PyTuple_Size(outputs), sizeof(Output))))
        return false;
    for (Part *part = self->parts; part < self->parts + self->nparts; part++)
        if (!PyArg_ParseTuple(PyTuple_GetItem(parts, part - self->parts), "iOnOiL", &part->kind, &part->detail,
                              &part->number, &part->base, &part->slot, &part->offset))
            return false;
    for (Output *each = self->outputs; each < self->outputs + self->noutputs; each++)
        if (!PyArg_ParseTuple(PyTuple_GetItem(outputs, each - self->outputs), "OKp", &each->bin, &each->nbytes,
                              &each->is_used))
            return false;
    self->description = Py_NewRef(description);
    return true;
}

void result_clear(Result *self) {
    free(self->parts);
    free(self->outputs);
    Py_XDECREF(self->description);
}

/* A span for each output, or NULL: with no exception if Python has to allocate. A replay comes after all earlier work
 * on the memory that it uses, so an output that some node uses may take a block whose last user is still queued. */
PyObject *result_allocate(const Result *self) {
    PyObject *spans = PyTuple_New(self->noutputs);
    for (Py_ssize_t i = 0; spans && i < self->noutputs; i++) {
        const Output *output = &self->outputs[i];
        Allocation *memory =
            output->bin == Py_None ? NULL : (Allocation *)bin_take((Bin *)output->bin, output->nbytes, output->is_used);
        PyObject *span = memory ? span_make(span_type, memory, memory->address, memory->nbytes, Py_None) : NULL;
        Py_XDECREF((PyObject *)memory);
        if (!span || PyTuple_SetItem(spans, i, span) < 0) Py_CLEAR(spans);
    }
    return spans;
}

static PyObject *integer_of(Value value) {
    if (value == (int64_t)value) return PyLong_FromLongLong((int64_t)value);
    unsigned __int128 magnitude = value < 0 ? -(unsigned __int128)value : (unsigned __int128)value;
    char digits[40];
    snprintf(digits, sizeof digits, "%s%llx%016llx", value < 0 ? "-" : "", (unsigned long long)(magnitude >> 64),
             (unsigned long long)magnitude);
    return PyLong_FromString(digits, NULL, 16);
}

static PyObject *build(const Result *self, Ingredient *ingredients, Py_ssize_t *next, PyObject *args);

static PyObject *build_container(const Result *self, Ingredient *ingredients, Py_ssize_t *next, PyObject *args) {
    const Part *part = &self->parts[*next - 1];
    PyObject *items = PyTuple_New(part->number);
    for (Py_ssize_t i = 0; items && i < part->number; i++) {
        PyObject *item = build(self, ingredients, next, args);
        if (!item || PyTuple_SetItem(items, i, item) < 0) Py_CLEAR(items);
    }
    if (!items || part->detail == Py_None) return items;
    PyObject *container = PyObject_CallFunctionObjArgs(part->detail, items, NULL);
    Py_DECREF(items);
    return container;
}

static PyObject *build_view(const Part *part, Ingredient *own, PyObject *type) {
    Span *base = (Span *)own->object;
    own->built = buffer_make((BufferType *)type, base->allocation, base->address + part->offset + (int64_t)own->value);
    return Py_XNewRef(own->built);
}

/* Takes the reference to `shape`, which may be NULL after an error. */
static PyObject *build_shaped_view(const Part *part, Ingredient *own, PyObject *shape) {
    if (!shape) return NULL;
    PyObject *type = Py_XNewRef(PyDict_GetItem(((BufferType *)part->detail)->known, shape));
    if (!type) type = PyObject_CallMethod(part->detail, "with_shape", "(O)", shape);
    PyObject *view = type ? build_view(part, own, type) : NULL;
    Py_XDECREF(type);
    Py_DECREF(shape);
    return view;
}

static PyObject *build(const Result *self, Ingredient *ingredients, Py_ssize_t *next, PyObject *args) {
    const Part *part = &self->parts[*next];
    Ingredient *own = &ingredients[(*next)++];
    switch ((PartKind)part->kind) {
    case FIXED: return Py_NewRef(part->detail);
    case RECEIVER: return Py_NewRef(PyTuple_GetItem(args, 0));
    case ARGUMENT: return Py_NewRef(own->object);
    case INTEGER_VALUE: return integer_of(own->value);
    case REAL_VALUE: return PyFloat_FromDouble(value_as_double(own->value));
    case VIEW: return build_view(part, own, part->detail);
    case SHAPED_VIEW: return build_shaped_view(part, own, build(self, ingredients, next, args));
    case REPEAT: return Py_NewRef(ingredients[part->number].built);
    case CONTAINER: return Py_XNewRef(own->built = build_container(self, ingredients, next, args));
    }
    __builtin_unreachable();
}

/* For the call that `used` has just bound. All that it needs of that is taken before any Python can bind another. */
PyObject *result_build(const Result *self, Executable *used, PyObject *args, bool must_drain) {
    Ingredient few[8], *ingredients = self->nparts <= 8 ? few : allocate_array(self->nparts, sizeof(Ingredient));
    if (!ingredients) return NULL;
    for (Py_ssize_t i = 0; i < self->nparts; i++) {
        const Part *part = &self->parts[i];
        bool has_resource = (part->kind == ARGUMENT || part->kind == VIEW || part->kind == SHAPED_VIEW) && part->base == Py_None;
        ingredients[i] = (Ingredient){
            .object = Py_NewRef(has_resource ? used->resources[part->number].staged : part->base),
            .value = part->slot < 0 ? 0 : used->values[part->slot],
        };
    }
    Py_ssize_t next = 0;
    PyObject *result = !must_drain || executable_drain(used) ? build(self, ingredients, &next, args) : NULL;
    for (Py_ssize_t i = 0; i < self->nparts; i++) {
        Py_DECREF(ingredients[i].object);
        Py_XDECREF(ingredients[i].built);
    }
    if (ingredients != few) free(ingredients);
    return result;
}
