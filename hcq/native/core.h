/* hcq's hot path, on CPython's limited API.
 *
 * Every entry point checks first and then commits, holding the GIL and running no Python in between, so threads,
 * finalizers and Ctrl-C never see half a submission. Nothing here waits or encodes: a call that cannot proceed
 * returns an Outcome, and Python idles or words the error. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <structmember.h>

/* The headers of Python 3.12 and 3.13 take these objects to be immortal, even in a build that must also run on 3.11. */
#undef Py_RETURN_NONE
#undef Py_RETURN_TRUE
#undef Py_RETURN_FALSE
#undef Py_RETURN_NOTIMPLEMENTED
#define Py_RETURN_NONE return Py_NewRef(Py_None)
#define Py_RETURN_TRUE return Py_NewRef(Py_True)
#define Py_RETURN_FALSE return Py_NewRef(Py_False)
#define Py_RETURN_NOTIMPLEMENTED return Py_NewRef(Py_NotImplemented)

/* An integer, or a double in the low half. 128 bits hold every 64-bit argument, signed or not, and their products. */
typedef __int128 Value;

static inline double value_as_double(Value value) {
    uint64_t bits = (uint64_t)value;
    double number;
    memcpy(&number, &bits, sizeof number);
    return number;
}

static inline Value value_of_double(double number) {
    uint64_t bits;
    memcpy(&bits, &number, sizeof bits);
    return bits;
}

#define STATUSES(X)                                                        \
    X(DONE)                                                                \
    X(UNUSABLE)  /* closed, faulted, or inherited through a fork */        \
    X(MISMATCH)  /* an argument is not what its binding takes as it is */  \
    X(REFUSED)   /* the derived slot `index` has no value */               \
    X(FREED)     /* the buffer in resource `index` */                      \
    X(UNSET)     /* resource `index` is still a placeholder */             \
    X(OVERLAP)   /* the arguments overlap in a way that has no schedule */ \
    X(NO_IMAGE)  /* the GPU may still read every image */                  \
    X(FULL)      /* a ring or its arena */                                 \
    X(NO_MEMORY)                                                           \
    X(BACKLOG)   /* accepted whole, but longer than its ring: keep pumping */

#define AS_ENUMERATOR(name) name,
typedef enum { STATUSES(AS_ENUMERATOR) } Status;

typedef struct {
    Status status;
    int index;
} Outcome;

/* PEP 590. It is in the limited API from Python 3.12 on, and is the same in 3.11. */
enum { HAVE_VECTORCALL = 1 << 11 };
typedef PyObject *(*Vectorcall)(PyObject *function, PyObject *const *args, size_t count_and_flag, PyObject *keywords);

/* A call's, as Python passes them without making a tuple. */
typedef struct {
    PyObject *const *items;
    Py_ssize_t count;
} Arguments;

/* Sites: `width` bits at bit `bit` of `word` follow `(slot + addend) >> shift`. */

typedef struct {
    int64_t position, width, slot, addend, shift;
} SiteRow; /* as hcq/encoding/image.py notes them */

typedef struct {
    int64_t addend;
    uint32_t word;
    uint8_t bit, width, shift;
    uint8_t whole_words; /* 1 or 2 if it is just that many, else 0 */
} Site;

static inline Site site_of_row(const SiteRow *row) {
    bool is_whole = row->width <= 64 && !(row->position % 32 | row->width % 32 | row->shift);
    return (Site){row->addend, row->position / 32, row->position % 32, row->width, row->shift, is_whole ? row->width / 32 : 0};
}

static inline void site_apply(const Site *site, uint32_t *words, Value value) {
    uint32_t *word = words + site->word;
    __builtin_prefetch(word, 1); /* stores miss the cache one after the other, prefetches side by side */
    uint64_t sum = (uint64_t)value + site->addend;
    if (__builtin_expect(site->whole_words == 2, true)) return (void)memcpy(word, &sum, sizeof sum);
    if (site->whole_words) return (void)(*word = sum);
    uint64_t bits = (uint64_t)((value + site->addend) >> site->shift);
    for (int bit = site->bit, left = site->width; left > 0; bit = 0, word++) {
        int taken = left < 32 - bit ? left : 32 - bit;
        uint32_t mask = (uint32_t)((1ull << taken) - 1) << bit;
        *word = (*word & ~mask) | ((uint32_t)bits << bit & mask);
        bits >>= taken;
        left -= taken;
    }
}

/* ring.c: a hardware queue with its timeline. A submission's ticket is its value on that timeline. */

enum { IMAGE_ALIGNMENT = 256 }; /* as in hcq/encoding/image.py */
enum { PACKET_WORDS = 16, TEMPLATE_WORDS = 96, TEMPLATE_SITES = 12, MAX_PENDING = 4096, NOTED_WAITS = 2, MAX_COMMAND_BUFFERS = 128 };

typedef struct {
    uint32_t words[TEMPLATE_WORDS]; /* its data, which goes to the arena, and then its commands */
    uint32_t data_words, nwords, nsites;
    Site sites[TEMPLATE_SITES];
    uint8_t slots[TEMPLATE_SITES]; /* the data's address, an address, or another operand */
} Template;

typedef struct {
    uint64_t words, entries, arena; /* positions, which never wrap */
} Position;

/* A wait of the user's. */
typedef struct {
    const volatile uint32_t *signal;
    uint32_t value;
} UserWait;

typedef struct {
    Position end;
    PyObject *label;
    UserWait user_waits[NOTED_WAITS]; /* the first that were unmet at submission, for a timeout's message */
} Submission;

typedef struct {
    PyObject_HEAD
    int index; /* in its context */
    uint32_t *words;
    uint64_t nwords, call_words;
    void *write_pointer, *doorbell;
    void (*store_doorbell)(void *context, void *doorbell, uint64_t value, int nbytes);
    void *doorbell_context;

    volatile uint64_t *read_pointer; /* this paragraph: rings that the engine reads directly */
    uint32_t pointer_shift, nop, alignment;
    uint32_t skipped; /* not zero if it holds packets of PACKET_WORDS, each of which is valid once its header is */
    uint32_t *backlog; /* pieces that wait for room, each behind its length */
    size_t backlog_start, backlog_end;

    uint64_t *entries; /* this paragraph: rings that the engine reaches through a FIFO */
    uint64_t nentries, segment;
    uint32_t length_shift, token;
    int read_back;

    char *arena; /* for the data of submissions that have no image of their own */
    uint64_t arena_bytes;
    Position head;
    char *timeline;
    uint64_t submitted, completed;
    uint64_t *awaited; /* by ring: the last ticket that this ring has been told to wait for */
    Submission *submissions;
    Template wait, begin, call, finish;
} Ring;

typedef struct {
    Ring *ring;
    uint64_t ticket;
} Wait;

/* Words outside the images, which are called in place of a piece. */
typedef struct {
    uint64_t address, nwords;
} SharedPiece;

/* The commands of one executable for one ring, and what its next submission must do first. */
typedef struct {
    Ring *ring;
    PyObject *label;
    uint32_t *cuts; /* npieces + 1 word offsets into the image */
    SharedPiece *shared; /* NULL, or by piece: zeros where the image's own words serve */
    uint32_t npieces, longest_piece;
    bool called; /* run in place, not copied */
    const uint32_t *common_packets; /* these two: NULL, or for `packets_stream` */
    uint8_t *packet_sources;
    Wait *waits;
    int nwaits;
} CommandBuffer;

/* Engines compare 32 bits, and AMD does not say whether with a sign, so a timeline leaves the top one clear. */
enum { TIMELINE_BITS = 31 };
static inline uint32_t timeline_value(uint64_t ticket) { return ticket & ((1u << TIMELINE_BITS) - 1); }

/* Orders stores to host memory and to write-combined BAR memory before those that follow. */
static inline void store_fence(void) {
#if defined(__x86_64__)
    __asm__ volatile("sfence" ::: "memory");
#elif defined(__aarch64__)
    __asm__ volatile("dsb st" ::: "memory");
#else
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
#endif
}

volatile uint32_t *timeline_slot(Ring *ring, uint64_t ticket);
uint64_t ring_completed(Ring *ring);
Status ring_admit(const CommandBuffer *commands, uint64_t data_bytes, size_t *backlog_words);
char *ring_take_arena(Ring *ring, uint64_t nbytes, uint64_t alignment);
uint64_t ring_submit(const CommandBuffer *commands, const uint32_t *image, uint32_t *backlog);
void ring_pump(Ring *ring);
void store_doorbell(void *context, void *doorbell, uint64_t value, int nbytes);

static inline bool ring_passed(Ring *ring, uint64_t ticket) {
    return ticket <= ring->completed || ticket <= ring_completed(ring);
}

/* order.c: who must wait for whom. */

typedef struct {
    PyObject_HEAD
    Ring **rings;
    int nrings, capacity; /* whatever is kept by ring has room for those that may be added */
    char usable, mapped; /* mapped: the rings' memory may still be read */
    uint64_t frees;      /* counts explicit frees, so that holders of many buffers need not look at each */
} Context;

typedef struct {
    Ring *ring;
    uint64_t ordered, latest; /* the last ordered work, and the last work of any kind */
} Mark;

/* What work is ordered by: a device with all its memory, or one host allocation. */
typedef struct {
    PyObject_HEAD
    Context *context;
    Mark *marks;
    int nmarks;
    uint64_t visit; /* scratch, for listing each domain once */
    int visit_index;
} Domain;

Mark *domain_mark(Domain *domain, Ring *ring);

/* memory.c */

typedef struct Block Block;
typedef struct Lease Lease;

/* What a buffer and all its views share. */
typedef struct {
    PyObject_HEAD
    Domain *domain;
    uint64_t reach;            /* a bit for each GPU that has it mapped */
    uint64_t seen, seen_twice; /* the last matches that met it so, for finding arguments that share it */
    char freed, captured, host;
    PyObject *device_id; /* names its device among all that are open */
    PyObject *owner;     /* the index of the GPU whose VRAM it is, or None */
    uint64_t address, nbytes;
    Lease *lease;
    PyObject *weak_references;
} Allocation;

enum { BIN_BLOCKS = 256 };

/* Dropped blocks of one size, the oldest first. Those beyond its capacity go to `overflow`. */
typedef struct {
    PyObject_HEAD
    PyObject *overflow, *owner, *device_id, *weak_references;
    unsigned first, count, capacity;
    Block *blocks[BIN_BLOCKS]; /* circular */
} Bin;

PyObject *bin_take(Bin *self, uint64_t nbytes, bool ordered);

/* buffer.c */

/* The core of a buffer or signal. One that is symbolic has no allocation. */
typedef struct {
    PyObject_HEAD
    Allocation *allocation;
    uint64_t address, nbytes;
    PyObject *signature;
    uint64_t seen; /* the last match that met it among overlapping arguments */
} Span;

typedef struct {
    PyObject_HEAD
    PyTypeObject *buffer_class;
    uint64_t nbytes, row_bytes;
    Py_ssize_t length; /* -1 if it has no dimensions */
    PyObject *known, *bin;
} BufferType;

/* Python makes its View only when something asks for it. A stand-in has a view and a capture, and no allocation. */
typedef struct {
    Span span; /* its signature is its BufferType */
    PyObject *view, *capture, *argument, *weak_references;
} Buffer;

PyObject *span_make(PyTypeObject *class, Allocation *allocation, uint64_t address, uint64_t nbytes, PyObject *signature);
PyObject *buffer_make(BufferType *type, Allocation *allocation, uint64_t address);
PyObject *buffer_make_rows(BufferType *type, int64_t count, Allocation *allocation, uint64_t address);
PyObject *buffer_get_view(Buffer *self, void *closure);
bool is_plain_key(PyObject *key);
PyObject *module_is_plain_key(PyObject *module, PyObject *key);

/* spin.c: the start of a wait. */

PyObject *context_spin_for_signal(Context *self, PyObject *args);
PyObject *context_spin_for_tickets(Context *self, PyObject *args);

/* evaluate.c: the program that derives slots from others. */

typedef struct {
    int op, operands[3];
} Step;

int op_by_name(PyObject *name);
bool op_is_constant(int op);
bool evaluate(const Step *step, const Value *values, Value *result);

/* bind.c, executable.c: slots, images and submission. */

#define BINDING_KINDS(X)                                                                                     \
    X(SEQUENCE)   /* a list or tuple (of `type`) of the next `count` bindings */                             \
    X(RECORD)     /* a `type` with the keys in the list `expected`; or a tuple of that list and the items */ \
    X(SLOTS)      /* likewise, where the keys are the slots of `type` */                                     \
    X(CONSTANT)   /* equal to `expected` */                                                                  \
    X(IDENTITY)   /* the object whose id is `count` */                                                       \
    X(INTEGER)                                                                                               \
    X(REAL)       /* a float; an integer too, unless the match is strict */                                  \
    X(DIMENSIONS) /* one to three integers, in three slots */                                                \
    X(ADDRESS)    /* a span, of the BufferType `expected` if that is not None */                             \
    X(DYNAMIC)    /* a span, with the lengths of its dynamic axes in further slots; see `set_lengths`  */    \
    X(POINTER)    /* a span, or None for the null pointer */                                                 \
    X(SAME)       /* the very span that the resource `count` was given */                                    \
    X(RANGE)      /* a span, with its length in a second slot */                                             \
    X(BYTES)      /* `count` bytes, eight to a slot; or a span, if the binding has a resource */
typedef enum { BINDING_KINDS(AS_ENUMERATOR) } BindingKind;

typedef struct {
    int kind, slot, resource;
    Py_ssize_t count;
    uint64_t needs; /* the GPUs that must reach it */
    PyObject *type, *expected; /* borrowed: the Python class keeps them, where the collector sees them */
} Binding;

/* The slots and resources that one command, or one graph call, sets. */
typedef struct {
    int tag, first_slot, first_derived, end_slot, first_resource, end_resource;
    Binding *bindings, *end;
    bool derived; /* its derived slots follow from its inputs, as they do from the first commit on */
} Binder;

/* Remembers the memory behind an address, for ordering and lifetime. */
typedef struct {
    Domain *domain;
    uint64_t ring_mask; /* a bit for each command buffer that touches it, which those 64 apart share */
    Allocation *kept, *dropped;
    PyObject *staged; /* borrowed from the last bind: a span, None for no memory, or NULL for no change */
    bool required;
} Resource;

typedef struct {
    uint64_t changed; /* by the executable's clock, which ticks at each use of an image */
    uint32_t first_site, end_site;
} Slot;

typedef struct {
    Value before;
    uint32_t slot;
} Change;

/* Groups of slots form a list by the time of their last change, so an image finds what it has missed at the front. */
enum { GROUP_SLOTS = 16 };

typedef struct Group {
    uint64_t changed;
    uint32_t suspects; /* a bit for each slot that an image may have missed */
    struct Group *newer, *older;
} Group;

typedef struct {
    uint32_t *words;
    uint64_t refreshed, tickets[];
} Image;

typedef struct {
    Domain *domain;
    uint64_t ring_mask;
} Touch;

#define ORDERS(X)                                                 \
    X(ORDERED)    /* after all earlier work on its domains */     \
    X(SUBMISSION) /* after earlier ordered work on its domains */ \
    X(INTERNAL)   /* after nothing, but before all later work on its domains */
typedef enum { ORDERS(AS_ENUMERATOR) } Order;

typedef struct {
    PyObject_HEAD
    Context *context;
    Domain *usage; /* sees every submission, and so guards the images' memory */
    PyObject *content;
    PyObject *user_waits; /* bytes: for each wait of the user's, the slots of its address and its value */
    int order, in_place;
    Py_ssize_t nbytes, data_bytes, signal_bytes;

    int nslots;
    Step *steps;
    Value *values;
    Change *changes, *end_change; /* those of the bind that is under way */
    bool *is_operand;             /* others are derived from that slot */
    Slot *slots;
    Group *groups, *newest;
    Site *sites;
    uint64_t clock, frees_checked;
    uint64_t shared; /* the last match with an allocation that was met twice, or that some graph has captured */

    int nbinders, nresources, ncommand_buffers, ntouches, nimages, last_image;
    Binder *binders;
    Resource *resources;
    CommandBuffer *command_buffers;
    Touch *touches;
    bool resources_changed;
    char *images; /* side by side, in the order of their last use, circularly */
    Value refused[3]; /* the operands of the step that last failed */
} Executable;

/* At most once for each slot, until the changes are committed or abandoned. */
static inline void slot_set(Executable *self, uint32_t slot, Value value) {
    Value before = self->values[slot];
    if (before == value) return;
    self->values[slot] = value;
    Change *change = self->end_change++;
    change->before = before;
    change->slot = slot;
}

static inline size_t image_size(Executable *self) { return sizeof(Image) + self->ncommand_buffers * sizeof(uint64_t); }

static inline Image *image_at(Executable *self, int index) {
    return (Image *)(self->images + index * image_size(self));
}

typedef enum {
    LENIENT,
    STRICT,  /* an integer is no float */
    PATCH,   /* None changes nothing */
    RESTORE, /* a patch that takes freed buffers too: they were live when recorded, and submitting refuses them */
} Matching;

extern uint64_t matches; /* numbers the calls of bind_match */

bool is_equal(PyObject *object, PyObject *expected);
bool bind_match(Executable *self, const Binder *binder, PyObject *const *arguments, Py_ssize_t count, Matching how);
bool bind_match_launch(Executable *self, PyObject *configuration, Arguments args);
bool bind_find(Executable *self, PyObject *args, Matching how, PyObject **found);
Outcome bind_commit(Executable *self, Binder *binder, bool keep);
void bind_abandon(Executable *self, const Binder *binder);
void slots_commit(Executable *self);
void resource_set(Executable *self, Resource *resource, Allocation *allocation, bool keep);
void image_fill(Executable *self, uint32_t *words, uint64_t address);
Outcome executable_submit(Executable *self);
Outcome executable_run(Executable *self, PyObject *const *arguments, Py_ssize_t count);
int executable_try(Executable *self, PyObject *const *arguments, Py_ssize_t count);
int executable_try_matched(Executable *self);
bool executable_drain(Executable *self);
PyObject *outcome_to_python(Executable *self, Outcome outcome);

/* packets.c */

void packets_write(Ring *ring, const uint32_t *packets, uint64_t nwords);
bool packets_prepare(Executable *self, CommandBuffer *commands);
void packets_stream(const CommandBuffer *commands, const uint32_t *image);

/* result.c: what a graph returns. */

#define PART_KINDS(X)                                                                                               \
    X(FIXED)         /* `detail` */                                                                                 \
    X(RECEIVER)      /* the first argument */                                                                       \
    X(ARGUMENT)      /* the span of the resource `number` */                                                        \
    X(INTEGER_VALUE) /* of `slot` */                                                                                \
    X(REAL_VALUE)                                                                                                   \
    X(VIEW)          /* of the type `detail`, at `offset` plus `slot` in `base` or else in the resource `number` */ \
    X(SHAPED_VIEW)   /* likewise, but of the shape that the next part makes */                                      \
    X(REPEAT)        /* what the part `number` has made */                                                 \
    X(CONTAINER)     /* a tuple of the next `number` parts, passed through `detail` unless that is None */
typedef enum { PART_KINDS(AS_ENUMERATOR) } PartKind;

typedef struct {
    int kind, slot; /* -1 for no slot */
    Py_ssize_t number;
    PyObject *detail, *base;
    long long offset;
} Part;

typedef struct {
    PyObject *bin;
    uint64_t nbytes;
    int is_used;
} Output;

typedef struct {
    PyObject *description; /* all other objects are borrowed from it */
    Part *parts;           /* in preorder */
    Output *outputs;
    Py_ssize_t nparts, noutputs;
} Result;

bool result_init(Result *self, PyObject *description);
void result_clear(Result *self);
PyObject *result_allocate(const Result *self);
PyObject *result_build(const Result *self, Executable *used, PyObject *args, bool must_drain);

/* record.c, columns.c, passes.c and section.c: the inner loops of building a graph. */

/* A launch that Python has checked. It owns `key` and `entry`, which are as in `precedents` and keep the others. */
typedef struct {
    PyObject *key, *entry;
    PyObject *executables, *device_id, *configuration;
    PyObject *node, *given, *check;
    const char *modes;
    uint64_t reach;
} Precedent;

typedef struct {
    PyObject_HEAD
    PyObject *capture; /* only compared */
    PyObject *nodes, *closure, *precedents;
    PyObject *context;         /* of its devices, once it has any */
    PyObject *ordinary, *base; /* by id, the code that the function has been seen to call; the frame that called it */
    Precedent at_hand[64];     /* some of the `precedents` */
    const void *recent[64];    /* some of the objects in `closure` and `ordinary`, which keep them alive */
} Recorder;

int record_launch(Recorder *self, PyObject *executables, PyObject *device_id, PyObject *configuration, Arguments args);
PyObject *record_repeat_launch(PyObject *module, PyObject *args);

/* A node reads or writes the cells from `start` up to `stop`, at least one. Accesses come in the order of their nodes. */
typedef struct {
    int64_t node, start, stop, writes;
} Access;

PyObject *columns_find_kinds(PyObject *module, PyObject *nodes);
PyObject *columns_pick(PyObject *module, PyObject *args);
PyObject *columns_list_uses(PyObject *module, PyObject *args);
PyObject *columns_describe_views(PyObject *module, PyObject *views);
PyObject *columns_find_ring_masks(PyObject *module, PyObject *args);
PyObject *columns_find_cells(PyObject *module, PyObject *args);
PyObject *columns_sort_addresses(PyObject *module, PyObject *views);
PyObject *pass_raise_levels(PyObject *module, PyObject *args);
PyObject *pass_find_conflicts(PyObject *module, PyObject *args);
PyObject *pass_synchronize(PyObject *module, PyObject *args);

/* intercept.c and muting.c */

static inline bool is_in_folder(PyObject *file, PyObject *folder) { return PyUnicode_Tailmatch(file, folder, 0, PY_SSIZE_T_MAX, -1) == 1; }

PyObject *intercept(PyObject *module, PyObject *args);
PyObject *trace_other_threads(PyObject *module, PyObject *args);
PyObject *begin_muting(PyObject *module, PyObject *args);
PyObject *filter_tracing(PyObject *module, PyObject *unused);
PyObject *end_muting(PyObject *module, PyObject *unused);

/* module.c */

#define TYPES(X)                                                                                                       \
    X(ring) X(context) X(domain) X(block) X(lease) X(allocation) X(bin) X(span) X(buffer_type) X(executable) X(kernel) \
    X(launcher) X(replay) X(jit) X(recorder) X(section)
#define DECLARE_TYPE(name)          \
    extern PyType_Spec name##_spec; \
    extern PyTypeObject *name##_type;
TYPES(DECLARE_TYPE)
extern PyType_Spec buffer_spec;

#define NAMES(X) X(__file__) X(_launch) X(start) X(step) X(stop)
#define DECLARE_NAME(name) PyObject *name;
extern struct Names { NAMES(DECLARE_NAME) } names; /* of attributes, interned */

extern PyTypeObject *buffer_type, *numpy_integer, *numpy_floating, *numpy_number, *numpy_dtype;
extern PyTypeObject *launch_type, *view_type; /* Python's own classes, once it has introduced them */

#define MEMBER(type, name, kind) {#name, kind, offsetof(type, name), READONLY, NULL}
#define WEAK_REFERENCES(type) {"__weaklistoffset__", T_PYSSIZET, offsetof(type, weak_references), READONLY, NULL}

/* A capture sends the calls of its own thread to Python, and a profile those of all threads. */
extern int diversions, profiles;
extern _Thread_local Recorder *recorder;
extern _Thread_local bool is_collecting;
static inline bool is_diverted(void) { return diversions && (profiles || recorder); }

static inline size_t hash_address(const void *address, int bits) { return (uintptr_t)address * 0x9E3779B97F4A7C15ull >> (64 - bits); }

void *allocate_array(size_t count, size_t size);
void free_object(void *object);
PyObject *release_arrays(Py_buffer *arrays, int count, PyObject *result);

/* Borrowed, for attributes that their owner stores. Each place of use remembers where the last class had it. */
#define peek(object, name) ({ static Field field; read_field(object, #name, &field); })

typedef struct {
    PyObject *name;
    PyTypeObject *class;
    Py_ssize_t offset; /* 0 unless it is one of the class's `__slots__` */
} Field;

PyObject *look_up_field(PyObject *object, const char *name, Field *field);

static inline PyObject *read_field(PyObject *object, const char *name, Field *field) {
    PyObject *value = object && Py_TYPE(object) == field->class && field->offset ? *(PyObject **)((char *)object + field->offset) : NULL;
    return value || !object ? value : look_up_field(object, name, field);
}

/* Python's classes derive from the core's, so each place of use remembers the last one that did. */
#define is_instance(object, base) ({ static PyTypeObject *last; Py_TYPE(object) == last || derives(Py_TYPE(object), base, &last); })

bool derives(PyTypeObject *class, PyTypeObject *base, PyTypeObject **last);

static inline bool is_buffer(PyObject *object) { return is_instance(object, buffer_type); }
static inline Allocation *as_allocation(PyObject *root) { return is_instance(root, allocation_type) ? (Allocation *)root : NULL; }
