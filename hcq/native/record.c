/* A launch during a capture, if Python has checked one of the same kernel, device and sizes before. The new node is
 * that one's, with other arguments. A copy has its buffers checked here too. hcq/graph/tracing/tracer.py has the rest. */
#include "core.h"

static int recorder_init(Recorder *self, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    PyObject *capture, *nodes, *closure, *precedents, *ordinary;
    if (!PyArg_ParseTuple(args, "OO!O!O!O!", &capture, &PyList_Type, &nodes, &PyList_Type, &closure, &PyDict_Type, &precedents,
                          &PyDict_Type, &ordinary))
        return -1;
    self->capture = capture;
    self->nodes = Py_NewRef(nodes);
    self->closure = Py_NewRef(closure);
    self->precedents = Py_NewRef(precedents);
    self->ordinary = Py_NewRef(ordinary);
    return 0;
}

static void replace_precedent(Precedent *place, Precedent next) {
    Precedent last = *place;
    *place = next;
    Py_XDECREF(last.key);
    Py_XDECREF(last.entry);
}

static void recorder_dealloc(Recorder *self) {
    for (int i = 0; i < 64; i++) replace_precedent(&self->at_hand[i], (Precedent){0});
    Py_XDECREF(self->nodes);
    Py_XDECREF(self->closure);
    Py_XDECREF(self->precedents);
    Py_XDECREF(self->ordinary);
    Py_XDECREF(self->context);
    Py_XDECREF(self->base);
    free_object(self);
}

static int hash_of(const void *object) { return hash_address(object, 6); }

static const void **recent_place(Recorder *self, const void *object) { return &self->recent[hash_of(object)]; }

static bool is_ordinary(Recorder *self, PyObject *code) {
    if (*recent_place(self, code) == code) return true;
    PyObject *id = PyLong_FromVoidPtr(code);
    bool is_known = id && PyDict_GetItem(self->ordinary, id);
    Py_XDECREF(id);
    if (is_known) *recent_place(self, code) = code;
    return is_known;
}

static bool hold(Recorder *self, Buffer *buffer) {
    if (*recent_place(self, buffer) == buffer) return true;
    bool is_held = PyList_Append(self->closure, (PyObject *)buffer) == 0;
    if (is_held) *recent_place(self, buffer) = buffer;
    return is_held;
}

/* The limited API has only the attribute, and to look that up costs more than to get it. */
static PyObject *caller_of(PyObject *frame) {
    static const PyGetSetDef *f_back;
    if (!f_back)
        for (f_back = PyType_GetSlot(Py_TYPE(frame), Py_tp_getset); strcmp(f_back->name, "f_back");) f_back++;
    return f_back->get(frame, f_back->closure);
}

/* Whether its devices are usable, and every caller is known to be neither a finalizer nor a signal handler. */
static bool can_record(Recorder *self) {
    if (!self->context || !((Context *)self->context)->usable) return false;
    PyObject *frame = Py_XNewRef((PyObject *)PyEval_GetFrame());
    while (frame && frame != self->base && frame != Py_None) {
        PyObject *code = (PyObject *)PyFrame_GetCode((PyFrameObject *)frame);
        PyObject *caller = is_ordinary(self, code) ? caller_of(frame) : NULL;
        Py_DECREF(code);
        Py_DECREF(frame);
        frame = caller;
    }
    Py_XDECREF(frame);
    return frame && frame == self->base && !is_collecting;
}

static PyObject *device_of(Arguments args) {
    for (Py_ssize_t i = 0; i < args.count; i++) {
        Buffer *buffer = (Buffer *)args.items[i];
        if (!is_buffer((PyObject *)buffer)) continue;
        if (buffer->span.allocation) return buffer->span.allocation->device_id;
        return peek(peek(peek(buffer->view, device), _agent), device_id);
    }
    return NULL;
}

/* Its view, if the buffer is alive, contiguous, of this capture, and known to be within the GPU's reach. */
static PyObject *take_buffer(Recorder *self, Buffer *buffer, uint64_t reach) {
    PyObject *root = buffer->span.allocation ? (PyObject *)buffer->span.allocation : peek(buffer->view, root);
    if (!root) return NULL;
    const Allocation *allocation = buffer->span.allocation ? buffer->span.allocation : as_allocation(root);
    if (allocation) {
        if (allocation->freed || (PyObject *)allocation->domain->context != self->context || reach & ~allocation->reach) return NULL;
    } else if (peek(root, freed) != Py_False || reach & ~PyLong_AsUnsignedLongLongMask(peek(root, reach))) {
        return NULL;
    }
    if (!buffer->span.allocation)
        return buffer->capture == self->capture && peek(buffer->view, strides) == Py_None ? Py_NewRef(buffer->view) : NULL;
    return hold(self, buffer) ? buffer_get_view(buffer, NULL) : NULL;
}

static PyObject *take_arguments(Recorder *self, const Precedent *precedent, Arguments args) {
    PyObject *earlier = peek(precedent->node, arguments);
    PyObject *arguments = args.count == Py_SIZE(precedent->given) ? PyTuple_New(Py_SIZE(earlier)) : NULL;
    for (Py_ssize_t i = 0; arguments && i < Py_SIZE(earlier); i++) {
        PyObject *value = i < args.count ? args.items[i] : NULL, *argument = NULL;
        if (value && is_buffer(value)) argument = precedent->modes[i] ? take_buffer(self, (Buffer *)value, precedent->reach) : NULL;
        else if (!value || is_equal(value, PyTuple_GetItem(precedent->given, i))) argument = Py_NewRef(PyTuple_GetItem(earlier, i));
        else if (precedent->check != Py_None) argument = PyObject_CallFunction(precedent->check, "nO", i, value);
        if (argument) PyTuple_SetItem(arguments, i, argument);
        else Py_CLEAR(arguments);
    }
    return arguments;
}

/* A node's fields are the `__slots__` of its class. */
static PyObject *copy_node(PyObject *earlier, PyObject *arguments) {
    PyObject *node = PyType_GenericAlloc(Py_TYPE(earlier), 0);
    static Field replaced;
    if (node && !read_field(earlier, "arguments", &replaced)) Py_CLEAR(node);
    for (const PyMemberDef *field = PyType_GetSlot(Py_TYPE(earlier), Py_tp_members); node && field->name; field++) {
        PyObject *value = field->offset == replaced.offset ? arguments : *(PyObject **)((char *)earlier + field->offset);
        *(PyObject **)((char *)node + field->offset) = Py_XNewRef(value);
    }
    return node;
}

/* repeat_launch(launch, columns, places, nodes) sets each of those nodes to the launch with one row as its arguments. */
PyObject *record_repeat_launch(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *launch, *columns, *places, *nodes;
    if (!PyArg_ParseTuple(args, "O!O!O!O!", launch_type, &launch, &PyList_Type, &columns, &PyList_Type, &places, &PyList_Type, &nodes))
        return NULL;
    for (Py_ssize_t row = 0; row < Py_SIZE(places); row++) {
        Py_ssize_t place = PyLong_AsSsize_t(PyList_GetItem(places, row));
        PyObject *arguments = place == -1 && PyErr_Occurred() ? NULL : PyTuple_New(Py_SIZE(columns));
        for (Py_ssize_t i = 0; arguments && i < Py_SIZE(columns); i++) {
            PyObject *argument = PyList_GetItem(PyList_GetItem(columns, i), row);
            if (argument) PyTuple_SetItem(arguments, i, Py_NewRef(argument));
            else Py_CLEAR(arguments);
        }
        PyObject *node = arguments ? copy_node(launch, arguments) : NULL;
        Py_XDECREF(arguments);
        if (!node || PyList_SetItem(nodes, place, node) < 0) return NULL;
    }
    Py_RETURN_NONE;
}

/* `known` is a plain key. */
static bool is_same_key(PyObject *key, PyObject *known) {
    if (key == known || !PyTuple_CheckExact(key)) return is_equal(key, known);
    bool is_same = PyTuple_CheckExact(known) && Py_SIZE(key) == Py_SIZE(known);
    for (Py_ssize_t i = 0; is_same && i < Py_SIZE(key); i++) is_same = is_same_key(PyTuple_GetItem(key, i), PyTuple_GetItem(known, i));
    return is_same;
}

/* Whether `last` now has it. That is tried first, since to make and hash a key takes as long as all else. */
static bool find_precedent(Recorder *self, Precedent *last, PyObject *executables, PyObject *device_id, PyObject *configuration) {
    if (last->key && last->executables == executables && last->device_id == device_id && is_same_key(configuration, last->configuration))
        return true;
    PyObject *key = is_plain_key(configuration) ? Py_BuildValue("NOO", PyLong_FromVoidPtr(executables), device_id, configuration) : NULL;
    Precedent found = {key, key ? Py_XNewRef(PyDict_GetItem(self->precedents, key)) : NULL, executables, device_id, configuration};
    Py_ssize_t count; /* the entry is as `Tracer.remember` leaves it */
    bool is_found = found.entry && PyArg_ParseTuple(found.entry, "OOy#KO", &found.node, &found.given, &found.modes, &count, &found.reach, &found.check);
    if (is_found) replace_precedent(last, found);
    else replace_precedent(&found, (Precedent){0});
    return is_found;
}

/* 1 if it is recorded, 0 if it is left to Python, and -1 for an exception. */
int record_launch(Recorder *self, PyObject *executables, PyObject *device_id, PyObject *configuration, Arguments args) {
    if (!can_record(self) || (!device_id && !(device_id = device_of(args)))) return PyErr_Occurred() ? -1 : 0;
    Precedent *last = &self->at_hand[hash_of((char *)executables + (uintptr_t)device_id)], precedent = {0};
    if (find_precedent(self, last, executables, device_id, configuration)) precedent = *last;
    Py_XINCREF(precedent.entry); /* its check runs Python, which may launch */
    PyObject *arguments = precedent.entry ? take_arguments(self, &precedent, args) : NULL;
    PyObject *node = arguments ? copy_node(precedent.node, arguments) : NULL;
    bool is_recorded = node && PyList_Append(self->nodes, node) == 0;
    if (!is_recorded) Py_CLEAR(last->key); /* Python may leave another */
    Py_XDECREF(node);
    Py_XDECREF(arguments);
    Py_XDECREF(precedent.entry);
    return is_recorded ? 1 : PyErr_Occurred() ? -1 : 0;
}

/* take(*buffers) */
static PyObject *recorder_take(Recorder *self, PyObject *const *buffers, Py_ssize_t count) {
    PyObject *views = can_record(self) ? PyTuple_New(count) : NULL;
    for (Py_ssize_t i = 0; views && i < count; i++) {
        PyObject *view = is_buffer(buffers[i]) ? take_buffer(self, (Buffer *)buffers[i], 0) : NULL;
        if (view) PyTuple_SetItem(views, i, view);
        else Py_CLEAR(views);
    }
    return views || PyErr_Occurred() ? views : Py_NewRef(Py_None);
}

PyType_Spec recorder_spec = {
    "hcq.native.core.Recorder", sizeof(Recorder), 0, Py_TPFLAGS_DEFAULT,
    (PyType_Slot[]){
        {Py_tp_init, recorder_init},
        {Py_tp_dealloc, recorder_dealloc},
        {Py_tp_methods, (PyMethodDef[]){{"take", (PyCFunction)(void (*)(void))recorder_take, METH_FASTCALL, NULL}, {0}}},
        {Py_tp_members, (PyMemberDef[]){{"base", T_OBJECT, offsetof(Recorder, base), 0, NULL},
                                        {"context", T_OBJECT, offsetof(Recorder, context), 0, NULL}, {0}}},
        {0},
    },
};
