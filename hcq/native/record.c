/* A launch during a capture, if Python has checked one of the same kernel, device and sizes before. The new node is
 * that one's, with other arguments. hcq/graph/tracing/tracer.py has the rest. */
#include "core.h"

/* As `Tracer.remember` leaves it. */
enum { NODE, GIVEN, MODES, CONTEXT, REACH, CHECK };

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
    Py_XDECREF(self->nodes);
    Py_XDECREF(self->closure);
    Py_XDECREF(self->precedents);
    Py_XDECREF(self->ordinary);
    Py_XDECREF(self->base);
    free_object(self);
}

PyType_Spec recorder_spec = {
    "hcq.native.core.Recorder", sizeof(Recorder), 0, Py_TPFLAGS_DEFAULT,
    (PyType_Slot[]){{Py_tp_init, recorder_init}, {Py_tp_dealloc, recorder_dealloc},
                    {Py_tp_members, (PyMemberDef[]){{"base", T_OBJECT, offsetof(Recorder, base), 0, NULL}, {0}}}, {0}},
};

/* Whether every caller is known to be neither a finalizer nor a signal handler. */
static bool is_called_by_function(const Recorder *self) {
    PyObject *frame = Py_XNewRef((PyObject *)PyEval_GetFrame());
    while (frame && frame != self->base && frame != Py_None) {
        PyObject *code = (PyObject *)PyFrame_GetCode((PyFrameObject *)frame), *id = PyLong_FromVoidPtr(code);
        PyObject *caller = id && PyDict_GetItem(self->ordinary, id) ? PyObject_GetAttr(frame, names.f_back) : NULL;
        Py_XDECREF(id);
        Py_DECREF(code);
        Py_DECREF(frame);
        frame = caller;
    }
    Py_XDECREF(frame);
    return frame && frame == self->base && !is_collecting;
}

static PyObject *device_of(PyObject *args) {
    for (Py_ssize_t i = 0; i < Py_SIZE(args); i++) {
        Buffer *buffer = (Buffer *)PyTuple_GetItem(args, i);
        if (!PyObject_TypeCheck((PyObject *)buffer, buffer_type)) continue;
        if (buffer->span.allocation) return buffer->span.allocation->device_id;
        return peek(peek(peek(buffer->view, names.device), names._agent), names.device_id);
    }
    return NULL;
}

/* Its view, if the buffer is alive, contiguous, of this capture, and known to be within the GPU's reach. */
static PyObject *take_buffer(Recorder *self, Buffer *buffer, const Context *context, uint64_t reach) {
    PyObject *root = buffer->span.allocation ? (PyObject *)buffer->span.allocation : peek(buffer->view, names.root);
    if (!root) return NULL;
    if (PyObject_TypeCheck(root, allocation_type)) {
        const Allocation *allocation = (Allocation *)root;
        if (allocation->freed || allocation->domain->context != context || reach & ~allocation->reach) return NULL;
    } else if (peek(root, names.freed) != Py_False || reach & ~PyLong_AsUnsignedLongLongMask(peek(root, names.reach))) {
        return NULL;
    }
    if (!buffer->span.allocation)
        return buffer->capture == self->capture && peek(buffer->view, names.strides) == Py_None ? Py_NewRef(buffer->view) : NULL;
    PyObject *id = PyLong_FromVoidPtr(buffer);
    bool is_held = id && PyDict_SetItem(self->closure, id, (PyObject *)buffer) == 0;
    Py_XDECREF(id);
    return is_held ? buffer_get_view(buffer, NULL) : NULL;
}

static PyObject *take_arguments(Recorder *self, PyObject *precedent, PyObject *args) {
    PyObject *given = PyTuple_GetItem(precedent, GIVEN), *check = PyTuple_GetItem(precedent, CHECK);
    PyObject *earlier = peek(PyTuple_GetItem(precedent, NODE), names.arguments);
    const Context *context = (Context *)PyTuple_GetItem(precedent, CONTEXT);
    const char *modes = PyBytes_AsString(PyTuple_GetItem(precedent, MODES));
    uint64_t reach = PyLong_AsUnsignedLongLongMask(PyTuple_GetItem(precedent, REACH));
    PyObject *arguments = Py_SIZE(args) == Py_SIZE(given) && context->usable ? PyTuple_New(Py_SIZE(earlier)) : NULL;
    for (Py_ssize_t i = 0; arguments && i < Py_SIZE(earlier); i++) {
        PyObject *value = i < Py_SIZE(args) ? PyTuple_GetItem(args, i) : NULL, *argument = NULL;
        if (!value || is_equal(value, PyTuple_GetItem(given, i))) argument = Py_NewRef(PyTuple_GetItem(earlier, i));
        else if (PyObject_TypeCheck(value, buffer_type)) argument = modes[i] ? take_buffer(self, (Buffer *)value, context, reach) : NULL;
        else if (check != Py_None) argument = PyObject_CallFunction(check, "nO", i, value);
        if (argument) PyTuple_SetItem(arguments, i, argument);
        else Py_CLEAR(arguments);
    }
    return arguments;
}

static PyObject *copy_node(PyObject *earlier, PyObject *arguments) {
    PyObject *fields[] = {names.device, names.program, names.config, names.pointees, names.is_empty};
    PyObject *node = PyType_GenericAlloc(Py_TYPE(earlier), 0);
    if (node && PyObject_SetAttr(node, names.arguments, arguments) < 0) Py_CLEAR(node);
    for (size_t i = 0; node && i < sizeof fields / sizeof *fields; i++)
        if (PyObject_SetAttr(node, fields[i], peek(earlier, fields[i])) < 0) Py_CLEAR(node);
    return node;
}

/* 1 if it is recorded, 0 if it is left to Python, and -1 for an exception. */
int record_launch(Recorder *self, PyObject *executables, PyObject *device_id, PyObject *configuration, PyObject *args) {
    if (!is_plain_key(configuration) || !is_called_by_function(self) || (!device_id && !(device_id = device_of(args))))
        return PyErr_Occurred() ? -1 : 0;
    PyObject *kernel = PyLong_FromVoidPtr(executables), *key = kernel ? PyTuple_Pack(3, kernel, device_id, configuration) : NULL;
    PyObject *precedent = key ? Py_XNewRef(PyDict_GetItem(self->precedents, key)) : NULL;
    PyObject *arguments = precedent ? take_arguments(self, precedent, args) : NULL;
    PyObject *node = arguments ? copy_node(PyTuple_GetItem(precedent, NODE), arguments) : NULL;
    bool is_recorded = node && PyList_Append(self->nodes, node) == 0;
    Py_XDECREF(node);
    Py_XDECREF(arguments);
    Py_XDECREF(precedent);
    Py_XDECREF(key);
    Py_XDECREF(kernel);
    return is_recorded ? 1 : PyErr_Occurred() ? -1 : 0;
}
