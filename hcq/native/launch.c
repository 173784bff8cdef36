/* `kernel[grid, block](*args)`. Whatever is not the plain case goes to the kernel's Python method `_launch`. */
#include "core.h"

typedef struct {
    PyObject_HEAD
    PyObject *executables; /* a dict, by device */
    PyObject *device_id;        /* the device, if it does not follow from the arguments */
} Kernel;

typedef struct {
    PyObject_HEAD
    Vectorcall call;
    Kernel *kernel;
    PyObject *configuration;
} Launcher;

static Launcher *spare; /* one is made and dropped for each launch */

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

static Executable *executable_for(Kernel *kernel, Arguments args) {
    PyObject *device_id = kernel->device_id;
    for (Py_ssize_t i = 0; !device_id && i < args.count; i++) {
        if (!is_buffer(args.items[i])) continue;
        if (!((Span *)args.items[i])->allocation) return NULL;
        device_id = ((Span *)args.items[i])->allocation->device_id;
    }
    return device_id && kernel->executables ? (Executable *)PyDict_GetItemWithError(kernel->executables, device_id) : NULL;
}

static PyObject *launch_in_python(Launcher *self, PyObject *args, PyObject *keywords) {
    return PyObject_CallMethodObjArgs((PyObject *)self->kernel, names._launch, self->configuration, args, keywords ? keywords : Py_None, NULL);
}

/* 1 if it has run or is recorded, 0 if that takes Python, and -1 for an exception. */
static int try_launch(Kernel *kernel, PyObject *configuration, Arguments args) {
    if (!PyTuple_CheckExact(configuration) || (Py_SIZE(configuration) != 2 && Py_SIZE(configuration) != 3)) return 0;
    if (is_diverted()) return recorder ? record_launch(recorder, kernel->executables, kernel->device_id, configuration, args) : 0;
    Executable *executable = executable_for(kernel, args);
    return executable && bind_match_launch(executable, configuration, args) ? executable_try_matched(executable) : 0;
}

static PyObject *launcher_call(PyObject *launcher, PyObject *const *items, size_t count_and_flag, PyObject *keyword_names) {
    Launcher *self = (Launcher *)launcher;
    Arguments args = {items, count_and_flag & PY_SSIZE_T_MAX};
    int is_done = keyword_names ? 0 : try_launch(self->kernel, self->configuration, args);
    if (is_done) return is_done < 0 ? NULL : Py_NewRef(Py_None);

    PyObject *tuple = PyTuple_New(args.count), *keywords = keyword_names ? PyDict_New() : Py_NewRef(Py_None);
    bool is_packed = tuple && keywords;
    for (Py_ssize_t i = 0; is_packed && i < args.count; i++) PyTuple_SetItem(tuple, i, Py_NewRef(items[i]));
    for (Py_ssize_t i = 0; is_packed && keyword_names && i < Py_SIZE(keyword_names); i++)
        is_packed = PyDict_SetItem(keywords, PyTuple_GetItem(keyword_names, i), items[args.count + i]) == 0;
    PyObject *result = is_packed ? launch_in_python(self, tuple, keywords) : NULL;
    Py_XDECREF(tuple);
    Py_XDECREF(keywords);
    return result;
}

static PyObject *kernel_subscript(PyObject *self, PyObject *configuration) {
    Launcher *launcher = spare ? spare : PyObject_Malloc(sizeof *launcher);
    if (!launcher) return PyErr_NoMemory();
    spare = NULL;
    launcher->call = launcher_call;
    launcher->kernel = (Kernel *)Py_NewRef(self);
    launcher->configuration = Py_NewRef(configuration);
    return PyObject_Init((PyObject *)launcher, launcher_type);
}

static void launcher_dealloc(Launcher *self) {
    Py_DECREF(self->kernel);
    Py_DECREF(self->configuration);
    Py_DECREF(launcher_type);
    if (spare) PyObject_Free(self);
    else spare = self;
}

static PyObject *launcher_subscript(Launcher *self, PyObject *Py_UNUSED(key)) { /* for its error */
    return PyObject_CallMethod((PyObject *)self->kernel, "_launch", "O()O", Py_None, Py_None);
}

PyType_Spec kernel_spec = {
    "hcq.native.core.Kernel", sizeof(Kernel), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    (PyType_Slot[]){{Py_tp_init, kernel_init}, {Py_tp_dealloc, kernel_dealloc}, {Py_mp_subscript, kernel_subscript}, {0}},
};

PyType_Spec launcher_spec = {
    "hcq.native.core.Launcher", sizeof(Launcher), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION | HAVE_VECTORCALL,
    (PyType_Slot[]){{Py_tp_call, launch_in_python}, {Py_mp_subscript, launcher_subscript}, {Py_tp_dealloc, launcher_dealloc},
                    {Py_tp_members, (PyMemberDef[]){{"__vectorcalloffset__", T_PYSSIZET, offsetof(Launcher, call), READONLY, NULL}, {0}}},
                    {0}},
};
