/* One GPU's address space: a sorted array of mappings that do not overlap. */
#include "scheduler.h"

struct PageTable {
    Mapping *mappings;
    size_t count, capacity;
};

PageTable *hcq_pages_new(void) { return calloc(1, sizeof(PageTable)); }

void hcq_pages_free(PageTable *pages) {
    free(pages->mappings);
    free(pages);
}

void pages_clear(PageTable *pages) { pages->count = 0; }

static size_t first_ending_after(const PageTable *pages, u64 address) {
    size_t low = 0, high = pages->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (pages->mappings[middle].end > address) high = middle;
        else low = middle + 1;
    }
    return low;
}

/* Puts `mapping`, or nothing, in place of whatever lies from `start` to `end`. */
static bool replace(PageTable *pages, u64 start, u64 end, const Mapping *mapping) {
    if (pages->count + 2 > pages->capacity) {
        Mapping *grown = realloc(pages->mappings, (2 * pages->count + 16) * sizeof(Mapping));
        if (!grown) return false;
        pages->mappings = grown;
        pages->capacity = 2 * pages->count + 16;
    }
    Mapping *all = pages->mappings, pieces[3];
    size_t first = first_ending_after(pages, start), last = first, count = 0;
    while (last < pages->count && all[last].start < end) last++;
    if (first < last && all[first].start < start)
        pieces[count++] = (Mapping){all[first].start, start, all[first].host, all[first].permissions};
    if (mapping) pieces[count++] = *mapping;
    if (first < last && all[last - 1].end > end) {
        Mapping cut = all[last - 1];
        pieces[count++] = (Mapping){end, cut.end, cut.host + (end - cut.start), cut.permissions};
    }
    memmove(all + first + count, all + last, (pages->count - last) * sizeof(Mapping));
    memcpy(all + first, pieces, count * sizeof(Mapping));
    pages->count += count - (last - first);
    return true;
}

bool hcq_pages_map(PageTable *pages, u64 start, u64 end, u64 host, u32 permissions) {
    return start == end || replace(pages, start, end, &(Mapping){start, end, host, permissions});
}

bool hcq_pages_unmap(PageTable *pages, u64 start, u64 end) { return start == end || replace(pages, start, end, NULL); }

const Mapping *hcq_pages_find(const PageTable *pages, u64 address) {
    size_t index = first_ending_after(pages, address);
    return index < pages->count && pages->mappings[index].start <= address ? &pages->mappings[index] : NULL;
}

u64 hcq_pages_read(const PageTable *pages, u64 address, u64 size, u32 permission, char *out) {
    u64 done = 0;
    while (done < size) {
        const Mapping *mapping = hcq_pages_find(pages, address + done);
        if (!mapping || !(mapping->permissions & permission)) break;
        u64 left = mapping->end - (address + done), count = size - done < left ? size - done : left;
        if (mapping->permissions & VOID) memset(out + done, 0, count);
        else memcpy(out + done, (char *)(uintptr_t)(mapping->host + (address + done - mapping->start)), count);
        done += count;
    }
    return done;
}
