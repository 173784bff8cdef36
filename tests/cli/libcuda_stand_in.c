/* Enough of libcuda for tools/compare_cuda.py to run through cuda-bindings. Its one kernel, `mix`, runs on the CPU. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, INVALID_VALUE = 1, MOST_NODES = 100 };

typedef struct {
    void *function;
    unsigned grid[3], block[3], shared;
    void **arguments;
} Parameters; /* the start of CUDA_KERNEL_NODE_PARAMS */

typedef struct {
    unsigned threads, *out, *a, *b;
} Node;

typedef struct {
    size_t count;
    Node nodes[MOST_NODES];
} Graph;

static char context, module, function, stream; /* their addresses are the handles */

static int read_node(Node *node, const Parameters *given) {
    const unsigned *grid = given->grid, *block = given->block;
    if (given->function != &function || grid[0] * grid[1] * grid[2] * block[1] * block[2] != 1) return INVALID_VALUE;
    unsigned ***arguments = (unsigned ***)given->arguments;
    *node = (Node){block[0], *arguments[0], *arguments[1], *arguments[2]};
    return SUCCESS;
}

static int run(const Node *nodes, size_t count, void *on) {
    for (const Node *node = nodes; on == &stream && node < nodes + count; node++)
        for (unsigned i = 0; i < node->threads; i++) node->out[i] = 3 * node->a[i] + node->b[i];
    return on == &stream ? SUCCESS : INVALID_VALUE;
}

static int give(void **out, void *value) { return (*out = value) ? SUCCESS : INVALID_VALUE; }

int cuGetProcAddress_v2(const char *name, void **out, int version, uint64_t flags, int *status) {
    Dl_info self;
    dladdr(&context, &self);
    *out = dlsym(dlopen(self.dli_fname, RTLD_NOW), name);
    return SUCCESS;
}

int cuInit(unsigned flags) { return flags; }
int cuDeviceGet(int *device, int index) { return *device = index; }
int cuDeviceGetName(char *name, int room, int device) { return snprintf(name, room, "a stand-in") < 0; }
int cuDevicePrimaryCtxRetain(void **out, int device) { return give(out, &context); }
int cuCtxSetCurrent(void *given) { return given != &context; }
int cuModuleLoadData(void **out, const char *image) { return give(out, memcmp(image, "\177ELF", 4) ? NULL : &module); }
int cuModuleGetFunction(void **out, void *in, const char *name) { return in != &module || strcmp(name, "mix") || give(out, &function); }
int cuStreamCreate(void **out, unsigned flags) { return give(out, &stream); }
int cuStreamSynchronize(void *on) { return on != &stream; }
int cuMemAlloc(void **out, size_t nbytes) { return give(out, malloc(nbytes)); }
int cuMemHostAlloc(void **out, size_t nbytes, unsigned flags) { return give(out, malloc(nbytes)); }
int cuMemcpyAsync(void *dest, const void *src, size_t nbytes, void *on) { return on != &stream || !memcpy(dest, src, nbytes); }
int cuGraphCreate(void **out, unsigned flags) { return give(out, calloc(1, sizeof(Graph))); }
int cuGraphInstantiateWithFlags(void **out, Graph *graph, uint64_t flags) { return give(out, graph); }
int cuGraphExecKernelNodeSetParams(Graph *graph, Node *node, const Parameters *given) { return read_node(node, given); }
int cuGraphLaunch(Graph *graph, void *on) { return run(graph->nodes, graph->count, on); }

/* Takes only chains. */
int cuGraphAddKernelNode(Node **out, Graph *graph, Node **after, size_t count, const Parameters *given) {
    if (graph->count == MOST_NODES || count != (graph->count > 0)) return INVALID_VALUE;
    *out = &graph->nodes[graph->count++];
    return count && *after != *out - 1 ? INVALID_VALUE : read_node(*out, given);
}

int cuLaunchKernel(void *kernel, unsigned gx, unsigned gy, unsigned gz, unsigned x, unsigned y, unsigned z, unsigned shared,
                   void *on, void **arguments, void **extra) {
    Node node;
    return extra || read_node(&node, &(Parameters){kernel, {gx, gy, gz}, {x, y, z}, shared, arguments}) || run(&node, 1, on);
}
