/* A graph's objects as columns of 64-bit integers, for its passes. hcq/graph/passes/accesses.py describes the results,
 * and this file trusts the arrays that come back from there. */
#include "core.h"

/* As `Mode` in hcq/api/nodes.py. */
enum { UNUSED, READ, WRITTEN };

typedef struct {
    int64_t node, range, writes;
} Use;

typedef struct {
    int64_t root, start, stop;
} Range;

typedef struct {
    char *bytes;
    size_t size, capacity;
} Vector;

static inline bool push(Vector *self, const void *item, size_t nbytes) {
    if (self->size + nbytes > self->capacity) {
        char *grown = realloc(self->bytes, self->capacity = 2 * self->capacity + 4096);
        if (!grown) return PyErr_NoMemory(), false;
        self->bytes = grown;
    }
    memcpy(self->bytes + self->size, item, nbytes);
    self->size += nbytes;
    return true;
}

#define PUSH(vector, Type, ...) push(vector, &(Type){__VA_ARGS__}, sizeof(Type))

/* Frees the vector. NULL if anything has failed. */
static PyObject *to_bytes(Vector *self) {
    PyObject *bytes = PyErr_Occurred() ? NULL : PyBytes_FromStringAndSize(self->bytes, self->size);
    free(self->bytes);
    return bytes;
}

/* Numbers for pairs of pointers, in the order in which they first come. */
typedef struct {
    const void *first, *second;
} Key;

typedef struct {
    Vector keys;
    uint32_t *table; /* a hash table of `1 << bits`, with each key's number plus one */
    int bits;
    PyObject *objects; /* a list with the first object of each number */
} Numbering;

static inline uint32_t *find_entry(const Numbering *self, Key key) {
    const Key *keys = (Key *)self->keys.bytes;
    uint64_t place = ((uintptr_t)key.first + 3 * (uintptr_t)key.second) * 0x9E3779B97F4A7C15ull >> (64 - self->bits);
    for (uint32_t found; (found = self->table[place]); place = (place + 1) & ((1ull << self->bits) - 1))
        if (keys[found - 1].first == key.first && keys[found - 1].second == key.second) break;
    return &self->table[place];
}

static bool grow_table(Numbering *self) {
    free(self->table);
    if (!(self->table = allocate_array(1ull << (self->bits += self->bits ? 3 : 7), sizeof(uint32_t)))) return false;
    for (Py_ssize_t i = 0; i < Py_SIZE(self->objects); i++) *find_entry(self, ((Key *)self->keys.bytes)[i]) = i + 1;
    return true;
}

/* -1 for an exception. */
static inline int64_t number_of(Numbering *self, PyObject *object, Key key) {
    if (2 * Py_SIZE(self->objects) + 1 >= 1ll << self->bits && !grow_table(self)) return -1;
    uint32_t *entry = find_entry(self, key);
    if (!*entry && push(&self->keys, &key, sizeof key) && PyList_Append(self->objects, object) == 0) *entry = Py_SIZE(self->objects);
    return (int64_t)*entry - 1;
}

static PyObject *to_objects(Numbering *self) {
    free(self->keys.bytes);
    free(self->table);
    return self->objects;
}

/* find_kinds(nodes) */
PyObject *columns_find_kinds(PyObject *Py_UNUSED(module), PyObject *nodes) {
    Numbering kinds = {.objects = PyList_New(0)};
    Vector kind_of = {0};
    for (Py_ssize_t i = 0, count = kinds.objects ? PyList_Size(nodes) : 0; i < count; i++) {
        PyObject *node = PyList_GetItem(nodes, i);
        bool has_peers = Py_TYPE(node) == launch_type && !Py_SIZE(peek(node, pointees));
        int64_t kind = number_of(&kinds, node, has_peers ? (Key){peek(node, program), peek(node, config)} : (Key){node, NULL});
        if (kind < 0 || !PUSH(&kind_of, int64_t, kind)) break;
    }
    return Py_BuildValue("NN", to_objects(&kinds), to_bytes(&kind_of));
}

/* pick(items, indices) */
PyObject *columns_pick(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *items;
    Py_buffer indices;
    if (!PyArg_ParseTuple(args, "O!y*", &PyList_Type, &items, &indices)) return NULL;
    PyObject *picked = PyList_New(indices.len / sizeof(int64_t));
    for (Py_ssize_t i = 0; picked && i < Py_SIZE(picked); i++) {
        PyObject *item = PyList_GetItem(items, ((int64_t *)indices.buf)[i]);
        if (item) PyList_SetItem(picked, i, Py_NewRef(item));
        else Py_CLEAR(picked);
    }
    return release_arrays(&indices, 1, picked);
}

static bool add_uses(Numbering *views, Vector *uses, int64_t node, PyObject *operands, PyObject *modes) {
    const char *mode = PyBytes_AsString(modes);
    for (Py_ssize_t i = 0; mode && i < Py_SIZE(modes); i++) {
        PyObject *operand = PyTuple_GetItem(operands, i);
        if (operand && (mode[i] == UNUSED || Py_TYPE(operand) != view_type)) continue;
        int64_t view = operand ? number_of(views, operand, (Key){operand, NULL}) : -1;
        if (view < 0 || !PUSH(uses, Use, node, view, mode[i] == WRITTEN)) return false;
    }
    return mode;
}

/* list_uses(nodes, modes, accessed) */
PyObject *columns_list_uses(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *nodes, *all_modes, *accessed;
    if (!PyArg_ParseTuple(args, "O!O!O", &PyList_Type, &nodes, &PyList_Type, &all_modes, &accessed)) return NULL;
    Numbering views = {.objects = PyList_New(0)};
    Vector uses = {0};
    bool goes_on = views.objects;
    for (Py_ssize_t i = 0; goes_on && i < Py_SIZE(nodes); i++) {
        PyObject *node = PyList_GetItem(nodes, i), *modes = PyList_GetItem(all_modes, i), *operands = NULL, *pair = NULL;
        if (modes != Py_None) operands = peek(node, arguments);
        else if ((pair = PyObject_CallFunctionObjArgs(accessed, node, NULL))) PyArg_ParseTuple(pair, "OO", &operands, &modes);
        goes_on = operands && add_uses(&views, &uses, i, operands, modes);
        Py_XDECREF(pair);
    }
    return Py_BuildValue("NN", to_objects(&views), to_bytes(&uses));
}

static Range extent_of(PyObject *view) {
    PyObject *extent = peek(view, extent);
    return (Range){0, PyLong_AsLongLong(peek(extent, start)), PyLong_AsLongLong(peek(extent, stop))};
}

/* describe_views(views) */
PyObject *columns_describe_views(PyObject *Py_UNUSED(module), PyObject *views) {
    Numbering roots = {.objects = PyList_New(0)};
    PyObject *unplaced = roots.objects ? PyDict_New() : NULL;
    Vector ranges = {0}, bases = {0};
    uint64_t end = 0, reach = UINT64_MAX;
    double total = 0; /* which does not wrap */
    PUSH(&bases, uint64_t, end);
    for (Py_ssize_t i = 0; !PyErr_Occurred() && i < PyList_Size(views); i++) {
        PyObject *view = PyList_GetItem(views, i), *root = peek(view, root);
        const Allocation *allocation = as_allocation(root);
        Range range = extent_of(view);
        int64_t known = Py_SIZE(roots.objects);
        if ((range.root = number_of(&roots, root, (Key){root, NULL})) == known) {
            uint64_t nbytes = allocation ? allocation->nbytes : PyLong_AsUnsignedLongLong(peek(root, nbytes));
            if (allocation) reach &= allocation->reach;
            total += nbytes;
            PUSH(&bases, uint64_t, end += nbytes);
        }
        push(&ranges, &range, sizeof range);
        PyObject *index = allocation && PyLong_CheckExact(peek(view, offset)) ? NULL : PyLong_FromLongLong(range.root);
        if (index) PyDict_SetItem(unplaced, view, index);
        Py_XDECREF(index);
    }
    return Py_BuildValue("NNNNdK", to_objects(&roots), to_bytes(&ranges), to_bytes(&bases), unplaced, total, reach);
}

/* find_ring_masks(uses, ranges, ring_of, roots) */
PyObject *columns_find_ring_masks(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer arrays[3];
    PyObject *roots;
    if (!PyArg_ParseTuple(args, "y*y*y*O!", arrays, arrays + 1, arrays + 2, &PyList_Type, &roots)) return NULL;
    const Use *use = arrays[0].buf, *end = use + arrays[0].len / sizeof *use;
    const Range *ranges = arrays[1].buf;
    const int64_t *ring_of = arrays[2].buf;
    unsigned __int128 *masks = allocate_array(Py_SIZE(roots), sizeof *masks);
    PyObject *found = masks ? PyDict_New() : NULL, *mask = NULL;
    _Static_assert(MAX_COMMAND_BUFFERS <= 8 * sizeof *masks, "a bit for each");
    for (; found && use < end; use++)
        if (ring_of[use->node] >= 0) masks[ranges[use->range].root] |= (unsigned __int128)1 << ring_of[use->node];
    for (Py_ssize_t i = 0; found && i < Py_SIZE(roots); i++) {
        if (!i || masks[i] != masks[i - 1]) {
            Py_XDECREF(mask);
            mask = masks[i] >> 64 ? PyObject_CallMethod((PyObject *)&PyLong_Type, "from_bytes", "y#s", masks + i, sizeof *masks, "little")
                                  : PyLong_FromUnsignedLongLong(masks[i]);
        }
        if (!mask || PyDict_SetItem(found, PyList_GetItem(roots, i), mask) < 0) Py_CLEAR(found);
    }
    Py_XDECREF(mask);
    free(masks);
    return release_arrays(arrays, 3, found);
}

typedef struct {
    uint64_t address, index;
} End;

/* A radix sort, which passes over the bytes in which no two differ. There is room for as many again after them. */
static void sort_ends(End *ends, size_t count) {
    uint64_t differing = 0;
    for (size_t i = 0; i < count; i++) differing |= ends[i].address ^ ends[0].address;
    for (int shift = 0; shift < 64; shift += 8) {
        if (!(differing >> shift & 0xFF)) continue;
        size_t places[0x101] = {0};
        for (size_t i = 0; i < count; i++) places[(ends[i].address >> shift & 0xFF) + 1]++;
        for (int byte = 0; byte < 0xFF; byte++) places[byte + 1] += places[byte];
        for (size_t i = 0; i < count; i++) ends[count + places[ends[i].address >> shift & 0xFF]++] = ends[i];
        memcpy(ends, ends + count, count * sizeof *ends);
    }
}

/* For each range, its first cell and the one after its last. */
static int64_t *number_ends(const Range *ranges, size_t count, const int64_t *bases) {
    End *ends = allocate_array(4 * count, sizeof *ends);
    int64_t *cells = ends ? allocate_array(2 * count, sizeof *cells) : NULL;
    for (size_t i = 0; cells && i < count; i++) {
        uint64_t base = bases[ranges[i].root] + (1ull << 63); /* so that the negative sort first */
        ends[2 * i] = (End){base + ranges[i].start, 2 * i};
        ends[2 * i + 1] = (End){base + ranges[i].stop, 2 * i + 1};
    }
    if (cells) sort_ends(ends, 2 * count);
    for (size_t i = 1; cells && i < 2 * count; i++)
        cells[ends[i].index] = cells[ends[i - 1].index] + (ends[i].address != ends[i - 1].address);
    free(ends);
    return cells;
}

/* find_cells(uses, ranges, bases, positions) */
PyObject *columns_find_cells(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer arrays[4];
    if (!PyArg_ParseTuple(args, "y*y*y*y*", arrays, arrays + 1, arrays + 2, arrays + 3)) return NULL;
    const Use *first = arrays[0].buf, *end = first + arrays[0].len / sizeof *first;
    const int64_t *positions = arrays[3].buf, nodes = arrays[3].len / sizeof *positions;
    int64_t *cells = number_ends(arrays[1].buf, arrays[1].len / sizeof(Range), arrays[2].buf);
    int64_t *next = cells ? allocate_array(nodes + 1, sizeof *next) : NULL; /* by position: where its next access goes */
    for (const Use *use = first; next && use < end; use++)
        next[positions[use->node] + 1] += cells[2 * use->range] < cells[2 * use->range + 1];
    for (int64_t position = 0; next && position < nodes; position++) next[position + 1] += next[position];
    PyObject *table = next ? PyBytes_FromStringAndSize(NULL, next[nodes] * sizeof(Access)) : NULL;
    Access *accesses = table ? (Access *)PyBytes_AsString(table) : NULL;
    for (const Use *use = first; table && use < end; use++) {
        Access access = {positions[use->node], cells[2 * use->range], cells[2 * use->range + 1], use->writes};
        if (access.start < access.stop) accesses[next[access.node]++] = access;
    }
    free(cells);
    free(next);
    return release_arrays(arrays, 4, table);
}

/* sort_addresses(views) */
PyObject *columns_sort_addresses(PyObject *Py_UNUSED(module), PyObject *views) {
    Py_ssize_t most = PyList_Size(views), count = 0;
    End *starts = most < 0 ? NULL : allocate_array(4 * most, sizeof *starts), *stops = starts + 2 * most;
    if (!starts) return NULL;
    for (Py_ssize_t i = 0; i < most; i++) {
        PyObject *view = PyList_GetItem(views, i);
        const Allocation *allocation = as_allocation(peek(view, root));
        Range range = allocation ? extent_of(view) : (Range){0};
        if (range.start >= range.stop) continue;
        starts[count].address = allocation->address + range.start;
        stops[count++].address = allocation->address + range.stop;
    }
    sort_ends(starts, count);
    sort_ends(stops, count);
    Vector pairs = {0};
    for (Py_ssize_t i = 0; i < count && PUSH(&pairs, End, starts[i].address, stops[i].address);) i++;
    free(starts);
    return to_bytes(&pairs);
}
