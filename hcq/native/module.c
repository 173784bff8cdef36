/* The module `hcq.native.core`. core.pyi describes it for Python. */
#include "core.h"

#define DEFINE_TYPE(name) PyTypeObject *name##_type;
TYPES(DEFINE_TYPE)
PyTypeObject *buffer_type, *numpy_integer, *numpy_floating, *numpy_number, *numpy_dtype, *launch_type, *view_type;
int diversions, profiles;
_Thread_local Recorder *recorder;
_Thread_local bool is_collecting;
struct Names names;

void *allocate_array(size_t count, size_t size) {
    void *array = calloc(count + 1, size);
    return array ? array : PyErr_NoMemory();
}

void free_object(void *object) {
    PyTypeObject *type = Py_TYPE((PyObject *)object);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(object);
    Py_DECREF(type);
}

PyObject *release_arrays(Py_buffer *arrays, int count, PyObject *result) {
    while (count--) PyBuffer_Release(&arrays[count]);
    return result;
}

PyObject *look_up_field(PyObject *object, const char *name, Field *field) {
    if (!field->name && !(field->name = PyUnicode_InternFromString(name))) return NULL;
    if (Py_TYPE(object) != field->class) {
        const PyMemberDef *member = PyType_GetSlot(Py_TYPE(object), Py_tp_members);
        while (member && member->name && strcmp(member->name, name)) member++;
        field->offset = member && member->name && member->type == T_OBJECT_EX ? member->offset : 0;
        Py_XDECREF((PyObject *)field->class);
        field->class = (PyTypeObject *)Py_NewRef((PyObject *)Py_TYPE(object)); /* so that no other gets its address */
    }
    PyObject *value = PyObject_GetAttr(object, field->name);
    Py_XDECREF(value);
    return value;
}

bool derives(PyTypeObject *class, PyTypeObject *base, PyTypeObject **last) {
    if (!PyType_IsSubtype(class, base)) return false;
    PyObject *earlier = (PyObject *)*last;
    *last = (PyTypeObject *)Py_NewRef((PyObject *)class);
    Py_XDECREF(earlier);
    return true;
}

static PyObject *introduce(PyObject *Py_UNUSED(module), PyObject *args) {
    if (!PyArg_ParseTuple(args, "O!O!", &PyType_Type, &launch_type, &PyType_Type, &view_type)) return NULL;
    Py_INCREF((PyObject *)launch_type);
    Py_INCREF((PyObject *)view_type);
    Py_RETURN_NONE;
}

static PyObject *view(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long long address;
    Py_ssize_t nbytes;
    if (!PyArg_ParseTuple(args, "Kn", &address, &nbytes)) return NULL;
    return PyMemoryView_FromMemory((char *)address, nbytes, PyBUF_WRITE);
}

static PyObject *address_of(PyObject *Py_UNUSED(module), PyObject *object) {
    Py_buffer buffer;
    if (PyObject_GetBuffer(object, &buffer, PyBUF_SIMPLE) < 0) return NULL;
    PyObject *address = PyLong_FromVoidPtr(buffer.buf);
    PyBuffer_Release(&buffer);
    return address;
}

/* The evaluator's own conversions, so that a constant and a slot round alike. */
static PyObject *float_bits(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *name;
    double number;
    if (!PyArg_ParseTuple(args, "Ud", &name, &number)) return NULL;
    Step step = {op_by_name(name), {0}};
    Value value = value_of_double(number);
    if (step.op < 0) return NULL;
    evaluate(&step, &value, &value);
    return PyLong_FromUnsignedLongLong((uint64_t)value);
}

static PyObject *fence(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
#if defined(__aarch64__)
    __asm__ volatile("dmb osh" ::: "memory"); /* C's fence does not reach devices */
#else
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
#endif
    Py_RETURN_NONE;
}

static PyObject *divert(PyObject *Py_UNUSED(module), PyObject *next) {
    if (next != Py_None && Py_TYPE(next) != recorder_type) return PyErr_Format(PyExc_TypeError, "not a Recorder");
    PyObject *last = (PyObject *)recorder;
    recorder = next == Py_None ? NULL : (Recorder *)Py_NewRef(next);
    diversions += !!recorder - !!last;
    Py_XDECREF(last);
    Py_RETURN_NONE;
}

static PyObject *divert_all_threads(PyObject *Py_UNUSED(module), PyObject *on) {
    diversions += (on == Py_True) - profiles;
    profiles = on == Py_True;
    Py_RETURN_NONE;
}

/* For gc.callbacks. In Python it would swallow a Ctrl-C. */
static PyObject *note_collection(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *phase, *details;
    if (!PyArg_ParseTuple(args, "UO", &phase, &details)) return NULL;
    is_collecting = PyUnicode_CompareWithASCIIString(phase, "start") == 0;
    Py_RETURN_NONE;
}

static PyObject *in_collection(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    return PyBool_FromLong(is_collecting);
}

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "hcq.native.core",
    .m_size = -1,
    .m_methods = (PyMethodDef[]){{"view", view, METH_VARARGS, NULL}, {"address_of", address_of, METH_O, NULL},
                                 {"repeat_launch", record_repeat_launch, METH_VARARGS, NULL},
                                 {"introduce", introduce, METH_VARARGS, NULL},
                                 {"find_kinds", columns_find_kinds, METH_O, NULL}, {"pick", columns_pick, METH_VARARGS, NULL},
                                 {"list_uses", columns_list_uses, METH_VARARGS, NULL},
                                 {"describe_views", columns_describe_views, METH_O, NULL},
                                 {"find_ring_masks", columns_find_ring_masks, METH_VARARGS, NULL},
                                 {"find_cells", columns_find_cells, METH_VARARGS, NULL},
                                 {"sort_addresses", columns_sort_addresses, METH_O, NULL},
                                 {"raise_levels", pass_raise_levels, METH_VARARGS, NULL},
                                 {"find_conflicts", pass_find_conflicts, METH_VARARGS, NULL},
                                 {"synchronize", pass_synchronize, METH_VARARGS, NULL},
                                 {"float_bits", float_bits, METH_VARARGS, NULL}, {"fence", fence, METH_NOARGS, NULL},
                                 {"divert", divert, METH_O, NULL},
                                 {"divert_all_threads", divert_all_threads, METH_O, NULL},
                                 {"note_collection", note_collection, METH_VARARGS, NULL},
                                 {"in_collection", in_collection, METH_NOARGS, NULL},
                                 {"intercept", intercept, METH_VARARGS, NULL},
                                 {"trace_other_threads", trace_other_threads, METH_VARARGS, NULL},
                                 {"begin_muting", begin_muting, METH_VARARGS, NULL},
                                 {"filter_tracing", filter_tracing, METH_NOARGS, NULL},
                                 {"end_muting", end_muting, METH_NOARGS, NULL},
                                 {"is_plain_key", module_is_plain_key, METH_O, NULL}, {0}},
};

static bool add_type(PyObject *module, PyType_Spec *spec, PyTypeObject *base, PyTypeObject **type) {
    *type = (PyTypeObject *)PyType_FromSpecWithBases(spec, (PyObject *)base);
    return *type && PyModule_AddType(module, *type) == 0;
}

static bool find_type(PyObject *module, const char *name, PyTypeObject **type) {
    return (*type = (PyTypeObject *)PyObject_GetAttrString(module, name));
}

#define AND_ADD_TYPE(name) &&add_type(module, &name##_spec, NULL, &name##_type)
#define AND_INTERN(name) &&(names.name = PyUnicode_InternFromString(#name))
#define AND_ADD_CONSTANT(name) &&PyModule_AddIntConstant(module, #name, name) == 0

PyMODINIT_FUNC PyInit_core(void) {
    PyObject *numpy = PyImport_ImportModule("numpy");
    PyObject *module = numpy ? PyModule_Create(&definition) : NULL;
    bool ready = module && find_type(numpy, "integer", &numpy_integer) && find_type(numpy, "floating", &numpy_floating) &&
                 find_type(numpy, "number", &numpy_number) && find_type(numpy, "dtype", &numpy_dtype)
                 TYPES(AND_ADD_TYPE) && add_type(module, &buffer_spec, span_type, &buffer_type) NAMES(AND_INTERN) &&
                 PyModule_AddIntConstant(module, "STORE_DOORBELL", (long)store_doorbell) == 0
                 AND_ADD_CONSTANT(BIN_BLOCKS) STATUSES(AND_ADD_CONSTANT) BINDING_KINDS(AND_ADD_CONSTANT) ORDERS(AND_ADD_CONSTANT)
                 PART_KINDS(AND_ADD_CONSTANT);
    Py_XDECREF(numpy);
    if (!ready) Py_CLEAR(module);
    return module;
}
