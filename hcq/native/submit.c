/* Submitting an executable: find an image that no GPU reads, bring it up to date, order it, and ring. */
#include "core.h"

static inline void apply_slot(const Site *sites, const Slot *slot, uint32_t *words, Value value) {
    for (const Site *site = sites + slot->first_site, *end = sites + slot->end_site; site < end; site++)
        site_apply(site, words, value);
}

void image_fill(Executable *self, uint32_t *words, uint64_t address) {
    memcpy(words, PyByteArray_AsString(self->content), self->nbytes);
    for (int i = 0; i < self->nslots; i++) apply_slot(self->sites, &self->slots[i], words, i ? self->values[i] : address);
}

static void image_refresh(Executable *self, Image *image) {
    const Site *sites = self->sites; /* in locals, since a store to the image could change anything */
    const Slot *slots = self->slots;
    const Value *values = self->values;
    uint32_t *words = image->words;
    uint64_t refreshed = image->refreshed;
    for (const Group *group = self->newest; group && group->changed > refreshed; group = group->older)
        for (size_t i = (group - self->groups) * GROUP_SLOTS, end = i + GROUP_SLOTS; i < end; i++)
            if (slots[i].changed > refreshed) apply_slot(sites, &slots[i], words, values[i]);
    image->refreshed = self->clock++;
    memset(words, 0, self->signal_bytes);
}

static bool image_retired(Executable *self, Image *image) {
    for (int i = 0; i < self->nstreams; i++)
        if (!ring_passed(self->streams[i].ring, image->tickets[i])) return false;
    return true;
}

/* Images retire in the order of their use, so only the oldest can be free; unless all are, and the last is warmer. */
static int free_image(Executable *self) {
    if (!self->resident) return 0;
    if (!self->nimages) return -1;
    if (image_retired(self, image_at(self, self->last_image))) return self->last_image;
    int oldest = self->last_image + 1 < self->nimages ? self->last_image + 1 : 0;
    return image_retired(self, image_at(self, oldest)) ? oldest : -1;
}

static Outcome check_cells(Executable *self) {
    static uint64_t visit;
    if (self->frees_checked != self->context->frees) {
        for (int i = 0; i < self->ncells; i++)
            if (self->cells[i].kept && self->cells[i].kept->freed) return (Outcome){FREED, i};
        self->frees_checked = self->context->frees;
    }
    if (self->cells_changed) {
        visit++;
        self->ntouches = 0;
        for (int i = 0; i < self->ncells; i++) {
            Domain *domain = self->cells[i].domain;
            if (!domain && self->cells[i].required) return (Outcome){UNSET, i};
            if (!domain || !self->cells[i].streams) continue;
            if (domain->visit != visit) {
                domain->visit = visit;
                self->touches[domain->visit_index = self->ntouches++] = (Touch){domain, 0};
            }
            self->touches[domain->visit_index].streams |= self->cells[i].streams;
        }
        self->cells_changed = false;
    }
    return (Outcome){DONE, 0};
}

static void add_wait(Stream *stream, Ring *ring, uint64_t ticket) {
    if (ring == stream->ring || ticket <= stream->ring->awaited[ring->index] || ring_passed(ring, ticket)) return;
    Wait *wait = stream->waits, *end = wait + stream->nwaits;
    while (wait < end && wait->ring != ring) wait++;
    if (wait == end) stream->waits[stream->nwaits++] = (Wait){ring, ticket};
    else if (wait->ticket < ticket) wait->ticket = ticket;
}

#define FOR_EACH_STREAM(index, touch) \
    for (uint64_t left = (touch)->streams, index; left && (index = __builtin_ctzll(left), true); left &= left - 1)

static void find_waits(Executable *self) {
    for (int i = 0; i < self->nstreams; i++) self->streams[i].nwaits = 0;
    if (self->order == HIDDEN) return;
    for (Touch *touch = self->touches; touch < self->touches + self->ntouches; touch++)
        for (Mark *mark = touch->domain->marks; mark < touch->domain->marks + touch->domain->nmarks; mark++)
            FOR_EACH_STREAM(i, touch)
                add_wait(&self->streams[i], mark->ring, self->order == ORDERED ? mark->latest : mark->ordered);
}

static void leave_marks(Executable *self, const uint64_t *tickets) {
    for (Touch *touch = self->touches; touch < self->touches + self->ntouches; touch++) {
        if (self->order == ORDERED) touch->domain->nmarks = 0; /* it has waited for them, so it stands for them */
        FOR_EACH_STREAM(i, touch) {
            Mark *mark = domain_mark(touch->domain, self->streams[i].ring);
            mark->latest = tickets[i];
            if (self->order != SUBMISSION) mark->ordered = tickets[i];
        }
    }
    for (int i = 0; self->resident && i < self->nstreams; i++)
        domain_mark(self->usage, self->streams[i].ring)->latest = tickets[i];
}

static void note_gates(Executable *self) {
    Ring *ring = self->streams[0].ring;
    Gate *noted = ring->flights[ring->submitted % MAX_FLIGHTS].gates, *end = noted + FLIGHT_GATES;
    const uint32_t *slots = (const uint32_t *)PyBytes_AsString(self->gates);
    for (Py_ssize_t i = 0; i < Py_SIZE(self->gates) / 4 && noted < end; i += 2) {
        Gate gate = {(uint32_t *)(uintptr_t)self->values[slots[i]], self->values[slots[i + 1]]};
        if (*gate.signal < gate.value) *noted++ = gate;
    }
}

/* Every ring has room, or none is written. */
static Status admit(Executable *self, uint32_t **backlogs) {
    Status verdict = DONE;
    for (int i = 0; i < self->nstreams; i++) {
        size_t nwords;
        Status status = ring_admit(&self->streams[i], self->resident ? 0 : self->data_bytes, &nwords);
        backlogs[i] = NULL;
        if (status == DONE && nwords) status = (backlogs[i] = malloc(4 * nwords)) ? BACKLOG : NO_MEMORY;
        if (status == DONE) continue;
        verdict = status;
        if (status == BACKLOG) continue;
        while (i--) free(backlogs[i]);
        break;
    }
    return verdict;
}

Outcome executable_submit(Executable *self) {
    if (!self->context->usable) return (Outcome){UNUSABLE, 0};
    Outcome outcome = check_cells(self);
    if (outcome.status != DONE || !self->nstreams) return outcome;
    find_waits(self);
    uint32_t *backlogs[MAX_STREAMS];
    Status status = admit(self, backlogs);
    if (status != DONE && status != BACKLOG) return (Outcome){status, 0};
    int chosen = free_image(self);
    if (chosen < 0) {
        for (int i = 0; i < self->nstreams; i++) free(backlogs[i]);
        return (Outcome){NO_IMAGE, 0};
    }

    Image *image = image_at(self, self->last_image = chosen);
    image_refresh(self, image);
    if (!self->resident && self->data_bytes) {
        char *data = ring_take_arena(self->streams[0].ring, self->data_bytes);
        apply_slot(self->sites, &self->slots[0], image->words, (uintptr_t)data);
        memcpy(data, image->words, self->data_bytes);
    }
    for (int i = 0; i < self->nstreams; i++) image->tickets[i] = ring_submit(&self->streams[i], image->words, backlogs[i]);
    leave_marks(self, image->tickets);
    if (Py_SIZE(self->gates)) note_gates(self);
    return (Outcome){status, 0};
}

Outcome executable_run(Executable *self, PyObject *const *arguments, Py_ssize_t count) {
    if (!bind_match(self, self->binders, arguments, count, LENIENT)) return (Outcome){MISMATCH, 0};
    Outcome outcome = bind_commit(self, self->binders, false);
    return outcome.status == DONE ? executable_submit(self) : outcome;
}
