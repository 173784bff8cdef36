/* Rings of packets that each become valid with their header, as AQL's do. They have no call, so a replay copies all. */
#include "core.h"

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

enum { PACKET_ADDRESSES = PACKET_WORDS / 2, LEAST_STREAMED = 64 };

/* Where a packet comes from. Any number below these is the place of its one address in the image. */
enum { CONSTANT_PACKET = PACKET_ADDRESSES, PATCHED_PACKET };

static inline void write_packet(const Ring *ring, uint64_t position, const uint32_t *packet) {
    uint32_t *slot = ring->words + (position & (ring->nwords - 1)), header = packet[0];
    if ((uint16_t)header == ring->skipped) {
        header = ring->nop;
        memset(slot + 1, 0, 4 * (PACKET_WORDS - 1));
    } else {
        memcpy(slot + 1, packet + 1, 4 * (PACKET_WORDS - 1));
    }
    __atomic_store_n(slot, header, __ATOMIC_RELEASE);
}

void packets_write(Ring *ring, const uint32_t *packets, uint64_t nwords) {
    for (uint64_t at = 0; at < nwords; at += PACKET_WORDS) write_packet(ring, ring->head.words + at, packets + at);
    ring->head.words += nwords;
}

/* Past the cache, which spares reading the slot first. */
static inline void stream_sum(uint32_t *slot, const uint32_t *packet, const uint64_t *addends) {
    typedef uint64_t Pair __attribute__((vector_size(16), aligned(4)));
    for (int i = 0; i < PACKET_ADDRESSES / 2; i++) {
        Pair sum = ((const Pair *)packet)[i] + ((const Pair *)addends)[i];
#if defined(__x86_64__)
        _mm_stream_si128((__m128i *)slot + i, (__m128i)sum);
#else
        ((Pair *)slot)[i] = sum;
#endif
    }
}

/* Most packets differ between images only in an address. They are read from one copy, which stays in the cache.
 * As in HIP's batches, only the first header waits for the rest: the engine cannot pass that one.
 * Inlined, its loop runs out of registers and is a tenth slower. */
__attribute__((noinline)) void packets_stream(const CommandBuffer *commands, const uint32_t *image) {
    Ring *ring = commands->ring;
    const uint64_t first = ring->head.words, mask = ring->nwords - 1, nwords = commands->cuts[commands->npieces] - commands->cuts[0];
    const uint32_t *own = image + commands->cuts[0], *common = commands->common_packets;
    const uint8_t *sources = commands->packet_sources;
    uint32_t *const slots = ring->words;
    const uint64_t addends[2 * PACKET_ADDRESSES] = {[CONSTANT_PACKET] = (uintptr_t)image}; /* a window for each source */
    for (uint64_t at = PACKET_WORDS; at < nwords; at += PACKET_WORDS) {
        int source = sources[at / PACKET_WORDS];
        if (source == PATCHED_PACKET) write_packet(ring, first + at, own + at);
        else stream_sum(slots + ((first + at) & mask), common + at, addends + CONSTANT_PACKET - source);
    }
    store_fence();
    write_packet(ring, first, own);
    ring->head.words += nwords;
}

/* Prepares `packets_stream`, if the commands are many enough to pay for its fence. False for an exception. */
bool packets_prepare(Executable *self, CommandBuffer *commands) {
    uint32_t start = commands->cuts[0], count = (commands->cuts[commands->npieces] - start) / PACKET_WORDS;
    if (!commands->ring->skipped || !self->in_place || count < LEAST_STREAMED) return true;
    uint32_t *content = (uint32_t *)PyByteArray_AsString(self->content);
    uint8_t *sources = commands->packet_sources = allocate_array(count, 1);
    if (!sources) return false;
    commands->common_packets = content + start;
    for (uint32_t i = 0; i < count; i++)
        sources[i] = (uint16_t)content[start + i * PACKET_WORDS] == commands->ring->skipped ? PATCHED_PACKET : CONSTANT_PACKET;
    for (const Site *site = self->sites; site < self->sites + self->slots[self->nslots - 1].end_site; site++) {
        uint32_t word = site->word - start, last = word + (site->bit + site->width - 1) / 32;
        if (word / PACKET_WORDS >= count) continue;
        uint8_t *source = &sources[word / PACKET_WORDS];
        bool is_address = site < self->sites + self->slots[0].end_site && site->whole_words == 2 && word % 2 == 0;
        if (is_address && *source == CONSTANT_PACKET) {
            *source = word % PACKET_WORDS / 2;
            site_apply(site, content, 0);
        } else {
            *source = sources[last / PACKET_WORDS] = PATCHED_PACKET;
        }
    }
    return true;
}
