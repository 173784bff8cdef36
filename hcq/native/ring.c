/* Writing submissions into a ring, and knowing when their space is free again. */
#include "core.h"

/* Each run of 2^31 tickets has its own timeline slot, so waits on the last stay true. */
enum { TIMELINE_SLOTS = 128, TIMELINE_STRIDE = 16 };
enum { TEMPLATE_DATA_WORDS = 16 };

volatile uint32_t *timeline_slot(Ring *ring, uint64_t ticket) {
    return (volatile uint32_t *)(ring->timeline + (ticket >> TIMELINE_BITS) % TIMELINE_SLOTS * TIMELINE_STRIDE);
}

void store_doorbell(void *Py_UNUSED(context), void *doorbell, uint64_t value, int nbytes) {
    if (nbytes == 8) *(volatile uint64_t *)doorbell = value;
    else *(volatile uint32_t *)doorbell = (uint32_t)value;
    store_fence(); /* or a write-combined doorbell would linger in the CPU */
}

uint64_t ring_completed(Ring *ring) {
    while (ring->completed < ring->submitted) {
        uint64_t next = ring->completed + 1;
        uint32_t reached = __atomic_load_n(timeline_slot(ring, next), __ATOMIC_ACQUIRE);
        if (reached) ring->completed = next - timeline_value(next) + reached;
        if (reached != timeline_value(UINT64_MAX)) break;
    }
    return ring->completed;
}

static uint64_t free_words_by_read_pointer(Ring *ring) {
    if (ring->skipped) /* as in HIP, the slot that was read last is left alone */
        return ring->nwords - (ring->head.words - PACKET_WORDS * *ring->read_pointer) - PACKET_WORDS;
    uint64_t unread = (ring->head.words - (*ring->read_pointer >> ring->pointer_shift)) & (ring->nwords - 1);
    return ring->nwords - 1 - unread; /* a full ring would look empty */
}

static bool has_room(Ring *ring, Position wanted) {
    Position tail = ring->submissions[ring->completed % MAX_PENDING].end;
    if (ring->submitted - ring->completed >= MAX_PENDING - 2) return false;
    if (ring->head.arena + wanted.arena - tail.arena > ring->arena_bytes) return false;
    if (!ring->entries) return wanted.words <= free_words_by_read_pointer(ring);
    return ring->head.words + wanted.words - tail.words <= ring->nwords &&
           ring->head.entries + wanted.entries - tail.entries < ring->nentries;
}

/* Whether the commands can be submitted now. One that no ring could hold needs a backlog of `*backlog_words`. */
Status ring_admit(const CommandBuffer *commands, uint64_t data_bytes, size_t *backlog_words) {
    Ring *ring = commands->ring;
    if (ring->backlog) return FULL;
    uint64_t body = commands->called ? commands->npieces * ring->call.nwords
                                     : commands->cuts[commands->npieces] - commands->cuts[0];
    uint64_t words = commands->nwaits * ring->wait.nwords + ring->begin.nwords + body + ring->finish.nwords;
    uint64_t skipped =
        !commands->called && commands->longest_piece > TEMPLATE_WORDS ? commands->longest_piece : TEMPLATE_WORDS;
    /* Three entries more: before the calls, after them, and at the ring's end. */
    Position wanted = {words + skipped + ring->alignment, (commands->called ? commands->npieces : 0) + 3,
                       2 * (data_bytes + -data_bytes % IMAGE_ALIGNMENT)};
    *backlog_words = 0;
    if (!ring->entries && wanted.words > ring->nwords / 2) {
        *backlog_words = words + commands->nwaits + commands->npieces + 2;
        wanted.words = 0;
    }
    if (ring->skipped) /* only its templates have data; one more share is for the arena's end */
        wanted.arena += (commands->nwaits + 3) * 4 * TEMPLATE_DATA_WORDS + IMAGE_ALIGNMENT;
    if (has_room(ring, wanted)) return DONE;
    ring_completed(ring);
    return has_room(ring, wanted) ? DONE : FULL;
}

char *ring_take_arena(Ring *ring, uint64_t nbytes, uint64_t alignment) {
    ring->head.arena += -ring->head.arena & (alignment - 1);
    uint64_t offset = ring->head.arena & (ring->arena_bytes - 1);
    if (offset + nbytes > ring->arena_bytes) {
        ring->head.arena += ring->arena_bytes - offset;
        offset = 0;
    }
    ring->head.arena += nbytes;
    return ring->arena + offset;
}

static void add_entry(Ring *ring, const uint32_t *words, uint64_t nwords) {
    if (nwords) ring->entries[ring->head.entries++ & (ring->nentries - 1)] = (uintptr_t)words | nwords << ring->length_shift;
}

static void end_segment(Ring *ring) {
    add_entry(ring, ring->words + (ring->segment & (ring->nwords - 1)), ring->head.words - ring->segment);
    ring->segment = ring->head.words;
}

/* Never past the ring's end. */
static void pad(Ring *ring, uint64_t nwords) {
    uint32_t *word = ring->words + (ring->head.words & (ring->nwords - 1)), nop = ring->nop;
    ring->head.words += nwords;
    while (nwords--) *word++ = nop;
}

static uint64_t words_to_end(Ring *ring) { return -ring->head.words & (ring->nwords - 1); }

static void write_piece(Ring *ring, const uint32_t *words, uint64_t nwords) {
    if (ring->skipped) {
        packets_write(ring, words, nwords);
        return;
    }
    if (nwords > words_to_end(ring)) {
        if (ring->entries) {
            end_segment(ring);
            ring->segment = ring->head.words += words_to_end(ring);
        } else {
            pad(ring, words_to_end(ring));
        }
    }
    memcpy(ring->words + (ring->head.words & (ring->nwords - 1)), words, 4 * nwords);
    ring->head.words += nwords;
}

static void put(Ring *ring, const uint32_t *words, uint64_t nwords) {
    if (!ring->backlog) {
        write_piece(ring, words, nwords);
        return;
    }
    ring->backlog[ring->backlog_end] = nwords;
    memcpy(ring->backlog + ring->backlog_end + 1, words, 4 * nwords);
    ring->backlog_end += 1 + nwords;
}

static void put_template(Ring *ring, Template *template, const volatile void *address, uint64_t operand) {
    char *data = template->data_words ? ring_take_arena(ring, 4 * TEMPLATE_DATA_WORDS, 4 * TEMPLATE_DATA_WORDS) : NULL;
    const uint64_t values[] = {(uintptr_t)data, (uintptr_t)address, operand};
    for (uint32_t i = 0; i < template->nsites; i++) site_apply(&template->sites[i], template->words, values[template->slots[i]]);
    if (data) memcpy(data, template->words, 4 * TEMPLATE_DATA_WORDS);
    put(ring, template->words + template->data_words, template->nwords);
}

static void put_body(const CommandBuffer *commands, const uint32_t *image) {
    Ring *ring = commands->ring;
    uint32_t total = commands->cuts[commands->npieces] - commands->cuts[0];
    if (commands->packet_sources && !ring->backlog) {
        packets_stream(commands, image);
        return;
    }
    if (!commands->called && !ring->backlog && total <= words_to_end(ring)) {
        write_piece(ring, image + commands->cuts[0], total);
        return;
    }
    for (uint32_t i = 0; i < commands->npieces; i++) {
        const uint32_t *piece = image + commands->cuts[i];
        uint32_t nwords = commands->cuts[i + 1] - commands->cuts[i];
        if (commands->shared && commands->shared[i].nwords) {
            piece = (const uint32_t *)(uintptr_t)commands->shared[i].address;
            nwords = commands->shared[i].nwords;
        }
        if (!commands->called) {
            put(ring, piece, nwords);
        } else if (ring->entries) {
            end_segment(ring);
            add_entry(ring, piece, nwords);
        } else {
            put_template(ring, &ring->call, piece, nwords);
        }
    }
}

/* Firmware also polls the write pointer, so it too must never run ahead of the commands. */
static void publish(Ring *ring) {
    if (ring->entries) {
        end_segment(ring);
        store_fence();
        volatile uint32_t *write_pointer = ring->write_pointer;
        *write_pointer = ring->head.entries & (ring->nentries - 1);
        store_fence();
        if (ring->read_back) (void)*write_pointer;
        ring->store_doorbell(ring->doorbell_context, ring->doorbell, ring->token, 4);
    } else {
        pad(ring, -ring->head.words & (ring->alignment - 1));
        store_fence();
        uint64_t position = ring->skipped ? ring->head.words / PACKET_WORDS : ring->head.words << ring->pointer_shift;
        *(volatile uint64_t *)ring->write_pointer = position;
        store_fence();
        ring->store_doorbell(ring->doorbell_context, ring->doorbell, ring->skipped ? position - 1 : position, 8);
    }
}

void ring_pump(Ring *ring) {
    if (!ring->backlog) return;
    size_t start = ring->backlog_start;
    while (ring->backlog_start < ring->backlog_end) {
        const uint32_t *piece = ring->backlog + ring->backlog_start;
        if (2 * (uint64_t)piece[0] + ring->alignment > free_words_by_read_pointer(ring)) break;
        write_piece(ring, piece + 1, piece[0]);
        ring->backlog_start += 1 + piece[0];
    }
    if (ring->backlog_start > start) publish(ring);
    if (ring->backlog_start < ring->backlog_end) return;
    free(ring->backlog);
    ring->backlog = NULL;
    ring->backlog_start = ring->backlog_end = 0;
}

/* A lap of a ring is longer than the cache, and the fence before a doorbell waits for every miss. */
static void prefetch_next(const Ring *ring) {
    for (int line = 1; line <= 4; line++) __builtin_prefetch(ring->words + ((ring->head.words + 16 * line) & (ring->nwords - 1)), 1);
    __builtin_prefetch(ring->arena + ((ring->head.arena + IMAGE_ALIGNMENT - 1) & (ring->arena_bytes - IMAGE_ALIGNMENT)), 1);
    __builtin_prefetch(&ring->submissions[(ring->submitted + 2) % MAX_PENDING], 1);
}

/* Submit what `ring_admit` admitted, and return its ticket. Takes over `backlog`. */
uint64_t ring_submit(const CommandBuffer *commands, const uint32_t *image, uint32_t *backlog) {
    Ring *ring = commands->ring;
    uint64_t ticket = ++ring->submitted;
    if (!timeline_value(ticket)) {
        *timeline_slot(ring, ticket) = 0;
        ticket = ++ring->submitted;
    }
    ring->backlog = backlog;
    for (Wait *wait = commands->waits; wait < commands->waits + commands->nwaits; wait++) {
        put_template(ring, &ring->wait, timeline_slot(wait->ring, wait->ticket), timeline_value(wait->ticket));
        ring->awaited[wait->ring->index] = wait->ticket;
    }
    put_template(ring, &ring->begin, NULL, 0);
    put_body(commands, image);
    uint64_t arena = ring->head.arena; /* the engine may read the finish's data after it has signalled */
    put_template(ring, &ring->finish, timeline_slot(ring, ticket), timeline_value(ticket));
    if (backlog) ring_pump(ring);
    else publish(ring);

    Submission *submission = &ring->submissions[ticket % MAX_PENDING];
    submission->end = (Position){ring->head.words, ring->head.entries, arena};
    memset(submission->user_waits, 0, sizeof submission->user_waits);
    if (submission->label != commands->label) {
        Py_XDECREF(submission->label); /* only tuples and strings: no Python runs */
        submission->label = Py_NewRef(commands->label);
    }
    prefetch_next(ring);
    return ticket;
}

static int ring_init(Ring *self, PyObject *args, PyObject *kwargs) {
    static char *names[] = {"words", "nwords", "write_pointer", "doorbell", "call_words", "store", "store_context",
                            "timeline", "arena", "arena_bytes", "read_pointer", "pointer_shift", "nop", "alignment",
                            "entries", "nentries", "length_shift", "token", "read_back", "skipped", NULL};
    self->alignment = 1;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "KKKKKKKKKK|KIIIKKIIpI", names, &self->words, &self->nwords,
                                     &self->write_pointer, &self->doorbell, &self->call_words, &self->store_doorbell,
                                     &self->doorbell_context, &self->timeline, &self->arena, &self->arena_bytes,
                                     &self->read_pointer, &self->pointer_shift, &self->nop, &self->alignment,
                                     &self->entries, &self->nentries, &self->length_shift, &self->token,
                                     &self->read_back, &self->skipped) ||
        !(self->submissions = allocate_array(MAX_PENDING, sizeof(Submission))))
        return -1;
    /* Touch the table now, or submissions on the ring's first lap would take its page faults. */
    for (volatile Submission *each = self->submissions; each < self->submissions + MAX_PENDING; each++) each->label = NULL;
    /* The driver may have used the ring to set it up; those entries retire with the first submission. */
    if (self->entries) self->head.entries = *(volatile uint32_t *)self->write_pointer;
    else self->head.words = *(volatile uint64_t *)self->write_pointer >> self->pointer_shift;
    return 0;
}

static void ring_dealloc(Ring *self) {
    for (int i = 0; self->submissions && i < MAX_PENDING; i++) Py_XDECREF(self->submissions[i].label);
    free(self->submissions);
    free(self->awaited);
    free(self->backlog);
    free_object(self);
}

static PyObject *ring_set_template(Ring *self, PyObject *args) {
    const char *name, *words;
    const SiteRow *rows;
    Py_ssize_t nbytes, site_bytes, data_bytes;
    if (!PyArg_ParseTuple(args, "sy#y#n", &name, &words, &nbytes, &rows, &site_bytes, &data_bytes)) return NULL;
    Template *template = !strcmp(name, "wait")    ? &self->wait
                         : !strcmp(name, "begin") ? &self->begin
                         : !strcmp(name, "call")  ? &self->call
                                                  : &self->finish;
    if (nbytes > 4 * TEMPLATE_WORDS || data_bytes > (self->skipped ? 4 * TEMPLATE_DATA_WORDS : 0) ||
        site_bytes > TEMPLATE_SITES * (Py_ssize_t)sizeof(SiteRow))
        return PyErr_Format(PyExc_ValueError, "the ring's %s template is too long", name);
    memcpy(template->words, words, nbytes);
    template->data_words = data_bytes / 4;
    template->nwords = (nbytes - data_bytes) / 4;
    template->nsites = site_bytes / sizeof(SiteRow);
    for (uint32_t i = 0; i < template->nsites; i++) {
        template->sites[i] = site_of_row(&rows[i]);
        template->slots[i] = rows[i].slot;
    }
    Py_RETURN_NONE;
}

static PyObject *ring_oldest(Ring *self, PyObject *Py_UNUSED(unused)) {
    uint64_t ticket = self->completed + 1;
    ticket += !timeline_value(ticket);
    if (ticket > self->submitted) Py_RETURN_NONE;
    const Submission *submission = &self->submissions[ticket % MAX_PENDING];
    for (const UserWait *user_wait = submission->user_waits; user_wait < submission->user_waits + NOTED_WAITS; user_wait++)
        if (user_wait->signal && *user_wait->signal < user_wait->value)
            return Py_BuildValue("O(KII)", submission->label, user_wait->signal, user_wait->value, *user_wait->signal);
    return Py_BuildValue("OO", submission->label, Py_None);
}

static PyObject *ring_skip_to(Ring *self, PyObject *argument) {
    uint64_t ticket = PyLong_AsUnsignedLongLong(argument);
    if (PyErr_Occurred()) return NULL;
    if (ring_completed(self) != self->submitted || ticket < self->submitted || !timeline_value(ticket))
        return PyErr_Format(PyExc_ValueError, "only an idle ring can skip, and only forward");
    self->submissions[ticket % MAX_PENDING].end = self->head;
    *timeline_slot(self, ticket) = timeline_value(ticket);
    self->submitted = self->completed = ticket;
    Py_RETURN_NONE;
}

static PyMethodDef ring_methods[] = {
    {"set_template", (PyCFunction)ring_set_template, METH_VARARGS, NULL},
    {"oldest", (PyCFunction)ring_oldest, METH_NOARGS, NULL},
    {"skip_to", (PyCFunction)ring_skip_to, METH_O, NULL},
    {0},
};

static PyMemberDef ring_members[] = {
    {"index", T_INT, offsetof(Ring, index), READONLY, NULL},
    {"submitted", T_ULONGLONG, offsetof(Ring, submitted), READONLY, NULL},
    {0},
};

PyType_Spec ring_spec = {
    "hcq.native.core.Ring", sizeof(Ring), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    (PyType_Slot[]){{Py_tp_init, ring_init}, {Py_tp_dealloc, ring_dealloc}, {Py_tp_methods, ring_methods},
                    {Py_tp_members, ring_members}, {0}},
};
