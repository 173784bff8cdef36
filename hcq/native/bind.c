/* From a call's arguments to slots and resources: all of them, or none. */
#include "core.h"

typedef struct {
    Executable *executable;
    const Binding *next;
    Matching how;
    PyObject **found; /* NULL, or for `bind_find` */
} Matcher;

uint64_t matches;

/* For numpy's scalars. A user's subclass could run Python in the middle of a match, so it takes the slow path. */
static bool is_a(PyObject *object, PyTypeObject *type) {
    return PyType_IsSubtype(Py_TYPE(object), type) && !(PyType_GetFlags(Py_TYPE(object)) & Py_TPFLAGS_HEAPTYPE);
}

/* Subclasses of int take the slow path too. bool is one of them. */
static bool read_unusual_integer(PyObject *object, Value *value) {
    PyObject *plain = PyLong_CheckExact(object) || is_a(object, numpy_integer) ? PyNumber_Index(object) : NULL;
    int overflow = -1;
    if (plain) *value = PyLong_AsLongLongAndOverflow(plain, &overflow);
    if (overflow > 0) *value = PyLong_AsUnsignedLongLong(plain);
    bool is_read = overflow >= 0 && !PyErr_Occurred();
    PyErr_Clear();
    Py_XDECREF(plain);
    return is_read;
}

static inline bool read_integer(PyObject *object, Value *value) {
    int overflow = 1;
    if (PyLong_CheckExact(object)) *value = PyLong_AsLongLongAndOverflow(object, &overflow);
    return !overflow || read_unusual_integer(object, value);
}

static inline bool set_integer(Executable *self, int slot, PyObject *object) {
    Value value;
    if (!read_integer(object, &value)) return false;
    slot_set(self, slot, value);
    return true;
}

static bool set_real(Executable *self, int slot, PyObject *object, Matching how) {
    bool is_float = PyFloat_CheckExact(object) || is_a(object, numpy_floating);
    Value integer;
    if (!is_float && (how == STRICT || !read_integer(object, &integer))) return false;
    slot_set(self, slot, value_of_double(is_float ? PyFloat_AsDouble(object) : (double)integer));
    return true;
}

/* The length of a list or tuple, else -1. */
static Py_ssize_t length_of(PyObject *object) {
    return PyTuple_CheckExact(object) || PyList_CheckExact(object) ? Py_SIZE(object) : -1;
}

static PyObject *item_of(PyObject *sequence, Py_ssize_t index) {
    return PyTuple_CheckExact(sequence) ? PyTuple_GetItem(sequence, index) : PyList_GetItem(sequence, index);
}

static inline bool set_dimensions(Executable *self, int slot, PyObject *object) {
    Py_ssize_t length = length_of(object);
    if (!length || length > 3 || !set_integer(self, slot, length < 0 ? object : item_of(object, 0))) return false;
    for (int axis = 1; axis < 3; axis++)
        if (axis >= length) slot_set(self, slot + axis, 1);
        else if (!set_integer(self, slot + axis, item_of(object, axis))) return false;
    return true;
}

/* Not numpy records: they may be in another byte order. */
static bool set_bytes(Executable *self, int slot, PyObject *object, Py_ssize_t nbytes) {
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
        slot_set(self, slot++, chunk);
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
static bool set_lengths(Executable *self, int slot, PyObject *type, PyObject *pattern) {
    if (!PyObject_TypeCheck(type, buffer_type_type) || peek(type, element) != PyTuple_GetItem(pattern, 0)) return false;
    PyObject *shape = peek(type, shape);
    if (Py_SIZE(shape) != Py_SIZE(pattern) - 1) return false;
    for (Py_ssize_t axis = 0; axis < Py_SIZE(shape); axis++) {
        Py_ssize_t length = PyLong_AsSsize_t(PyTuple_GetItem(shape, axis));
        Py_ssize_t wanted = PyLong_AsSsize_t(PyTuple_GetItem(pattern, axis + 1));
        if (wanted < 0 ? length > ~wanted : length != wanted) return false;
        if (wanted < 0) slot_set(self, slot++, length);
    }
    return true;
}

/* A buffer's type names its device, and so its context too. */
static inline bool span_fits(Executable *self, const Binding *binding, const Span *span) {
    if (binding->expected == Py_None) return span->allocation->domain->context == self->context;
    if (span->signature == binding->expected) return true;
    return binding->kind == DYNAMIC && set_lengths(self, binding->slot + 1, span->signature, binding->expected);
}

static inline bool set_span(Executable *self, const Binding *binding, PyObject *object, Matching how) {
    PyTypeObject *type = Py_TYPE(object); /* only hcq itself has bare spans */
    if ((PyObject *)type != binding->type && type != span_type) return false;
    Span *span = (Span *)object;
    Allocation *allocation = span->allocation;
    if (!allocation || (allocation->freed && how != RESTORE) || binding->needs & ~allocation->reach) return false;
    if (!span_fits(self, binding, span)) return false;
    if (allocation->seen == matches) allocation->seen_twice = self->shared = matches;
    if (allocation->captured) self->shared = matches;
    allocation->seen = matches;
    slot_set(self, binding->slot, span->address);
    if (binding->kind == RANGE) slot_set(self, binding->slot + 1, span->nbytes);
    self->resources[binding->resource].staged = object;
    return true;
}

static bool match(Matcher *matcher, PyObject *object);

/* Spares the usual item the recursion. */
static inline bool match_item(Matcher *matcher, PyObject *item) {
    const Binding *next = matcher->next;
    if ((next->kind != ADDRESS && next->kind != POINTER) || item == Py_None) return match(matcher, item);
    matcher->next++;
    return set_span(matcher->executable, next, item, matcher->how);
}

static bool match_items(Matcher *matcher, PyObject *sequence, Py_ssize_t first) {
    PyObject *(*item_at)(PyObject *, Py_ssize_t) = PyList_CheckExact(sequence) ? PyList_GetItem : PyTuple_GetItem;
    for (Py_ssize_t i = first, count = Py_SIZE(sequence); i < count; i++)
        if (!match_item(matcher, item_at(sequence, i))) return false;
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
    int slot = binding->slot;
    if (matcher->found) matcher->found[binding - self->binders->bindings] = object;
    bool type_fits = binding->type == Py_None || binding->type == (PyObject *)Py_TYPE(object);
    switch (binding->kind) {
    case ADDRESS:
    case DYNAMIC:
    case RANGE: return set_span(self, binding, object, matcher->how);
    case POINTER:
        if (object != Py_None) return set_span(self, binding, object, matcher->how);
        slot_set(self, slot, 0);
        self->resources[binding->resource].staged = Py_None;
        return true;
    case SAME: return object == self->resources[binding->count].staged;
    case INTEGER: return type_fits && set_integer(self, slot, object);
    case REAL: return type_fits && set_real(self, slot, object, matcher->how);
    case DIMENSIONS: return set_dimensions(self, slot, object);
    case CONSTANT: return is_equal(object, binding->expected);
    case IDENTITY: return (Py_ssize_t)object == binding->count;
    case RECORD:
    case SLOTS: return match_record(matcher, binding, object);
    case BYTES:
        if (binding->resource < 0) return set_bytes(self, slot, object, binding->count);
        self->resources[binding->resource].staged = Py_None;
        if (object == Py_None) return slot_set(self, slot, 0), true;
        return set_span(self, binding, object, matcher->how) || set_bytes(self, slot, object, binding->count);
    default: return type_fits && length_of(object) == binding->count && match_items(matcher, object, 0);
    }
}

static void skip(Matcher *matcher) {
    const Binding *binding = matcher->next++;
    for (Py_ssize_t i = 0; binding->kind == SEQUENCE && i < binding->count; i++) skip(matcher);
}

/* Set the slots of the first `count` bindings. After a match, either commit or abandon. */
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

/* For a kernel's executable, which binds a grid, a block, the shared bytes and a sequence. `configuration` is a tuple of
 * the first two or three. */
bool bind_match_launch(Executable *self, PyObject *configuration, Arguments args) {
    const Binding *grid = self->binders->bindings, *block = grid + 1, *shared = grid + 2, *sequence = grid + 3;
    Matcher matcher = {self, sequence + 1, LENIENT, NULL};
    matches++;
    bool fits = sequence->count == args.count && set_dimensions(self, grid->slot, PyTuple_GetItem(configuration, 0)) &&
                set_dimensions(self, block->slot, PyTuple_GetItem(configuration, 1));
    if (Py_SIZE(configuration) == 2) slot_set(self, shared->slot, 0);
    else fits = fits && set_integer(self, shared->slot, PyTuple_GetItem(configuration, 2));
    for (Py_ssize_t i = 0; fits && i < args.count; i++) fits = match_item(&matcher, args.items[i]);
    if (!fits) bind_abandon(self, self->binders);
    return fits;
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
    while (self->end_change > self->changes) {
        const Change *change = --self->end_change;
        self->values[change->slot] = change->before;
    }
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

void slots_commit(Executable *self) {
    Slot *slots = self->slots;
    uint64_t now = self->clock;
    for (const Change *change = self->changes, *end = self->end_change; change < end; change++) {
        Group *group = &self->groups[change->slot / GROUP_SLOTS];
        group->suspects |= 1u << change->slot % GROUP_SLOTS;
        slots[change->slot].changed = now;
        if (group->changed != now) move_to_front(self, group);
    }
    self->end_change = self->changes;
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
    for (const Change *change = self->changes; change < self->end_change; change++)
        if (self->is_operand[change->slot]) return true;
    return !binder->derived;
}

static Outcome derive(Executable *self, const Binder *binder) {
    for (int i = binder->first_derived; i < binder->end_slot; i++) {
        Value value = self->values[i];
        if (!evaluate(&self->steps[i], self->values, &value)) {
            for (int j = 0; j < 3; j++) self->refused[j] = self->values[self->steps[i].operands[j]];
            bind_abandon(self, binder);
            return (Outcome){REFUSED, i};
        }
        slot_set(self, i, value);
    }
    return (Outcome){DONE, 0};
}

/* With `keep` the buffers stay alive, for submissions yet to come. */
Outcome bind_commit(Executable *self, Binder *binder, bool keep) {
    Outcome outcome = must_derive(self, binder) ? derive(self, binder) : (Outcome){DONE, 0};
    if (outcome.status != DONE) return outcome;
    binder->derived = true;
    slots_commit(self);
    Resource *each = self->resources + binder->first_resource, *last = self->resources + binder->end_resource;
    for (; each < last; each++) {
        if (each->staged) resource_set(self, each, each->staged == Py_None ? NULL : ((Span *)each->staged)->allocation, keep);
        if (keep) each->staged = NULL;
    }
    for (int i = binder->first_resource; keep && i < binder->end_resource; i++) Py_CLEAR(self->resources[i].dropped);
    return outcome;
}
