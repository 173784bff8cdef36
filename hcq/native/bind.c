/* From a call's arguments to slots and resources: all of them, or none. */
#include "core.h"

typedef struct {
    Executable *executable;
    const Binding *next;
    Matching how;
    PyObject **found; /* NULL, or for `bind_find` */
} Matcher;

uint64_t matches;

static bool is_a(PyObject *object, PyTypeObject *type) { return PyType_IsSubtype(Py_TYPE(object), type); }

/* Subclasses could run Python code, so they take the slow path. bool is one of them. */
static bool read_integer(PyObject *object, Value *value) {
    if (!PyLong_CheckExact(object)) {
        if (!is_a(object, numpy_integer)) return false;
        PyObject *plain = PyNumber_Index(object);
        if (!plain) PyErr_Clear();
        bool read = plain && read_integer(plain, value);
        Py_XDECREF(plain);
        return read;
    }
    int overflow;
    *value = PyLong_AsLongLongAndOverflow(object, &overflow);
    if (overflow <= 0) return !overflow;
    *value = PyLong_AsUnsignedLongLong(object);
    if (!PyErr_Occurred()) return true;
    PyErr_Clear();
    return false;
}

static bool read_real(PyObject *object, Matching how, Value *value) {
    if (PyFloat_CheckExact(object) || is_a(object, numpy_floating)) {
        *value = value_of_double(PyFloat_AsDouble(object));
        return true;
    }
    if (how == STRICT || !read_integer(object, value)) return false;
    *value = value_of_double((double)*value);
    return true;
}

/* The length of a list or tuple, else -1. */
static Py_ssize_t length_of(PyObject *object) {
    return PyTuple_CheckExact(object) || PyList_CheckExact(object) ? Py_SIZE(object) : -1;
}

static PyObject *item_of(PyObject *sequence, Py_ssize_t index) {
    return PyTuple_CheckExact(sequence) ? PyTuple_GetItem(sequence, index) : PyList_GetItem(sequence, index);
}

static bool read_dimensions(PyObject *object, Value *values) {
    Py_ssize_t length = length_of(object);
    values[1] = values[2] = 1;
    if (length < 0) return read_integer(object, values);
    if (length < 1 || length > 3) return false;
    for (Py_ssize_t i = 0; i < length; i++)
        if (!read_integer(item_of(object, i), values + i)) return false;
    return true;
}

/* Not numpy records: they may be in another byte order. */
static bool read_bytes(PyObject *object, Py_ssize_t nbytes, Value *values) {
    Py_buffer view;
    if (!PyBytes_CheckExact(object) && !is_a(object, numpy_number)) return false;
    if (PyObject_GetBuffer(object, &view, PyBUF_SIMPLE) < 0) {
        PyErr_Clear();
        return false;
    }
    bool fits = view.len == nbytes;
    for (Py_ssize_t offset = 0; fits && offset < nbytes; offset += 8) {
        uint64_t chunk = 0;
        memcpy(&chunk, (char *)view.buf + offset, nbytes - offset < 8 ? nbytes - offset : 8);
        *values++ = chunk;
    }
    PyBuffer_Release(&view);
    return fits;
}

/* For values whose comparison runs no Python. Floats go by their bits: 0.0 and -0.0 give different results. */
bool is_equal(PyObject *object, PyObject *expected) {
    if (object == expected) return true;
    if (Py_TYPE(object) != Py_TYPE(expected)) return false;
    if (PyFloat_CheckExact(object))
        return value_of_double(PyFloat_AsDouble(object)) == value_of_double(PyFloat_AsDouble(expected));
    return (PyLong_CheckExact(object) || PyUnicode_CheckExact(object) || PyBytes_CheckExact(object)) &&
           PyObject_RichCompareBool(object, expected, Py_EQ) == 1;
}

/* `pattern` has the type of one element, and then each axis's length: for a dynamic one, the complement of its bound. */
static bool read_lengths(PyObject *type, PyObject *pattern, Value *lengths) {
    if (!PyObject_TypeCheck(type, buffer_type_type) || peek(type, element) != PyTuple_GetItem(pattern, 0)) return false;
    PyObject *shape = peek(type, shape);
    if (Py_SIZE(shape) != Py_SIZE(pattern) - 1) return false;
    for (Py_ssize_t axis = 0; axis < Py_SIZE(shape); axis++) {
        Py_ssize_t length = PyLong_AsSsize_t(PyTuple_GetItem(shape, axis));
        Py_ssize_t wanted = PyLong_AsSsize_t(PyTuple_GetItem(pattern, axis + 1));
        if (wanted < 0 ? length > ~wanted : length != wanted) return false;
        if (wanted < 0) *lengths++ = length;
    }
    return true;
}

/* A buffer's type names its device, and so its context too. */
static inline bool span_fits(const Executable *self, const Binding *binding, const Span *span) {
    if (binding->expected == Py_None) return span->allocation->domain->context == self->context;
    if (span->signature == binding->expected) return true;
    return binding->kind == DYNAMIC && read_lengths(span->signature, binding->expected, self->staged + binding->slot + 1);
}

static inline bool read_span(Executable *self, const Binding *binding, PyObject *object, Matching how) {
    PyTypeObject *type = Py_TYPE(object); /* only hcq itself has bare spans */
    if ((PyObject *)type != binding->type && type != span_type) return false;
    Span *span = (Span *)object;
    Allocation *allocation = span->allocation;
    if (!allocation || (allocation->freed && how != RESTORE) || binding->needs & ~allocation->reach) return false;
    if (!span_fits(self, binding, span)) return false;
    if (allocation->seen == matches) allocation->seen_twice = self->shared = matches;
    if (allocation->captured) self->shared = matches;
    allocation->seen = matches;
    Value *staged = self->staged + binding->slot;
    if (binding->kind == RANGE) staged[1] = span->nbytes;
    staged[0] = span->address;
    self->resources[binding->resource].staged = object;
    return true;
}

static bool match(Matcher *matcher, PyObject *object);

static bool match_items(Matcher *matcher, PyObject *sequence, Py_ssize_t first) {
    Executable *self = matcher->executable;
    PyObject *(*item_at)(PyObject *, Py_ssize_t) = PyList_CheckExact(sequence) ? PyList_GetItem : PyTuple_GetItem;
    const Binding *next = matcher->next;
    for (Py_ssize_t i = first, count = Py_SIZE(sequence); i < count; i++) {
        PyObject *item = item_at(sequence, i);
        if ((next->kind == ADDRESS || next->kind == POINTER) && item != Py_None) { /* spare these the recursion */
            if (!read_span(self, next++, item, matcher->how)) return false;
            continue;
        }
        matcher->next = next;
        if (!match(matcher, item)) return false;
        next = matcher->next;
    }
    matcher->next = next;
    return true;
}

static bool match_dict(Matcher *matcher, PyObject *dict, PyObject *keys) {
    if (PyDict_Size(dict) != Py_SIZE(keys)) return false;
    PyObject *key, *item;
    for (Py_ssize_t position = 0, i = 0; PyDict_Next(dict, &position, &key, &item); i++)
        if (!is_equal(key, PyList_GetItem(keys, i)) || !match(matcher, item)) return false;
    return true;
}

/* Python has seen to it that a `type` keeps its items in a dict, a tuple, its `__dict__` or slots, and nowhere else. */
static bool match_record(Matcher *matcher, const Binding *binding, PyObject *object) {
    PyObject *keys = binding->expected;
    if (PyTuple_CheckExact(object))
        return Py_SIZE(object) == binding->count + 1 && PyTuple_GetItem(object, 0) == keys && match_items(matcher, object, 1);
    if ((PyObject *)Py_TYPE(object) != binding->type) return false;
    if (PyDict_Check(object)) return match_dict(matcher, object, keys);
    if (PyTuple_Check(object)) return Py_SIZE(object) == binding->count && match_items(matcher, object, 0);
    int was_collecting = PyGC_Disable(); /* making a `__dict__` could run a finalizer in the middle of this match */
    bool fits = true, has_slots = binding->kind == SLOTS;
    for (Py_ssize_t i = 0; fits && i < (has_slots ? binding->count : 1); i++) {
        PyObject *found = has_slots ? PyObject_GenericGetAttr(object, PyList_GetItem(keys, i))
                                    : PyObject_GenericGetDict(object, NULL);
        if (!found) PyErr_Clear();
        fits = found && (has_slots ? match(matcher, found) : match_dict(matcher, found, keys));
        Py_XDECREF(found);
    }
    if (was_collecting) PyGC_Enable();
    return fits;
}

static bool match(Matcher *matcher, PyObject *object) {
    Executable *self = matcher->executable;
    const Binding *binding = matcher->next++;
    Value *value = self->staged + binding->slot;
    if (matcher->found) matcher->found[binding - self->binders->bindings] = object;
    bool type_fits = binding->type == Py_None || binding->type == (PyObject *)Py_TYPE(object);
    switch (binding->kind) {
    case ADDRESS:
    case DYNAMIC:
    case RANGE: return read_span(self, binding, object, matcher->how);
    case POINTER:
        if (object != Py_None) return read_span(self, binding, object, matcher->how);
        *value = 0;
        self->resources[binding->resource].staged = Py_None;
        return true;
    case SAME: return object == self->resources[binding->count].staged;
    case INTEGER: return type_fits && read_integer(object, value);
    case REAL: return type_fits && read_real(object, matcher->how, value);
    case DIMENSIONS: return read_dimensions(object, value);
    case CONSTANT: return is_equal(object, binding->expected);
    case IDENTITY: return (Py_ssize_t)object == binding->count;
    case RECORD:
    case SLOTS: return match_record(matcher, binding, object);
    case BYTES:
        if (binding->resource < 0) return read_bytes(object, binding->count, value);
        self->resources[binding->resource].staged = Py_None;
        if (object == Py_None) return *value = 0, true;
        return read_span(self, binding, object, matcher->how) || read_bytes(object, binding->count, value);
    default: return type_fits && length_of(object) == binding->count && match_items(matcher, object, 0);
    }
}

static void skip(Matcher *matcher) {
    const Binding *binding = matcher->next++;
    for (Py_ssize_t i = 0; binding->kind == SEQUENCE && i < binding->count; i++) skip(matcher);
}

/* Stage the first `count` bindings. After a match, either commit or abandon. */
bool bind_match(Executable *self, const Binder *binder, PyObject *const *arguments, Py_ssize_t count, Matching how) {
    Matcher matcher = {self, binder->bindings, how, NULL};
    matches++;
    for (Py_ssize_t i = 0; i < count; i++) {
        if (matcher.next < binder->end && how >= PATCH && arguments[i] == Py_None) {
            skip(&matcher);
        } else if (matcher.next == binder->end || !match(&matcher, arguments[i])) {
            bind_abandon(self, binder);
            return false;
        }
    }
    return true;
}

/* Whether a graph's arguments match; if so, `found` has the object of each of their bindings, only to be compared. */
bool bind_find(Executable *self, PyObject *args, Matching how, PyObject **found) {
    const Binding *first = self->binders->bindings;
    Matcher matcher = {self, first, how, found};
    matches++;
    bool fits = match(&matcher, args);
    for (const Binding *each = first; fits && each < matcher.next; each++)
        if (each->kind == ADDRESS) found[each - first] = self->resources[each->resource].staged;
    bind_abandon(self, self->binders);
    return fits;
}

void bind_abandon(Executable *self, const Binder *binder) {
    for (int i = binder->first_slot; i < binder->end_slot; i++) self->staged[i] = self->values[i];
    for (int i = binder->first_resource; i < binder->end_resource; i++) self->resources[i].staged = NULL;
}

static void move_to_front(Executable *self, Group *group) {
    group->changed = self->clock;
    if (group == self->newest) return;
    if (group->newer) group->newer->older = group->older;
    if (group->older) group->older->newer = group->newer;
    if (self->newest) self->newest->newer = group;
    group->older = self->newest;
    group->newer = NULL;
    self->newest = group;
}

/* Give the slots from `first` to `end` their staged values. */
void slots_commit(Executable *self, unsigned first, unsigned end) {
    const Value *staged = self->staged;
    Value *values = self->values;
    Slot *slots = self->slots;
    Group *groups = self->groups;
    uint64_t now = self->clock;
    for (unsigned i = first; i < end; i++) {
        if (values[i] == staged[i]) continue;
        values[i] = staged[i];
        slots[i].changed = now;
        if (groups[i / GROUP_SLOTS].changed != now) move_to_front(self, &groups[i / GROUP_SLOTS]);
    }
}

/* A kept allocation is left in `dropped`, since its finalizer must not run before the commit is whole. */
void resource_set(Executable *self, Resource *resource, Allocation *allocation, bool keep) {
    Domain *domain = allocation ? allocation->domain : NULL;
    if (domain != resource->domain) {
        Py_XDECREF((PyObject *)resource->domain);
        resource->domain = (Domain *)Py_XNewRef((PyObject *)domain);
        self->resources_changed = true;
    }
    if (keep && allocation != resource->kept) {
        resource->dropped = resource->kept;
        resource->kept = (Allocation *)Py_XNewRef((PyObject *)allocation);
    }
}

/* False for the usual launch, which has other buffers than the last one but the same geometry. */
static bool must_derive(Executable *self, const Binder *binder) {
    if (binder->first_derived == binder->end_slot) return false;
    for (int i = binder->first_slot; i < binder->first_derived; i++)
        if (self->is_operand[i] && self->staged[i] != self->values[i]) return true;
    return !binder->derived;
}

/* With `keep` the buffers stay alive, for submissions yet to come. */
Outcome bind_commit(Executable *self, Binder *binder, bool keep) {
    int end = must_derive(self, binder) ? binder->end_slot : binder->first_derived;
    for (int i = binder->first_derived; i < end; i++) {
        if (evaluate(&self->steps[i], self->staged, &self->staged[i])) continue;
        for (int j = 0; j < 3; j++) self->refused[j] = self->staged[self->steps[i].operands[j]];
        bind_abandon(self, binder);
        return (Outcome){REFUSED, i};
    }
    binder->derived = true;
    slots_commit(self, binder->first_slot, end);
    Resource *each = self->resources + binder->first_resource, *last = self->resources + binder->end_resource;
    for (; each < last; each++) {
        if (each->staged) resource_set(self, each, each->staged == Py_None ? NULL : ((Span *)each->staged)->allocation, keep);
        if (keep) each->staged = NULL;
    }
    for (int i = binder->first_resource; keep && i < binder->end_resource; i++) Py_CLEAR(self->resources[i].dropped);
    return (Outcome){DONE, 0};
}
