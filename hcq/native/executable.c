/* The Executable type: built from what hcq/runtime/executable.py has linked, which it trusts. */
#include "core.h"

#define ALLOCATE(field, count) ((field) = allocate_array(count, sizeof *(field)))

static bool read_steps(Executable *self, PyObject *rows) {
    int count = self->nslots = PyList_Size(rows);
    if (!ALLOCATE(self->steps, count) || !ALLOCATE(self->values, count) || !ALLOCATE(self->changes, count) ||
        !ALLOCATE(self->is_operand, count) || !ALLOCATE(self->slots, count) ||
        !ALLOCATE(self->groups, count / GROUP_SLOTS + 1))
        return false;
    self->end_change = self->changes;
    for (int i = 0; i < count; i++) {
        PyObject *name;
        unsigned long long first;
        long long second, third;
        if (!PyArg_ParseTuple(PyList_GetItem(rows, i), "UKLL", &name, &first, &second, &third)) return false;
        int op = self->steps[i].op = op_by_name(name);
        if (op < 0) return false;
        if (op_is_constant(op)) self->values[i] = (Value)((unsigned __int128)second << 64 | first);
        else self->steps[i] = (Step){op, {first, second, third}};
        for (int j = 0; j < 3; j++) self->is_operand[self->steps[i].operands[j]] = true;
    }
    return true;
}

/* Group the sites by slot. Each section's positions count from its own start. */
static bool read_sites(Executable *self, PyObject *sections) {
    for (int placing = 0; placing < 2; placing++) {
        for (Py_ssize_t i = 0; i < PyList_Size(sections); i++) {
            PyObject *rows;
            Py_ssize_t offset;
            if (!PyArg_ParseTuple(PyList_GetItem(sections, i), "nY", &offset, &rows)) return false;
            const SiteRow *row = (SiteRow *)PyByteArray_AsString(rows);
            for (const SiteRow *end = row + PyByteArray_Size(rows) / sizeof *row; row < end; row++) {
                uint32_t index = self->slots[row->slot].end_site++;
                if (!placing) continue;
                self->sites[index] = site_of_row(row);
                self->sites[index].word += offset / 4;
            }
        }
        if (placing) break;
        uint32_t total = 0;
        for (Slot *slot = self->slots; slot < self->slots + self->nslots; slot++) {
            slot->first_site = total;
            total += slot->end_site;
            slot->end_site = slot->first_site;
        }
        if (!ALLOCATE(self->sites, total)) return false;
    }
    return true;
}

static bool read_binder(Binder *binder, PyObject *description) {
    PyObject *bindings;
    if (!PyArg_ParseTuple(description, "iiiiiiO!", &binder->tag, &binder->first_slot, &binder->first_derived,
                          &binder->end_slot, &binder->first_resource, &binder->end_resource, &PyTuple_Type, &bindings) ||
        !ALLOCATE(binder->bindings, PyTuple_Size(bindings)))
        return false;
    binder->end = binder->bindings + PyTuple_Size(bindings);
    for (Binding *each = binder->bindings; each < binder->end; each++)
        if (!PyArg_ParseTuple(PyTuple_GetItem(bindings, each - binder->bindings), "iiniKOO", &each->kind,
                              &each->slot, &each->count, &each->resource, &each->needs, &each->type, &each->expected))
            return false;
    return true;
}

static bool read_resource(Executable *self, Resource *resource, PyObject *description) {
    PyObject *content;
    int required;
    if (!PyArg_ParseTuple(description, "KpO", &resource->ring_mask, &required, &content)) return false;
    resource->required = required;
    if (Py_TYPE(content) == domain_type) resource->domain = (Domain *)Py_NewRef(content);
    else if (content != Py_None) resource_set(self, resource, (Allocation *)content, true);
    return true;
}

/* `held` has a ring mask for each allocation, and those come last. */
static bool read_resources(Executable *self, PyObject *resources, PyObject *held) {
    Py_ssize_t count = PyList_Size(resources) + PyDict_Size(held), position = 0;
    if (!ALLOCATE(self->resources, count) || !ALLOCATE(self->touches, count)) return false;
    for (int i = 0; i < PyList_Size(resources); i++)
        if (!read_resource(self, &self->resources[self->nresources++], PyList_GetItem(resources, i))) return false;
    for (PyObject *allocation, *mask; PyDict_Next(held, &position, &allocation, &mask);) {
        Resource *resource = &self->resources[self->nresources++];
        resource->ring_mask = PyLong_AsUnsignedLongLongMask(mask);
        resource_set(self, resource, (Allocation *)allocation, true);
        ((Allocation *)allocation)->captured = true;
    }
    return true;
}

static bool read_commands(Executable *self, CommandBuffer *commands, PyObject *description) {
    PyObject *label;
    const char *cuts, *shared;
    Py_ssize_t nbytes, shared_bytes;
    int called;
    if (!PyArg_ParseTuple(description, "O!Oy#y#p", ring_type, &commands->ring, &label, &cuts, &nbytes, &shared, &shared_bytes,
                          &called) ||
        (shared_bytes && !ALLOCATE(commands->shared, shared_bytes / sizeof(SharedPiece))) ||
        !ALLOCATE(commands->cuts, nbytes / 4) || !ALLOCATE(commands->waits, self->context->capacity))
        return false;
    commands->label = Py_NewRef(label);
    commands->called = called;
    commands->npieces = nbytes / 4 - 1;
    memcpy(commands->cuts, cuts, nbytes);
    if (shared_bytes) memcpy(commands->shared, shared, shared_bytes);
    for (uint32_t *cut = commands->cuts; cut < commands->cuts + commands->npieces; cut++)
        if (cut[1] - cut[0] > commands->longest_piece) commands->longest_piece = cut[1] - cut[0];
    return packets_prepare(self, commands);
}

/* The new image goes right after the last one used, where the oldest is looked for. */
static bool add_image(Executable *self, uint32_t *words) {
    char *images = realloc(self->images, (self->nimages + 1) * image_size(self));
    if (!images) return PyErr_NoMemory(), false;
    self->images = images;
    int place = self->nimages ? self->last_image + 1 : 0;
    Image *image = image_at(self, place);
    memmove(image_at(self, place + 1), image, (self->nimages++ - place) * image_size(self));
    memset(image, 0, image_size(self));
    image->words = words;
    image->refreshed = self->clock++;
    image_fill(self, words, (uintptr_t)words);
    return true;
}

static int executable_init(Executable *self, PyObject *args, PyObject *kwargs) {
    static char *names[] = {"context", "usage", "content", "binders", "order", "in_place", "data_bytes",
                            "signal_bytes", "rows", "sites", "resources", "held", "command_buffers", "user_waits", NULL};
    PyObject *context, *usage, *content, *binders, *rows, *sites, *resources, *held, *command_buffers, *user_waits;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "O!O!YO!ipnnO!O!O!O!O!S", names, context_type, &context, domain_type,
                                     &usage, &content, &PyTuple_Type, &binders, &self->order, &self->in_place,
                                     &self->data_bytes, &self->signal_bytes, &PyList_Type, &rows, &PyList_Type, &sites,
                                     &PyList_Type, &resources, &PyDict_Type, &held, &PyList_Type, &command_buffers, &user_waits))
        return -1;
    self->context = (Context *)Py_NewRef(context);
    self->usage = (Domain *)Py_NewRef(usage);
    self->content = Py_NewRef(content);
    self->user_waits = Py_NewRef(user_waits);
    self->nbytes = PyByteArray_Size(content);
    self->clock = 1;
    self->resources_changed = true;
    self->frees_checked = UINT64_MAX;
    if (!read_steps(self, rows) || !read_sites(self, sites) || !ALLOCATE(self->binders, PyTuple_Size(binders)) ||
        !ALLOCATE(self->command_buffers, PyList_Size(command_buffers)))
        return -1;
    for (int i = 0; i < PyTuple_Size(binders); i++)
        if (!read_binder(&self->binders[self->nbinders++], PyTuple_GetItem(binders, i))) return -1;
    if (!read_resources(self, resources, held)) return -1;
    for (int i = 0; i < PyList_Size(command_buffers); i++)
        if (!read_commands(self, &self->command_buffers[self->ncommand_buffers++], PyList_GetItem(command_buffers, i)))
            return -1;
    if (self->in_place) return 0;
    uint32_t *words = allocate_array(self->nbytes, 1); /* its one image, which no GPU sees: it is copied out */
    if (words && add_image(self, words)) return 0;
    free(words);
    return -1;
}

static void executable_dealloc(Executable *self) {
    for (int i = 0; i < self->nbinders; i++) free(self->binders[i].bindings);
    for (int i = 0; i < self->nresources; i++) {
        Py_XDECREF((PyObject *)self->resources[i].domain);
        Py_XDECREF((PyObject *)self->resources[i].kept);
    }
    for (int i = 0; i < self->ncommand_buffers; i++) {
        Py_XDECREF(self->command_buffers[i].label);
        free(self->command_buffers[i].cuts);
        free(self->command_buffers[i].shared);
        free(self->command_buffers[i].waits);
        free(self->command_buffers[i].packet_sources);
    }
    if (!self->in_place && self->nimages) free(image_at(self, 0)->words);
    void *arrays[] = {self->steps, self->values, self->changes, self->is_operand, self->slots, self->groups,
                      self->sites, self->resources, self->images, self->binders, self->command_buffers, self->touches};
    for (size_t i = 0; i < sizeof arrays / sizeof *arrays; i++) free(arrays[i]);
    Py_XDECREF(self->content);
    Py_XDECREF(self->user_waits);
    Py_XDECREF((PyObject *)self->usage);
    Py_XDECREF((PyObject *)self->context);
    free_object(self);
}

PyObject *outcome_to_python(Executable *self, Outcome outcome) {
    if (outcome.status == DONE) Py_RETURN_NONE;
    Py_ssize_t nbytes = outcome.status == REFUSED ? sizeof self->refused : 0;
    return Py_BuildValue("iiN", outcome.status, outcome.index, PyBytes_FromStringAndSize((char *)self->refused, nbytes));
}

static PyObject *method_run(Executable *self, PyObject *const *arguments, Py_ssize_t count) {
    return outcome_to_python(self, executable_run(self, arguments, count));
}

static PyObject *method_try_run(Executable *self, PyObject *const *arguments, Py_ssize_t count) {
    int has_run = executable_try(self, arguments, count);
    return has_run < 0 ? NULL : PyBool_FromLong(has_run);
}

static PyObject *method_submit(Executable *self, PyObject *Py_UNUSED(unused)) {
    return outcome_to_python(self, executable_submit(self));
}

static PyObject *method_try_submit(Executable *self, PyObject *Py_UNUSED(unused)) {
    return outcome_to_python(self, is_diverted() ? (Outcome){MISMATCH, 0} : executable_submit(self));
}

/* The arguments are a binder's index, its tag, and its own. */
static PyObject *patch(Executable *self, PyObject *const *arguments, Py_ssize_t count, Matching how) {
    int overflow;
    long long index = count >= 2 && PyLong_CheckExact(arguments[0]) ? PyLong_AsLongLongAndOverflow(arguments[0], &overflow) : -1;
    if (!self->context->usable) return outcome_to_python(self, (Outcome){UNUSABLE, 0});
    if (index < 0 || index >= self->nbinders || self->binders[index].tag != PyLong_AsLong(arguments[1]) ||
        !bind_match(self, &self->binders[index], arguments + 2, count - 2, how))
        return outcome_to_python(self, (Outcome){MISMATCH, 0});
    return outcome_to_python(self, bind_commit(self, &self->binders[index], true));
}

static PyObject *method_update(Executable *self, PyObject *const *arguments, Py_ssize_t count) {
    return patch(self, arguments, count, PATCH);
}

static PyObject *method_restore(Executable *self, PyObject *const *arguments, Py_ssize_t count) {
    return patch(self, arguments, count, RESTORE);
}

static void hold(Executable *self, int index, Allocation *allocation) {
    resource_set(self, &self->resources[index], allocation, true);
    Py_CLEAR(self->resources[index].dropped);
}

/* adopt(earlier, skipped) takes over the arguments of an executable that was linked from the first of the same
 * commands, but for those whose indices are in the set. */
static PyObject *method_adopt(Executable *self, PyObject *args) {
    Executable *earlier;
    PyObject *skipped;
    if (!PyArg_ParseTuple(args, "OO!", &earlier, &PySet_Type, &skipped)) return NULL;
    self->frees_checked = UINT64_MAX;
    for (int index = 0; index < earlier->nbinders; index++) {
        PyObject *key = PyLong_FromLong(index);
        int is_skipped = key ? PySet_Contains(skipped, key) : -1;
        Py_XDECREF(key);
        if (is_skipped < 0) return NULL;
        if (is_skipped) continue;
        Binder *own = &self->binders[index], *other = &earlier->binders[index];
        for (int i = 0; i < own->first_derived - own->first_slot; i++)
            slot_set(self, own->first_slot + i, earlier->values[other->first_slot + i]);
        bind_commit(self, own, true); /* the same checks have passed before */
        for (int i = 0; i < own->end_resource - own->first_resource; i++)
            hold(self, own->first_resource + i, earlier->resources[other->first_resource + i].kept);
    }
    Py_RETURN_NONE;
}

/* Let go of the buffers among its arguments. It is submitted again only once it has adopted others. */
static PyObject *method_release(Executable *self, PyObject *Py_UNUSED(unused)) {
    for (Binder *binder = self->binders; binder < self->binders + self->nbinders; binder++)
        for (int i = binder->first_resource; i < binder->end_resource; i++) hold(self, i, NULL);
    Py_RETURN_NONE;
}

/* inputs(binder) gives the values of its input slots, and an allocation or None for each of its resources. */
static PyObject *method_inputs(Executable *self, PyObject *index) {
    const Binder *binder = &self->binders[PyLong_AsLong(index)];
    PyObject *allocations = PyTuple_New(binder->end_resource - binder->first_resource);
    for (Py_ssize_t i = 0; allocations && i < Py_SIZE(allocations); i++) {
        PyObject *kept = (PyObject *)self->resources[binder->first_resource + i].kept;
        PyTuple_SetItem(allocations, i, Py_NewRef(kept ? kept : Py_None));
    }
    Py_ssize_t nbytes = (binder->first_derived - binder->first_slot) * sizeof(Value);
    return Py_BuildValue("y#N", (char *)(self->values + binder->first_slot), nbytes, allocations);
}

/* relocate(slot, resource, allocation) gives an input that no call sets the address of an allocation, or takes it away. */
static PyObject *method_relocate(Executable *self, PyObject *args) {
    int slot, index;
    PyObject *content;
    if (!PyArg_ParseTuple(args, "iiO", &slot, &index, &content)) return NULL;
    Allocation *allocation = content == Py_None ? NULL : (Allocation *)content;
    if (allocation) slot_set(self, slot, allocation->address);
    slots_commit(self);
    self->binders->derived = false;
    hold(self, index, allocation);
    Py_RETURN_NONE;
}

static PyObject *method_add_image(Executable *self, PyObject *address) {
    uint32_t *words = PyLong_AsVoidPtr(address);
    return words && add_image(self, words) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *method_snapshot(Executable *self, PyObject *Py_UNUSED(unused)) {
    PyObject *snapshot = PyByteArray_FromStringAndSize(NULL, self->nbytes);
    if (snapshot && self->nbytes) image_fill(self, (uint32_t *)PyByteArray_AsString(snapshot), 0);
    return snapshot;
}

/* evaluate(*arguments) gives every slot's value, or the outcome that stopped it. Nothing is submitted. */
static PyObject *method_evaluate(Executable *self, PyObject *const *arguments, Py_ssize_t count) {
    Outcome outcome = {MISMATCH, 0};
    if (bind_match(self, self->binders, arguments, count, LENIENT)) outcome = bind_commit(self, self->binders, false);
    if (outcome.status != DONE) return outcome_to_python(self, outcome);
    return PyBytes_FromStringAndSize((char *)self->values, self->nslots * sizeof(Value));
}

static PyMethodDef executable_methods[] = {
    {"run", (PyCFunction)(void (*)(void))method_run, METH_FASTCALL, NULL},
    {"try_run", (PyCFunction)(void (*)(void))method_try_run, METH_FASTCALL, NULL},
    {"update", (PyCFunction)(void (*)(void))method_update, METH_FASTCALL, NULL},
    {"restore", (PyCFunction)(void (*)(void))method_restore, METH_FASTCALL, NULL},
    {"evaluate", (PyCFunction)(void (*)(void))method_evaluate, METH_FASTCALL, NULL},
    {"submit", (PyCFunction)method_submit, METH_NOARGS, NULL},
    {"try_submit", (PyCFunction)method_try_submit, METH_NOARGS, NULL},
    {"adopt", (PyCFunction)method_adopt, METH_VARARGS, NULL},
    {"release", (PyCFunction)method_release, METH_NOARGS, NULL},
    {"inputs", (PyCFunction)method_inputs, METH_O, NULL},
    {"relocate", (PyCFunction)method_relocate, METH_VARARGS, NULL},
    {"add_image", (PyCFunction)method_add_image, METH_O, NULL},
    {"snapshot", (PyCFunction)method_snapshot, METH_NOARGS, NULL},
    {0},
};

PyType_Spec executable_spec = {
    "hcq.native.core.Executable", sizeof(Executable), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    (PyType_Slot[]){{Py_tp_init, executable_init}, {Py_tp_dealloc, executable_dealloc},
                    {Py_tp_methods, executable_methods}, {0}},
};
