/* The mock's doorbell: it logs each store, for the scheduler to read when it next runs. */
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>

#define EXPORT __attribute__((visibility("default")))

typedef struct {
    uint64_t address, value;
} Store;

/* doorbells.py reads the first two fields in place. */
typedef struct {
    uint64_t logged, taken;
    uint64_t first, capacity; /* stores[0] is store number `first` */
    Store *stores;
    atomic_flag busy;
} Log;

static void lock(Log *log) {
    while (atomic_flag_test_and_set_explicit(&log->busy, memory_order_acquire)) sched_yield();
}

static void unlock(Log *log) { atomic_flag_clear_explicit(&log->busy, memory_order_release); }

EXPORT Log *hcq_doorbell_new(void) { return calloc(1, sizeof(Log)); }

EXPORT void hcq_doorbell_free(Log *log) {
    free(log->stores);
    free(log);
}

/* The log stays small: a host that submits without ever waiting soon finds its rings full. */
EXPORT void hcq_doorbell_store(void *context, void *doorbell, uint64_t value, int nbytes) {
    Log *log = context;
    lock(log);
    if (log->logged - log->first == log->capacity) {
        log->capacity = 2 * log->capacity + 64;
        log->stores = realloc(log->stores, log->capacity * sizeof(Store));
        if (!log->stores) abort(); /* a store cannot fail, and a lost one would be a silent hang */
    }
    /* An address has 56 bits at most, which leaves room for the width. */
    log->stores[log->logged++ - log->first] = (Store){(uintptr_t)doorbell << 8 | (uint8_t)nbytes, value};
    unlock(log);
}

/* Move the oldest stores to `out`, and return how many. */
EXPORT int hcq_doorbell_take(Log *log, Store *out, int most) {
    int count = 0;
    lock(log);
    while (count < most && log->taken < log->logged) out[count++] = log->stores[log->taken++ - log->first];
    if (log->taken == log->logged) log->first = log->taken;
    unlock(log);
    return count;
}
