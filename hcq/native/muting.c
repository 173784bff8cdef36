/* Python 3.11 runs all code at half its speed while a trace function is set, as one is during a capture. This frame
 * evaluator (PEP 523) suspends tracing in hcq's own frames, and a filter spares the trace function those that have no
 * `is`. Without them a capture is only slower. And 3.11 has no call that sets the trace functions of other threads.
 *
 * What it needs is not in the limited API, so it is looked up by name, and only in that one version. */
#include "core.h"
#include <dlfcn.h>

enum { CODE_WORD = 4 };                           /* `f_code` in `_PyInterpreterFrame` */
enum { TRACER_WORD = 9, TRACE_OBJECT_WORD = 11 }; /* `c_tracefunc` and `c_traceobj` in `PyThreadState` */
enum { CALL_EVENT = 0, IS_OP = 117 };
enum { KNOWN_BITS = 8 };

typedef enum { API, OWN, QUIET, ASKING } CodeKind;

typedef struct {
    PyObject *code;
    CodeKind kind;
} KnownCode;

typedef int (*Tracer)(PyObject *function, PyFrameObject *frame, int event, PyObject *argument);
typedef PyObject *(*Evaluator)(PyThreadState *thread, PyObject **frame, int is_throwing);

static Evaluator evaluate_plainly, (*get_evaluator)(PyInterpreterState *);
static void (*set_evaluator)(PyInterpreterState *, Evaluator), (*mute)(PyThreadState *), (*unmute)(PyThreadState *);
static PyObject *own_folder, *api_folder;
static Tracer adapter; /* through which Python calls a function that `sys.settrace` was given */
static KnownCode known[1 << KNOWN_BITS];
static int all_captures;
static _Thread_local int captures;
static _Thread_local bool is_muted;

static CodeKind classify(PyObject *code) {
    PyObject *file = peek(code, co_filename);
    if (is_in_folder(file, own_folder)) return is_in_folder(file, api_folder) ? API : OWN;
    PyObject *instructions = PyObject_GetAttrString(code, "co_code");
    if (!instructions) return PyErr_Clear(), ASKING;
    const char *opcode = PyBytes_AsString(instructions), *end = opcode + Py_SIZE(instructions);
    while (opcode < end && *opcode != IS_OP) opcode += 2;
    Py_DECREF(instructions);
    return opcode < end ? ASKING : QUIET;
}

/* A place is given only once during a capture: to drop code could run a finalizer between two frames. */
static CodeKind kind_of(PyObject *code) {
    KnownCode *place = &known[hash_address(code, KNOWN_BITS)];
    if (!place->code) *place = (KnownCode){Py_NewRef(code), classify(code)};
    return place->code == code ? place->kind : classify(code);
}

static int trace_filtering(PyObject *function, PyFrameObject *frame, int event, PyObject *argument) {
    if (event == CALL_EVENT && captures) {
        PyObject *code = (PyObject *)PyFrame_GetCode(frame);
        Py_DECREF(code);
        if (kind_of(code) == QUIET) return 0;
    }
    return adapter(function, frame, event, argument);
}

static void set_muted(PyThreadState *thread, bool wanted) {
    if (wanted != is_muted) (wanted ? mute : unmute)(thread);
    is_muted = wanted;
}

static PyObject *evaluate_muting(PyThreadState *thread, PyObject **frame, int is_throwing);

/* Another tool's evaluator stays. */
static void install(bool wanted) {
    PyInterpreterState *interpreter = PyInterpreterState_Get();
    Evaluator present = get_evaluator(interpreter);
    if (present == evaluate_plainly || present == evaluate_muting)
        set_evaluator(interpreter, wanted ? evaluate_muting : evaluate_plainly);
}

/* Any evaluator makes calls dearer, so it leaves while the API runs, which takes no functions of the user's. */
static PyObject *evaluate_muting(PyThreadState *thread, PyObject **frame, int is_throwing) {
    if (!captures) return evaluate_plainly(thread, frame, is_throwing);
    CodeKind kind = kind_of(frame[CODE_WORD]);
    bool was_muted = is_muted, leaves = captures == all_captures && kind == API;
    set_muted(thread, kind <= OWN);
    if (leaves) install(false);
    PyObject *result = evaluate_plainly(thread, frame, is_throwing);
    if (leaves) install(true);
    set_muted(thread, was_muted);
    return result;
}

static bool find_functions(void) {
    return Py_Version >> 16 == 0x030B && (evaluate_plainly = dlsym(RTLD_DEFAULT, "_PyEval_EvalFrameDefault")) &&
           (get_evaluator = dlsym(RTLD_DEFAULT, "_PyInterpreterState_GetEvalFrameFunc")) &&
           (set_evaluator = dlsym(RTLD_DEFAULT, "_PyInterpreterState_SetEvalFrameFunc")) &&
           (mute = dlsym(RTLD_DEFAULT, "PyThreadState_EnterTracing")) &&
           (unmute = dlsym(RTLD_DEFAULT, "PyThreadState_LeaveTracing"));
}

/* begin_muting(hcq's folder, that of its API), for this thread. It may be nested. */
PyObject *begin_muting(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *own, *api;
    if (!PyArg_ParseTuple(args, "UU", &own, &api)) return NULL;
    if (!own_folder) {
        if (!find_functions()) Py_RETURN_NONE;
        own_folder = Py_NewRef(own);
        api_folder = Py_NewRef(api);
    }
    captures++;
    all_captures++;
    install(true);
    Py_RETURN_NONE;
}

/* After `begin_muting` and `sys.settrace`. The next call of that ends it. */
PyObject *filter_tracing(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    Tracer *tracer = (Tracer *)PyThreadState_Get() + TRACER_WORD;
    if (captures && *tracer && *tracer != trace_filtering) {
        adapter = *tracer;
        *tracer = trace_filtering;
    }
    Py_RETURN_NONE;
}

PyObject *end_muting(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    if (captures) {
        captures--;
        install(--all_captures);
    }
    for (KnownCode *each = known; !all_captures && each < known + (1 << KNOWN_BITS); each++) Py_CLEAR(each->code);
    Py_RETURN_NONE;
}

/* trace_other_threads(function, wanted): set it in those that have no trace function, or remove it. To set it, this thread
 * must have one from `sys.settrace`, whose adapter the others borrow. */
PyObject *trace_other_threads(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *function;
    int wanted;
    if (!PyArg_ParseTuple(args, "Op", &function, &wanted)) return NULL;
    PyThreadState *(*first)(PyInterpreterState *) = dlsym(RTLD_DEFAULT, "PyInterpreterState_ThreadHead");
    PyThreadState *(*next)(PyThreadState *) = dlsym(RTLD_DEFAULT, "PyThreadState_Next"), *own = PyThreadState_Get();
    int (*set_trace)(PyThreadState *, void *tracer, PyObject *) = dlsym(RTLD_DEFAULT, "_PyEval_SetTrace");
    if (Py_Version >> 16 != 0x030B || !first || !next || !set_trace) Py_RETURN_NONE;
    void *tracer = wanted ? ((void **)own)[TRACER_WORD] : NULL;
    for (PyThreadState *thread = first(PyInterpreterState_Get()); thread; thread = next(thread)) {
        void **words = (void **)thread;
        bool is_due = wanted ? !words[TRACER_WORD] : words[TRACE_OBJECT_WORD] == function;
        if (is_due && set_trace(thread, tracer, wanted ? function : NULL) < 0) return NULL;
    }
    Py_RETURN_NONE;
}
