/* Submitting an executable: find an image that no GPU reads, bring it up to date, order it, and ring. */
#include "core.h"

enum { PREFETCHED_IMAGES = 4, PREFETCHED_SLOTS = 4 };

static inline void apply_slot(const Site *sites, const Slot *slot, uint32_t *words, Value value) {
    for (const Site *site = sites + slot->first_site, *end = sites + slot->end_site; site < end; site++)
        site_apply(site, words, value);
}

void image_fill(Executable *self, uint32_t *words, uint64_t address) {
    memcpy(words, PyByteArray_AsString(self->content), self->nbytes);
    for (int i = 0; i < self->nslots; i++) apply_slot(self->sites, &self->slots[i], words, i ? self->values[i] : address);
}

/* The next submissions will probably change the same words in the next images. AMD's pinned pages are small, so each of
   those stores could wait for a page walk; begun together, the walks overlap. */
static void prefetch_images(Executable *self, uint32_t word) {
    for (int i = self->last_image + 1; i <= self->last_image + PREFETCHED_IMAGES; i++)
        __builtin_prefetch(image_at(self, i < self->nimages ? i : 0)->words + word);
}

static void image_refresh(Executable *self, Image *image) {
    int prefetches = self->nimages > 1 && self->clock % PREFETCHED_IMAGES == 0 ? PREFETCHED_SLOTS : 0;
    const Site *sites = self->sites; /* in locals, since a store to the image could change anything */
    const Slot *slots = self->slots;
    const Value *values = self->values;
    uint32_t *words = image->words;
    uint64_t refreshed = image->refreshed;
    for (Group *group = self->newest; group && group->changed > refreshed; group = group->older) {
        for (uint32_t left = group->suspects; left; left &= left - 1) {
            size_t i = (group - self->groups) * GROUP_SLOTS + __builtin_ctz(left);
            if (slots[i].changed <= refreshed) continue;
            apply_slot(sites, &slots[i], words, values[i]);
            if (prefetches && slots[i].first_site < slots[i].end_site) prefetches--, prefetch_images(self, sites[slots[i].first_site].word);
        }
        if (self->nimages == 1) group->suspects = 0;
    }
    image->refreshed = self->clock++;
    if (self->signal_bytes) memset(words, 0, self->signal_bytes);
}

static bool image_retired(Executable *self, Image *image) {
    for (int i = 0; i < self->ncommand_buffers; i++)
        if (!ring_passed(self->command_buffers[i].ring, image->tickets[i])) return false;
    return true;
}

/* Images retire in the order of their use, so only the oldest can be free; unless all are, and the last is warmer. */
static int free_image(Executable *self) {
    if (!self->in_place) return 0;
    if (!self->nimages) return -1;
    if (image_retired(self, image_at(self, self->last_image))) return self->last_image;
    int oldest = self->last_image + 1 < self->nimages ? self->last_image + 1 : 0;
    return image_retired(self, image_at(self, oldest)) ? oldest : -1;
}

static Outcome check_resources(Executable *self) {
    static uint64_t visit;
    if (self->frees_checked != self->context->frees) {
        for (int i = 0; i < self->nresources; i++)
            if (self->resources[i].kept && self->resources[i].kept->freed) return (Outcome){FREED, i};
        self->frees_checked = self->context->frees;
    }
    if (self->resources_changed) {
        visit++;
        self->ntouches = 0;
        for (int i = 0; i < self->nresources; i++) {
            Domain *domain = self->resources[i].domain;
            if (!domain && self->resources[i].required) return (Outcome){UNSET, i};
            if (!domain || !self->resources[i].ring_mask) continue;
            if (domain->visit != visit) {
                domain->visit = visit;
                self->touches[domain->visit_index = self->ntouches++] = (Touch){domain, 0};
            }
            self->touches[domain->visit_index].ring_mask |= self->resources[i].ring_mask;
        }
        self->resources_changed = false;
    }
    return (Outcome){DONE, 0};
}

static void add_wait(CommandBuffer *commands, Ring *ring, uint64_t ticket) {
    if (ring == commands->ring || ticket <= commands->ring->awaited[ring->index] || ring_passed(ring, ticket)) return;
    Wait *wait = commands->waits, *end = wait + commands->nwaits;
    while (wait < end && wait->ring != ring) wait++;
    if (wait == end) commands->waits[commands->nwaits++] = (Wait){ring, ticket};
    else if (wait->ticket < ticket) wait->ticket = ticket;
}

#define FOR_EACH_RING(index, touch)                                  \
    for (uint64_t left = (touch)->ring_mask; left; left &= left - 1) \
        for (int index = __builtin_ctzll(left); index < self->ncommand_buffers; index += 64)

static void find_waits(Executable *self) {
    for (int i = 0; i < self->ncommand_buffers; i++) self->command_buffers[i].nwaits = 0;
    if (self->order == INTERNAL) return;
    for (Touch *touch = self->touches; touch < self->touches + self->ntouches; touch++)
        for (Mark *mark = touch->domain->marks; mark < touch->domain->marks + touch->domain->nmarks; mark++)
            FOR_EACH_RING(i, touch)
                add_wait(&self->command_buffers[i], mark->ring, self->order == ORDERED ? mark->latest : mark->ordered);
}

static void leave_marks(Executable *self, const uint64_t *tickets) {
    for (Touch *touch = self->touches; touch < self->touches + self->ntouches; touch++) {
        if (self->order == ORDERED) touch->domain->nmarks = 0; /* it has waited for them, so it stands for them */
        FOR_EACH_RING(i, touch) {
            Mark *mark = domain_mark(touch->domain, self->command_buffers[i].ring);
            mark->latest = tickets[i];
            if (self->order != SUBMISSION) mark->ordered = tickets[i];
        }
    }
    for (int i = 0; self->in_place && i < self->ncommand_buffers; i++)
        domain_mark(self->usage, self->command_buffers[i].ring)->latest = tickets[i];
}

static void note_user_waits(Executable *self) {
    Ring *ring = self->command_buffers[0].ring;
    UserWait *noted = ring->submissions[ring->submitted % MAX_PENDING].user_waits, *end = noted + NOTED_WAITS;
    const uint32_t *slots = (const uint32_t *)PyBytes_AsString(self->user_waits);
    for (Py_ssize_t i = 0; i < Py_SIZE(self->user_waits) / 4 && noted < end; i += 2) {
        UserWait user_wait = {(uint32_t *)(uintptr_t)self->values[slots[i]], self->values[slots[i + 1]]};
        if (*user_wait.signal < user_wait.value) *noted++ = user_wait;
    }
}

/* Every ring has room, or none is written. */
static Status admit(Executable *self, uint32_t **backlogs) {
    Status verdict = DONE;
    for (int i = 0; i < self->ncommand_buffers; i++) {
        size_t nwords;
        Status status = ring_admit(&self->command_buffers[i], self->in_place ? 0 : self->data_bytes, &nwords);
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
    Outcome outcome = check_resources(self);
    if (outcome.status != DONE || !self->ncommand_buffers) return outcome;
    find_waits(self);
    uint32_t *backlogs[MAX_COMMAND_BUFFERS];
    Status status = admit(self, backlogs);
    if (status != DONE && status != BACKLOG) return (Outcome){status, 0};
    int chosen = free_image(self);
    if (chosen < 0) {
        for (int i = 0; i < self->ncommand_buffers; i++) free(backlogs[i]);
        return (Outcome){NO_IMAGE, 0};
    }

    Image *image = image_at(self, self->last_image = chosen);
    image_refresh(self, image);
    if (!self->in_place && self->data_bytes) {
        char *data = ring_take_arena(self->command_buffers[0].ring, self->data_bytes, IMAGE_ALIGNMENT);
        apply_slot(self->sites, &self->slots[0], image->words, (uintptr_t)data);
        memcpy(data, image->words, self->data_bytes);
    }
    for (int i = 0; i < self->ncommand_buffers; i++)
        image->tickets[i] = ring_submit(&self->command_buffers[i], image->words, backlogs[i]);
    leave_marks(self, image->tickets);
    if (Py_SIZE(self->user_waits)) note_user_waits(self);
    return (Outcome){status, 0};
}

static Outcome run_matched(Executable *self) {
    Outcome outcome = bind_commit(self, self->binders, false);
    return outcome.status == DONE ? executable_submit(self) : outcome;
}

Outcome executable_run(Executable *self, PyObject *const *arguments, Py_ssize_t count) {
    return bind_match(self, self->binders, arguments, count, LENIENT) ? run_matched(self) : (Outcome){MISMATCH, 0};
}

bool executable_drain(Executable *self) {
    PyObject *drained = PyObject_CallMethod((PyObject *)self, "drain", NULL);
    Py_XDECREF(drained);
    return drained;
}

/* 1 if it has run; 0 if that takes Python, and nothing has happened; -1 with an exception. */
int executable_try_matched(Executable *self) {
    Status status = run_matched(self).status;
    return status == BACKLOG ? (executable_drain(self) ? 1 : -1) : status == DONE;
}

int executable_try(Executable *self, PyObject *const *arguments, Py_ssize_t count) {
    return !is_diverted() && bind_match(self, self->binders, arguments, count, LENIENT) ? executable_try_matched(self) : 0;
}
