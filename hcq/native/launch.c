/* `kernel[grid, block](*args)`. Whatever is not the plain case goes to the kernel's Python method `_launch`. */
#include "core.h"

typedef struct {
    PyObject_HEAD
    PyObject *executables; /* a dict, by device */
    PyObject *device_id;        /* the device, if it does not follow from the arguments */
} Kernel;

typedef struct {
    PyObject_HEAD
    Kernel *kernel;
    PyObject *configuration;
} Launcher;

static int kernel_init(Kernel *self, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    PyObject *executables, *device_id;
    if (!PyArg_ParseTuple(args, "O!O", &PyDict_Type, &executables, &device_id)) return -1;
    self->executables = Py_NewRef(executables);
    self->device_id = device_id == Py_None ? NULL : Py_NewRef(device_id);
    return 0;
}

static void kernel_dealloc(Kernel *self) {
    Py_XDECREF(self->executables);
    Py_XDECREF(self->device_id);
    free_object(self);
}

static PyObject *kernel_subscript(PyObject *self, PyObject *configuration) {
    Launcher *launcher = PyObject_New(Launcher, launcher_type);
    if (!launcher) return NULL;
    launcher->kernel = (Kernel *)Py_NewRef(self);
    launcher->configuration = Py_NewRef(configuration);
    return (PyObject *)launcher;
}

static void launcher_dealloc(Launcher *self) {
    Py_DECREF(self->kernel);
    Py_DECREF(self->configuration);
    free_object(self);
}

static Executable *executable_for(Kernel *kernel, PyObject *args) {
    PyObject *device_id = kernel->device_id;
    for (Py_ssize_t i = 0; !device_id && i < Py_SIZE(args); i++) {
        PyObject *argument = PyTuple_GetItem(args, i);
        if (!PyType_IsSubtype(Py_TYPE(argument), span_type)) continue;
        if (!((Span *)argument)->allocation) return NULL;
        device_id = ((Span *)argument)->allocation->device_id;
    }
    return device_id && kernel->executables ? (Executable *)PyDict_GetItem(kernel->executables, device_id) : NULL;
}

static PyObject *launcher_call(Launcher *self, PyObject *args, PyObject *kwargs) {
    PyObject *configuration = self->configuration;
    Py_ssize_t length = PyTuple_CheckExact(configuration) ? Py_SIZE(configuration) : 0;
    bool is_plain = !kwargs && (length == 2 || length == 3);
    Executable *executable;
    if (is_plain && diversions && recorder) {
        int is_recorded = record_launch(recorder, self->kernel->executables, self->kernel->device_id, configuration, args);
        if (is_recorded) return is_recorded < 0 ? NULL : Py_NewRef(Py_None);
    } else if (is_plain && (executable = executable_for(self->kernel, args))) {
        PyObject *zero = PyLong_FromLong(0);
        PyObject *arguments[] = {PyTuple_GetItem(configuration, 0), PyTuple_GetItem(configuration, 1),
                                 length == 3 ? PyTuple_GetItem(configuration, 2) : zero, args};
        int has_run = executable_try(executable, arguments, 4);
        Py_DECREF(zero);
        if (has_run) return has_run < 0 ? NULL : Py_NewRef(Py_None);
    }
    return PyObject_CallMethodObjArgs((PyObject *)self->kernel, names._launch, configuration, args, kwargs ? kwargs : Py_None, NULL);
}

static PyObject *launcher_subscript(Launcher *self, PyObject *Py_UNUSED(key)) { /* for its error */
    return PyObject_CallMethod((PyObject *)self->kernel, "_launch", "O()O", Py_None, Py_None);
}

PyType_Spec kernel_spec = {
    "hcq.native.core.Kernel", sizeof(Kernel), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    (PyType_Slot[]){{Py_tp_init, kernel_init}, {Py_tp_dealloc, kernel_dealloc}, {Py_mp_subscript, kernel_subscript}, {0}},
};

PyType_Spec launcher_spec = {
    "hcq.native.core.Launcher", sizeof(Launcher), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    (PyType_Slot[]){{Py_tp_call, launcher_call}, {Py_mp_subscript, launcher_subscript},
                    {Py_tp_dealloc, launcher_dealloc}, {0}},
};
