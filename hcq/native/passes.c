/* The loops of a graph's passes in which each node depends on those before it. hcq/graph/passes calls them with arrays
 * of 64-bit integers, which they trust, and describes what they find. */
#include "core.h"

/* What is known of a set of nodes: the greatest of some number, and a detail. Each pass says how two such merge. */
typedef struct {
    int64_t greatest, detail;
} Summary;

static const Summary NOTHING = {-1, -1};

/* The history of the cells is a segment tree, so an access costs at most a logarithm. Two ranges overlap exactly if a
 * vertex inside one lies on or above an end of the other. */
enum { WRITERS, USERS };

typedef struct {
    Summary wholly[2], partly[2]; /* the nodes that touched all of its cells, and any of them */
} Vertex;

typedef struct {
    int64_t cells;
    Vertex *vertices;
    int64_t *above; /* by vertex: the nearest above it that is inside some access, or 0. Others need no history */
    const int64_t *chain_of; /* to merge as `merge_latest` does; or NULL, for `merge_levels` */
} History;

enum { MOST_VERTICES = 128 };

/* The fewest vertices that make up the range. */
static inline int find_inside(const History *history, const Access *access, int64_t *found) {
    int count = 0;
    if (access->stop - access->start == 1) return *found = history->cells + access->start, 1;
    for (int64_t low = history->cells + access->start, high = history->cells + access->stop; low < high; low /= 2, high /= 2) {
        if (low & 1) found[count++] = low++;
        if (high & 1) found[count++] = --high;
    }
    return count;
}

static inline int find_above(const History *history, const Access *access, int64_t *found) {
    int count = 0;
    int64_t ends[] = {access->start, access->stop - 1};
    for (int end = ends[0] == ends[1]; end < 2; end++)
        for (int64_t vertex = history->above[history->cells + ends[end]]; vertex; vertex = history->above[vertex])
            found[count++] = vertex;
    return count;
}

static void history_clear(History *history) {
    memset(history->vertices, 0xFF, 2 * history->cells * sizeof(Vertex)); /* NOTHING */
}

static void history_free(History *history) {
    free(history->vertices);
    free(history->above);
}

static bool history_init(History *history, const Access *first, const Access *end) {
    for (const Access *access = first; access < end; access++)
        if (access->stop > history->cells) history->cells = access->stop;
    int64_t nvertices = 2 * history->cells, inside[MOST_VERTICES];
    bool *is_inside = allocate_array(nvertices, sizeof(bool));
    bool ready = is_inside && (history->vertices = allocate_array(nvertices, sizeof(Vertex))) &&
                 (history->above = allocate_array(nvertices, sizeof(int64_t)));
    if (ready) {
        for (const Access *access = first; access < end; access++)
            for (int i = find_inside(history, access, inside); i--;) is_inside[inside[i]] = true;
        for (int64_t vertex = 2; vertex < nvertices; vertex++)
            history->above[vertex] = is_inside[vertex / 2] ? vertex / 2 : history->above[vertex / 2];
        history_clear(history);
    }
    free(is_inside);
    return ready;
}

/* Of levels. The detail has a bit for each ring with a node of the greatest. */
static inline Summary merge_levels(Summary one, Summary other) {
    if (one.greatest == other.greatest) return (Summary){one.greatest, one.detail | other.detail};
    return one.greatest > other.greatest ? one : other;
}

/* Of the nodes' own numbers. The detail is the greatest that is not in the chain of the greatest. */
static inline Summary merge_latest(Summary one, Summary other, const int64_t *chain_of) {
    Summary later = one.greatest > other.greatest ? one : other, earlier = one.greatest > other.greatest ? other : one;
    int64_t outsider = chain_of[earlier.greatest] == chain_of[later.greatest] ? earlier.detail : earlier.greatest;
    return (Summary){later.greatest, outsider > later.detail ? outsider : later.detail};
}

static inline void merge_into(const History *history, Summary *into, Summary other) {
    if (other.greatest < 0) return;
    *into = into->greatest < 0 ? other : history->chain_of ? merge_latest(*into, other, history->chain_of) : merge_levels(*into, other);
}

/* The nodes so far that conflict with these accesses. */
static inline Summary history_conflicts(const History *history, const Access *access, const Access *end) {
    Summary found = NOTHING;
    for (int64_t vertices[MOST_VERTICES]; access < end; access++) {
        int role = access->writes ? USERS : WRITERS;
        for (int i = find_inside(history, access, vertices); i--;)
            merge_into(history, &found, history->vertices[vertices[i]].partly[role]);
        for (int i = find_above(history, access, vertices); i--;)
            merge_into(history, &found, history->vertices[vertices[i]].wholly[role]);
    }
    return found;
}

static inline void history_note(History *history, const Access *access, const Access *end, Summary node) {
    for (int64_t vertices[MOST_VERTICES]; access < end; access++)
        for (int role = access->writes ? WRITERS : USERS; role <= USERS; role++) {
            for (int i = find_inside(history, access, vertices); i--;) {
                merge_into(history, &history->vertices[vertices[i]].wholly[role], node);
                merge_into(history, &history->vertices[vertices[i]].partly[role], node);
            }
            for (int i = find_above(history, access, vertices); i--;)
                merge_into(history, &history->vertices[vertices[i]].partly[role], node);
        }
}

static inline const Access *end_of_node(const Access *access, const Access *end, int64_t node) {
    while (access < end && access->node == node) access++;
    return access;
}

static int64_t length(const Py_buffer *array) { return array->len / sizeof(int64_t); }

/* raise_levels(accesses, ring_of, levels) */
PyObject *pass_raise_levels(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer arrays[3];
    if (!PyArg_ParseTuple(args, "y*y*w*", arrays, arrays + 1, arrays + 2)) return NULL;
    const Access *own = arrays[0].buf, *end = own + arrays[0].len / sizeof *own;
    int64_t *ring_of = arrays[1].buf, *levels = arrays[2].buf;
    History history = {0};
    bool ready = history_init(&history, own, end);
    for (int64_t node = 0; ready && node < length(&arrays[1]); node++) {
        const Access *next = end_of_node(own, end, node);
        int64_t ring_bit = 1ull << ring_of[node] % 64;
        Summary found = history_conflicts(&history, own, next);
        int64_t least = found.greatest + (found.detail & ring_bit ? 1 : 0);
        if (least > levels[node]) levels[node] = least;
        history_note(&history, own, next, (Summary){levels[node], ring_bit});
        own = next;
    }
    history_free(&history);
    return release_arrays(arrays, 3, ready ? Py_NewRef(Py_None) : NULL);
}

/* find_conflicts(accesses, ring_of, latest, chain_of, leaders, outsiders) */
PyObject *pass_find_conflicts(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer arrays[6];
    if (!PyArg_ParseTuple(args, "y*y*w*w*w*w*", arrays, arrays + 1, arrays + 2, arrays + 3, arrays + 4, arrays + 5)) return NULL;
    const Access *first = arrays[0].buf, *end = first + arrays[0].len / sizeof *first;
    int64_t *ring_of = arrays[1].buf, *latest = arrays[2].buf, *chain_of = arrays[3].buf, *leaders = arrays[4].buf,
            *outsiders = arrays[5].buf, nodes = length(&arrays[1]), rings = nodes ? length(&arrays[2]) / nodes : 0;
    History history = {.chain_of = chain_of};
    bool *is_leader = allocate_array(nodes, sizeof(bool)), ready = is_leader && history_init(&history, first, end);
    for (int64_t ring = 0; ready && ring < rings; ring++) {
        history_clear(&history);
        const Access *own = first, *next;
        for (int64_t node = 0; node < nodes; node++, own = next) {
            next = end_of_node(own, end, node);
            Summary found = history_conflicts(&history, own, next);
            latest[node * rings + ring] = found.greatest;
            if (ring_of[node] != ring) continue;
            bool follows = found.greatest >= 0 && !is_leader[found.greatest];
            if (follows) is_leader[found.greatest] = true;
            chain_of[node] = follows ? chain_of[found.greatest] : node;
            leaders[node] = follows ? found.greatest : -1;
            outsiders[node] = follows ? found.detail : found.greatest;
            history_note(&history, own, next, (Summary){node, -1});
        }
    }
    free(is_leader);
    history_free(&history);
    return release_arrays(arrays, 6, ready ? Py_NewRef(Py_None) : NULL);
}

/* Of the conflicts on other rings, the latest that is not known to have ended: it may imply the earlier ones. */
static int64_t next_wait(const int64_t *conflicts, const int64_t *known, int64_t rings, int64_t own_ring) {
    int64_t found = -1;
    for (int64_t ring = 0; ring < rings; ring++)
        if (ring != own_ring && conflicts[ring] > known[ring] && conflicts[ring] > found) found = conflicts[ring];
    return found;
}

/* synchronize(ring_of, latest, waits, barriers) */
PyObject *pass_synchronize(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer arrays[4];
    if (!PyArg_ParseTuple(args, "y*y*w*w*", arrays, arrays + 1, arrays + 2, arrays + 3)) return NULL;
    int64_t *ring_of = arrays[0].buf, *latest = arrays[1].buf, *waits = arrays[2].buf, *barriers = arrays[3].buf,
            nodes = length(&arrays[0]), rings = nodes ? length(&arrays[1]) / nodes : 0;
    /* A row for each node: up to which node of each ring all have ended when it starts. Then each ring's last node. */
    int64_t *ended = allocate_array((nodes + 1) * rings, sizeof(int64_t));
    if (!ended) return release_arrays(arrays, 4, NULL);
    memset(waits, 0xFF, arrays[2].len);
    memset(ended, 0xFF, (nodes + 1) * rings * sizeof(int64_t));
    int64_t *previous = ended + nodes * rings;
    bool has_waits = false;
    for (int64_t node = 0; node < nodes; node++) {
        int64_t ring = ring_of[node], *known = ended + node * rings, *conflicts = latest + node * rings, awaited;
        if (previous[ring] >= 0) memcpy(known, ended + previous[ring] * rings, rings * sizeof *known);
        while ((awaited = next_wait(conflicts, known, rings, ring)) >= 0) {
            for (int64_t each = 0; each < rings; each++)
                if (ended[awaited * rings + each] > known[each]) known[each] = ended[awaited * rings + each];
            waits[node * rings + ring_of[awaited]] = known[ring_of[awaited]] = awaited;
            has_waits = true;
        }
        if ((barriers[node] = conflicts[ring] > known[ring])) known[ring] = previous[ring];
        previous[ring] = node;
    }
    free(ended);
    return release_arrays(arrays, 4, PyBool_FromLong(has_waits));
}
