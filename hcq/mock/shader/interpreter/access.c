/* Checked access to memory: the slow cases of `locate.h`, and the functions of `access.h`. */
#include "locate.h"
#include "sanitizer.h"

void fault(const Request *request, Status status, Space space, u64 address) {
    Stop *stop = &request->wave->dispatch->stop;
    stop->access = request->access;
    stop->space = space;
    stop->bank = address >> 32;
    stop_wave(request->wave, status, space == GLOBAL ? address : (u32)address, request->lane);
}

void fail(Wave *wave, u32 lane, const char *what) {
    wave->dispatch->stop.what = what;
    stop_wave(wave, FAILED, 0, lane);
}

static const Mapping *mapping_at(const Request *request, u64 address) {
    const Mapping *mapping = hcq_pages_find(request->wave->dispatch->pages, address);
    if (!mapping) fault(request, UNMAPPED, GLOBAL, address);
    return mapping;
}

/* Bytes that were live when a kernel first touched them have to stay so until it ends. */
static Region live_around(const Request *request, u64 address) {
    Dispatch *dispatch = request->wave->dispatch;
    const Mapping *known = hcq_pages_find(dispatch->live, address);
    if (known) return (Region){known->start, known->end - known->start};
    Region live;
    if (!dispatch->find_live(address, &live)) fault(request, OUT_OF_BOUNDS, GLOBAL, address);
    if (!hcq_pages_map(dispatch->live, live.start, live.start + live.size, 0, 0))
        stop_wave(request->wave, OUT_OF_MEMORY, 0, 0);
    return live;
}

/* A mapping is remembered only as far as a buffer is live, so that checking bounds costs an access nothing. */
const Mapping *remember_mapping(const Request *request, u64 address) {
    Dispatch *dispatch = request->wave->dispatch;
    Mapping mapping = *mapping_at(request, address);
    if (dispatch->find_live) {
        Region live = live_around(request, address);
        if (live.start > mapping.start) mapping.host += live.start - mapping.start, mapping.start = live.start;
        if (live.start + live.size < mapping.end) mapping.end = live.start + live.size;
    }
    Mapping *slot = &dispatch->recent[dispatch->recent_turn++ % RECENT_MAPPINGS];
    *slot = mapping;
    return slot;
}

/* For bytes that reach past the end of a remembered mapping. Compilers widen a scalar load as far as its alignment
   allows, and do a narrow atomic by loading and swapping its word, so those need only start in a buffer. */
uint8_t *locate_overhanging(const Request *request, u64 address, u64 size) {
    bool updates_word = request->op->size == 4 && size == 4 && address % 4 == 0 && request->access != WRITE;
    if (request->op->flags & UNIFORM || updates_word)
        return locate_in(request, mapping_at(request, address), address, size);
    if (request->access == ATOMIC) permitted_mapping(request, address + size - 1);
    return NULL;
}

/* Local data stays in the interpreter, but the memory that the hardware would keep it in has to be there. */
static void check_backing(const Request *request) {
    Dispatch *dispatch = request->wave->dispatch;
    Region backing = dispatch->launch.local_backing;
    Request writing = *request;
    writing.access = WRITE;
    for (u64 address = backing.start; address - backing.start < backing.size;) {
        const Mapping *mapping = mapping_at(&writing, address);
        if (!(mapping->permissions & WRITABLE)) fault(&writing, PROTECTED, GLOBAL, address);
        address = mapping->end;
    }
    dispatch->backing_checked = true;
}

uint8_t *locate_local(const Request *request, u32 address, u64 size) {
    Wave *wave = request->wave;
    const Launch *launch = &wave->dispatch->launch;
    u32 offset = address - launch->local_origin;
    if (offset + size > launch->local_bytes) fault(request, OUT_OF_RANGE, LOCAL, address);
    if (!wave->dispatch->backing_checked) check_backing(request);
    if (!wave->local_in_use) {
        size_t bytes = (size_t)launch->local_bytes * LANES;
        if (bytes > wave->local_capacity) {
            free(wave->local);
            wave->local = malloc(bytes);
            wave->local_capacity = wave->local ? bytes : 0;
            if (!wave->local) stop_wave(wave, OUT_OF_MEMORY, 0, 0);
        }
        memset(wave->local, FRESH_BYTE, bytes);
        wave->local_in_use = true;
    }
    return wave->local + (size_t)request->lane * launch->local_bytes + offset;
}

Block *find_owner(const Request *request, Space space, u32 address, u64 size, bool one_lane) {
    Block *own = request->wave->block;
    const Dispatch *dispatch = request->wave->dispatch;
    u32 rank = address >> RANK_SHIFT;
    if (shared_offset(address) + size > dispatch->launch.shared_bytes ||
        rank >= (space == CLUSTER ? dispatch->cluster_blocks : 1)) {
        if (one_lane) fault(request, OUT_OF_RANGE, space, address);
        return NULL;
    }
    Block *owner = space == CLUSTER ? own->cluster->blocks[rank] : own;
    if (!owner->waves_alive) fault(request, EXITED, space, address);
    return owner;
}

static Request request_by(Accessor by, Access access) {
    return (Request){by.wave, &by.wave->dispatch->program->ops[by.wave->next - 1], access, by.lane};
}

static uint8_t *locate_shared(Accessor by, Access access, Space space, u32 address, u32 size, const void *data) {
    Request request = request_by(by, access);
    Block *owner = owner_of(&request, space, address, size, true);
    uint8_t *host = owner->shared + shared_offset(address);
    if (by.wave->observer) observe(by, access, owner, host, size, data);
    return host;
}

const uint8_t *read_shared(Accessor by, Space space, u32 address, u32 size) {
    return locate_shared(by, READ, space, address, size, NULL);
}

void write_shared(Accessor by, Space space, u32 address, const void *data, u32 size) {
    memmove(locate_shared(by, WRITE, space, address, size, data), data, size);
}

uint8_t *update_shared(Accessor by, Space space, u32 address, u32 size) {
    return locate_shared(by, ATOMIC, space, address, size, NULL);
}

u64 *locate_mbarrier(Wave *wave, u32 lane, u32 mbarrier) {
    Request request = request_by((Accessor){wave, lane}, ATOMIC);
    if (mbarrier % sizeof(u64)) fault(&request, MISALIGNED, CLUSTER, mbarrier);
    return (u64 *)(owner_of(&request, CLUSTER, mbarrier, sizeof(u64), true)->shared + shared_offset(mbarrier));
}

static void transfer_global(Accessor by, Access access, u64 address, uint8_t *data, u64 size) {
    Request request = request_by(by, access);
    for (u64 done = 0, count; done < size; done += count) {
        u64 room = permitted_mapping(&request, address + done)->end - (address + done);
        count = size - done < room ? size - done : room;
        uint8_t *host = locate_global(&request, address + done, count);
        if (host) memcpy(access == READ ? data + done : host, access == READ ? host : data + done, count);
        else if (access == READ) memset(data + done, 0, count);
    }
}

void read_global(Accessor by, u64 address, void *data, u64 size) { transfer_global(by, READ, address, data, size); }

void write_global(Accessor by, u64 address, const void *data, u64 size) {
    transfer_global(by, WRITE, address, (uint8_t *)data, size);
}

uint8_t *update_global(Accessor by, u64 address, u32 size) {
    Request request = request_by(by, ATOMIC);
    if (address % size) fault(&request, MISALIGNED, GLOBAL, address);
    return locate_global(&request, address, size);
}
