/* During a capture, calls of `id`, `type`, `operator.is_` and `operator.is_not` go to a handler. The functions themselves
 * are changed, so it makes no difference by which name, or through which `map` or `partial`, a call arrives.
 *
 * The limited API does not reach these fields. Python comes here only in a version whose layout it knows. */
#include "core.h"

enum { VECTORCALL_OFFSET_WORD = 7, METHOD_WORD = 2 }; /* in `PyTypeObject`, and in `PyCFunctionObject` */
enum { ID, TYPE, IS, IS_NOT, FUNCTIONS };

static PyObject *functions[FUNCTIONS], *handler, *own_folder;
static Vectorcall call_plainly[FUNCTIONS];

/* By its globals, since to ask for a frame would make an object of it. */
static bool is_called_by_hcq(void) {
    PyObject *globals = PyEval_GetGlobals(), *file = globals ? PyDict_GetItem(globals, names.__file__) : NULL;
    return !globals || (file && PyUnicode_Check(file) && is_in_folder(file, own_folder));
}

static PyObject *call_handler(PyObject *function, PyObject *const *args, size_t count_and_flag, PyObject *keywords) {
    int which = ID;
    while (functions[which] != function) which++;
    Py_ssize_t count = count_and_flag & PY_SSIZE_T_MAX;
    bool is_question = !keywords && count == (which < IS ? 1 : 2);
    if (is_question && which == TYPE) is_question = !PyType_CheckExact((PyObject *)Py_TYPE(args[0])); /* as a stand-in's is not */
    if (!is_question || is_called_by_hcq()) return call_plainly[which](function, args, count_and_flag, keywords);
    return PyObject_CallFunctionObjArgs(handler, function, args[0], count == 2 ? args[1] : NULL, NULL);
}

static void set_intercepted(int which, bool wanted) {
    PyObject *function = functions[which];
    Vectorcall *entry = (Vectorcall *)((char *)function + ((Py_ssize_t *)Py_TYPE(function))[VECTORCALL_OFFSET_WORD]);
    if (!call_plainly[which]) call_plainly[which] = *entry;
    *entry = wanted ? call_handler : call_plainly[which];
    if (which == TYPE) return;
    /* Specialized instructions pass over the entry, but only for the exact flags. This one means nothing to a function. */
    PyMethodDef *method = ((PyMethodDef **)function)[METHOD_WORD];
    method->ml_flags = wanted ? method->ml_flags | METH_COEXIST : method->ml_flags & ~METH_COEXIST;
}

static bool find_functions(void) {
    PyObject *builtins = PyImport_ImportModule("builtins"), *operator = builtins ? PyImport_ImportModule("_operator") : NULL;
    functions[TYPE] = (PyObject *)&PyType_Type;
    bool are_found = operator && (functions[ID] = PyObject_GetAttrString(builtins, "id")) &&
                     (functions[IS] = PyObject_GetAttrString(operator, "is_")) &&
                     (functions[IS_NOT] = PyObject_GetAttrString(operator, "is_not"));
    Py_XDECREF(builtins);
    Py_XDECREF(operator);
    return are_found;
}

/* intercept(handler, hcq's folder, answerers): in all threads, unless that set is empty. */
PyObject *intercept(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *given, *folder, *answerers;
    if (!PyArg_ParseTuple(args, "OUO!", &given, &folder, &PySet_Type, &answerers)) return NULL;
    if (!handler) {
        if (!find_functions()) return NULL;
        handler = Py_NewRef(given);
        own_folder = Py_NewRef(folder);
    }
    for (int which = 0; which < FUNCTIONS; which++)
        if (which == TYPE || PyCFunction_Check(functions[which])) set_intercepted(which, PySet_Size(answerers) > 0);
    Py_RETURN_NONE;
}
