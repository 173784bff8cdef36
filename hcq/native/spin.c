/* The start of a wait: watch a word, without the GIL, for as long as a sleep would be too coarse. */
#include "core.h"

#include <time.h>

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static bool reached(const volatile uint32_t *word, uint32_t value) { return __atomic_load_n(word, __ATOMIC_ACQUIRE) >= value; }

/* The caller keeps the word mapped. A backlog moves only under the GIL, so it leaves the wait to Python. */
static bool spin(Context *context, const volatile uint32_t *word, uint32_t value, double deadline) {
    if (reached(word, value)) return true;
    for (int i = 0; i < context->nrings; i++)
        if (context->rings[i]->backlog) return false;
    if (now() >= deadline) return false;
    Py_BEGIN_ALLOW_THREADS
    while (!reached(word, value) && now() < deadline) continue;
    Py_END_ALLOW_THREADS
    return reached(word, value);
}

PyObject *context_spin_for_signal(Context *self, PyObject *args) {
    const volatile uint32_t *word;
    uint32_t value;
    double seconds;
    if (!PyArg_ParseTuple(args, "KId", &word, &value, &seconds)) return NULL;
    return PyBool_FromLong(self->mapped && spin(self, word, value, now() + seconds));
}

PyObject *context_spin_for_tickets(Context *self, PyObject *args) {
    PyObject *tickets;
    double seconds;
    if (!PyArg_ParseTuple(args, "O!d", &PyList_Type, &tickets, &seconds)) return NULL;
    double deadline = now() + seconds;
    for (Py_ssize_t i = 0; i < PyList_Size(tickets); i++) {
        int index;
        uint64_t ticket;
        if (!PyArg_ParseTuple(PyList_GetItem(tickets, i), "iK", &index, &ticket)) return NULL;
        if (index < 0 || index >= self->nrings) return PyErr_Format(PyExc_IndexError, "no such ring");
        Ring *ring = self->rings[index];
        if (!self->mapped) Py_RETURN_FALSE;
        if (!ring_passed(ring, ticket) && !spin(self, timeline_slot(ring, ticket), ticket, deadline)) Py_RETURN_FALSE;
    }
    Py_RETURN_TRUE;
}
