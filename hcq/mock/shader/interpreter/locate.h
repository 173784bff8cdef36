/* From a kernel's address to the host's. The common cases are inline; `access.c` has the rest. */
#pragma once

#include "scheduler.h"

#pragma GCC visibility push(hidden)

typedef struct {
    Wave *wave;
    const Op *op;
    Access access;
    u32 lane;
    Block *observed; /* set by `locate` to the block whose shared memory it is, if the sanitizer is to be told */
} Request;

_Noreturn void fault(const Request *request, Status status, Space space, u64 address);
const Mapping *remember_mapping(const Request *request, u64 address);
uint8_t *locate_overhanging(const Request *request, u64 address, u64 size);
uint8_t *locate_local(const Request *request, u32 address, u64 size);
/* The block that has these bytes. If there is none, NULL, or a fault for `one_lane`. */
Block *find_owner(const Request *request, Space space, u32 address, u64 size, bool one_lane);

#pragma GCC visibility pop

INLINE const Mapping *permitted_mapping(const Request *request, u64 address) {
    const Mapping *mapping = request->wave->dispatch->recent, *end = mapping + RECENT_MAPPINGS;
    while (mapping < end && address - mapping->start >= mapping->end - mapping->start) mapping++;
    if (mapping == end) mapping = remember_mapping(request, address);
    u32 needed = request->access == WRITE || request->access == ATOMIC ? WRITABLE : READABLE;
    if (!(mapping->permissions & needed)) fault(request, PROTECTED, GLOBAL, address);
    return mapping;
}

/* NULL if the bytes are void or not all in the mapping. */
INLINE uint8_t *locate_in(const Request *request, const Mapping *mapping, u64 address, u64 size) {
    if (size > mapping->end - address || mapping->permissions & VOID) return NULL;
    if (!footprint_mark(&request->wave->dispatch->footprint, request->access, address, address + size))
        stop_wave(request->wave, OUT_OF_MEMORY, 0, 0);
    return (uint8_t *)(uintptr_t)(mapping->host + (address - mapping->start));
}

INLINE uint8_t *locate_global(const Request *request, u64 address, u64 size) {
    uint8_t *host = locate_in(request, permitted_mapping(request, address), address, size);
    return host ? host : locate_overhanging(request, address, size);
}

INLINE u32 shared_offset(u32 address) { return address % (1 << RANK_SHIFT); }

INLINE Block *owner_of(const Request *request, Space space, u32 address, u64 size, bool one_lane) {
    Wave *wave = request->wave;
    u32 own = address ^ own_address(wave, 0);
    if (own + size <= wave->dispatch->launch.shared_bytes) return wave->block;
    return find_owner(request, space, address, size, one_lane);
}

/* The host address of `size` bytes, or NULL if they must be taken in smaller pieces. */
INLINE uint8_t *locate(Request *request, u64 address, u64 size, bool one_lane) {
    const Launch *launch = &request->wave->dispatch->launch;
    Space space = request->op->space;
    if (request->op->flags & ALIGNED && address & (request->op->size - 1) && size >= request->op->size)
        fault(request, MISALIGNED, space == GENERIC ? GLOBAL : space, address);
    if (space == GENERIC) {
        space = GLOBAL;
        if (address - launch->shared_window.start < launch->shared_window.size) {
            space = CLUSTER;
            address -= launch->shared_window.start;
        } else if (address - launch->local_window.start < launch->local_window.size) {
            space = LOCAL;
            address -= launch->local_window.start;
        }
    }
    if (space == GLOBAL) return locate_global(request, address, size);
    if (space == LOCAL) return one_lane ? locate_local(request, address, size) : NULL;
    if (space != CONSTANT) {
        Block *owner = owner_of(request, space, address, size, one_lane);
        if (request->wave->observer) request->observed = owner;
        return owner ? owner->shared + shared_offset(address) : NULL;
    }
    u32 offset = address, bank = address >> 32;
    if (bank < sizeof launch->constant_banks / sizeof(Region) && offset + size <= launch->constant_banks[bank].size)
        return locate_global(request, launch->constant_banks[bank].start + offset, size);
    if (one_lane) fault(request, OUT_OF_RANGE, space, address);
    return NULL;
}
