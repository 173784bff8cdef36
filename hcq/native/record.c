/* A launch during a capture, if Python has checked one of the same kernel, device and sizes before. The new node is
 * that one's, with other arguments. A copy has its buffers checked here too. hcq/graph/tracing/tracer.py has the rest. */
#include "core.h"

/* As `Tracer.remember` leaves it. */
enum { NODE, GIVEN, MODES, REACH, CHECK };

static int recorder_init(Recorder *self, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    PyObject *capture, *nodes, *closure, *precedents, *ordinary;
    if (!PyArg_ParseTuple(args, "OO!O!O!O!", &capture, &PyList_Type, &nodes, &PyDict_Type, &closure, &PyDict_Type, &precedents,
                          &PyDict_Type, &ordinary))
        return -1;
    self->capture = capture;
    self->nodes = Py_NewRef(nodes);
    self->closure = Py_NewRef(closure);
    self->precedents = Py_NewRef(precedents);
    self->ordinary = Py_NewRef(ordinary);
    return 0;
}

static void recorder_dealloc(Recorder *self) {
    for (int i = 0; i < 2 * 64; i++) Py_XDECREF(self->at_hand[i / 2][i % 2]);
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
    PyObject *id = PyLong_FromVoidPtr(buffer);
    bool is_held = id && PyDict_SetItem(self->closure, id, (PyObject *)buffer) == 0;
    Py_XDECREF(id);
    if (is_held) *recent_place(self, buffer) = buffer;
    return is_held;
}

/* Whether its devices are usable, and every caller is known to be neither a finalizer nor a signal handler. */
static bool can_record(Recorder *self) {
    if (!self->context || !((Context *)self->context)->usable) return false;
    PyObject *frame = Py_XNewRef((PyObject *)PyEval_GetFrame());
    while (frame && frame != self->base && frame != Py_None) {
        PyObject *code = (PyObject *)PyFrame_GetCode((PyFrameObject *)frame);
        PyObject *caller = is_ordinary(self, code) ? PyObject_GetAttr(frame, names.f_back) : NULL;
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

static PyObject *take_arguments(Recorder *self, PyObject *precedent, Arguments args) {
    PyObject *given = PyTuple_GetItem(precedent, GIVEN), *check = PyTuple_GetItem(precedent, CHECK);
    PyObject *earlier = peek(PyTuple_GetItem(precedent, NODE), arguments);
    const char *modes = PyBytes_AsString(PyTuple_GetItem(precedent, MODES));
    uint64_t reach = PyLong_AsUnsignedLongLongMask(PyTuple_GetItem(precedent, REACH));
    PyObject *arguments = args.count == Py_SIZE(given) ? PyTuple_New(Py_SIZE(earlier)) : NULL;
    for (Py_ssize_t i = 0; arguments && i < Py_SIZE(earlier); i++) {
        PyObject *value = i < args.count ? args.items[i] : NULL, *argument = NULL;
        if (value && is_buffer(value)) argument = modes[i] ? take_buffer(self, (Buffer *)value, reach) : NULL;
        else if (!value || is_equal(value, PyTuple_GetItem(given, i))) argument = Py_NewRef(PyTuple_GetItem(earlier, i));
        else if (check != Py_None) argument = PyObject_CallFunction(check, "nO", i, value);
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

/* with_arguments(launch, arguments) */
PyObject *record_with_arguments(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    return count == 2 ? copy_node(args[0], args[1]) : PyErr_Format(PyExc_TypeError, "expected a launch and its arguments");
}

/* Borrowed, or NULL. `last` is tried first, since to make and hash a key takes as long as all else. */
static PyObject *find_precedent(Recorder *self, PyObject **last, PyObject *executables, PyObject *device_id, PyObject *configuration) {
    if (last[0] && PyLong_AsVoidPtr(PyTuple_GetItem(last[0], 0)) == executables && PyTuple_GetItem(last[0], 1) == device_id &&
        PyObject_RichCompareBool(PyTuple_GetItem(last[0], 2), configuration, Py_EQ) == 1)
        return last[1];
    PyObject *key = Py_BuildValue("NOO", PyLong_FromVoidPtr(executables), device_id, configuration);
    PyObject *precedent = key ? Py_XNewRef(PyDict_GetItem(self->precedents, key)) : NULL, *dropped[] = {key, NULL};
    if (precedent) {
        memcpy(dropped, last, sizeof dropped);
        memcpy(last, (PyObject *[]){key, precedent}, sizeof dropped);
    }
    Py_XDECREF(dropped[0]);
    Py_XDECREF(dropped[1]);
    return precedent;
}

/* 1 if it is recorded, 0 if it is left to Python, and -1 for an exception. */
int record_launch(Recorder *self, PyObject *executables, PyObject *device_id, PyObject *configuration, Arguments args) {
    if (!is_plain_key(configuration) || !can_record(self) || (!device_id && !(device_id = device_of(args))))
        return PyErr_Occurred() ? -1 : 0;
    PyObject **last = self->at_hand[hash_of((char *)executables + (uintptr_t)device_id)];
    PyObject *precedent = Py_XNewRef(find_precedent(self, last, executables, device_id, configuration));
    PyObject *arguments = precedent ? take_arguments(self, precedent, args) : NULL;
    PyObject *node = arguments ? copy_node(PyTuple_GetItem(precedent, NODE), arguments) : NULL;
    bool is_recorded = node && PyList_Append(self->nodes, node) == 0;
    if (!is_recorded) Py_CLEAR(last[0]); /* Python may leave another */
    Py_XDECREF(node);
    Py_XDECREF(arguments);
    Py_XDECREF(precedent);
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
