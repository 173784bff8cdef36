/* The start of a wait: watch a word for as long as a sleep would be too coarse. */
#include "core.h"

#include <math.h>
#include <time.h>

/* For so long it keeps the GIL, which a busy thread would give back only after milliseconds. */
static const double SELFISH_SECONDS = 100e-6;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static bool watch(const volatile uint32_t *word, uint32_t value, double deadline) {
    while (__atomic_load_n(word, __ATOMIC_ACQUIRE) < value)
        if (now() >= deadline) return false;
    return true;
}

/* The caller keeps the word mapped. A backlog moves only under the GIL, so it leaves the wait to Python. */
static bool spin(Context *context, const volatile uint32_t *word, uint32_t value, double deadline) {
    for (int i = 0; i < context->nrings; i++)
        if (context->rings[i]->backlog) return false;
    double selfish_until = fmin(deadline, now() + SELFISH_SECONDS);
    bool reached = watch(word, value, selfish_until);
    if (!reached && selfish_until < deadline) {
        Py_BEGIN_ALLOW_THREADS
        reached = watch(word, value, deadline);
        Py_END_ALLOW_THREADS
    }
    return reached;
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
        if (ring_passed(ring, ticket)) continue;
        if (!spin(self, timeline_slot(ring, ticket), timeline_value(ticket), deadline)) Py_RETURN_FALSE;
    }
    Py_RETURN_TRUE;
}
