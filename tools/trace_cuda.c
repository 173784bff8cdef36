/* Records what libcuda asks of NVIDIA's kernel driver, in the format of `hcq selftest`'s report, for comparison.
 *
 *     cc -O2 -shared -fPIC tools/trace_cuda.c -o trace_cuda.so -ldl -lpthread
 *     nvcc -arch=native tools/trace_cuda_program.cu -o trace_cuda_program
 *     TRACE_CUDA=libcuda.txt LD_PRELOAD=./trace_cuda.so ./trace_cuda_program
 *
 * It logs each ioctl and mmap on a file whose name starts with "nvidia". Whenever the program calls trace_cuda_mark,
 * it also logs what has changed in the host memory that was mapped from nvidiactl, where libcuda keeps its pushbuffers
 * with the QMDs inside; `hcq decode` reads those rows. It alters no call, and reads no register or VRAM. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

enum {
    RM_CONTROL = 0x2A,
    RM_ALLOC = 0x2B,
    PARAMETERS_OFFSET = 16, /* of the pointer, in the arguments of both */
    CONTROL_SIZE_OFFSET = 24,
    ALLOC_BYTES = 384, /* the call need not give a size; this is more than any class that hcq uses */
    UVM_BYTES = 64,    /* nor do UVM's calls */
    UVM_MAP_EXTERNAL_ALLOCATION = 0x21,
    MOST_BYTES = 9264, /* which that one has */
    PATH_BYTES = 256,
    MOST_POOLS = 256,
    MOST_POOL_BYTES = 256 << 20,
    GAP_WORDS = 256,       /* of unchanged words that still belong to one run, since commands hold many zeros */
    TAIL_WORDS = 8,        /* kept after a run, for the same reason */
    MOST_WORDS = 64 << 10, /* of changes at one mark */
};

typedef struct {
    size_t nbytes;
    uint32_t words[MOST_BYTES / 4];
} Block;

typedef struct {
    uintptr_t start, end;
    uint32_t *seen;
} Pool;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static FILE *out;
static Pool pools[MOST_POOLS];
static size_t npools;

__attribute__((constructor)) static void start(void) {
    const char *path = getenv("TRACE_CUDA");
    out = path ? fopen(path, "ae") : stderr;
    if (!out) {
        perror(path);
        exit(1);
    }
}

static const char *last_part(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

static int is_traced(int fd, char path[PATH_BYTES]) {
    char link[32];
    if (!out || fd < 0) return 0;
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    ssize_t length = readlink(link, path, PATH_BYTES - 1);
    path[length < 0 ? 0 : length] = 0;
    return !strncmp(last_part(path), "nvidia", 6);
}

/* Through the kernel and a page at a time, so that a guessed size ends where the memory does instead of crashing. */
static void copy_in(Block *block, uintptr_t address, size_t nbytes) {
    memset(block, 0, sizeof *block);
    if (nbytes > MOST_BYTES) nbytes = MOST_BYTES;
    while (block->nbytes < nbytes) {
        size_t piece = 4096 - (address + block->nbytes) % 4096;
        if (piece > nbytes - block->nbytes) piece = nbytes - block->nbytes;
        struct iovec to = {(char *)block->words + block->nbytes, piece};
        struct iovec from = {(void *)(address + block->nbytes), piece};
        if (process_vm_readv(getpid(), &to, 1, &from, 1, 0) != (ssize_t)piece) return;
        block->nbytes += piece;
    }
}

/* 32-bit words, where 0*9 stands for nine zeros. */
static void print_block(char direction, const char *what, const Block *block) {
    size_t nwords = (block->nbytes + 3) / 4;
    fprintf(out, "  %c %s", direction, what);
    for (size_t index = 0; index < nwords;) {
        size_t zeros = 0;
        while (index + zeros < nwords && !block->words[index + zeros]) zeros++;
        if (zeros > 1) fprintf(out, " 0*%zu", zeros);
        else fprintf(out, " %x", block->words[index]);
        index += zeros > 1 ? zeros : 1;
    }
    fputc('\n', out);
}

static void print_exchange(const char *what, const Block *sent, uintptr_t address) {
    static Block received;
    if (!sent->nbytes) return;
    print_block('>', what, sent);
    copy_in(&received, address, sent->nbytes);
    if (memcmp(received.words, sent->words, sent->nbytes)) print_block('<', what, &received);
}

int ioctl(int fd, unsigned long request, ...) {
    int (*real)(int, unsigned long, ...) = dlsym(RTLD_NEXT, "ioctl");
    va_list rest;
    va_start(rest, request);
    uintptr_t argument = va_arg(rest, uintptr_t);
    va_end(rest);
    char path[PATH_BYTES];
    Block *sent = is_traced(fd, path) ? malloc(2 * sizeof(Block)) : NULL; /* libcuda's threads have small stacks */
    if (!sent) return real(fd, request, argument);

    int is_uvm = !strcmp(last_part(path), "nvidia-uvm");
    int escape = is_uvm ? 0 : _IOC_NR(request);
    size_t uvm_bytes = request == UVM_MAP_EXTERNAL_ALLOCATION ? MOST_BYTES : UVM_BYTES;
    copy_in(&sent[0], argument, is_uvm ? uvm_bytes : _IOC_SIZE(request));
    const uint32_t *words = sent[0].words;
    uintptr_t parameters = 0;
    if (escape == RM_CONTROL || escape == RM_ALLOC) memcpy(&parameters, words + PARAMETERS_OFFSET / 4, 8);
    copy_in(&sent[1], parameters, escape == RM_CONTROL ? words[CONTROL_SIZE_OFFSET / 4] : ALLOC_BYTES);

    int result = real(fd, request, argument), error = errno;

    pthread_mutex_lock(&lock);
    fprintf(out, "ioctl %s %#x", path, (unsigned)request);
    if (escape == RM_CONTROL) fprintf(out, " NV_ESC_RM_CONTROL command %#x", words[2]);
    if (escape == RM_ALLOC) fprintf(out, " NV_ESC_RM_ALLOC class %#x", words[3]);
    if (result < 0) fprintf(out, " failed: %s", strerror(error));
    fputc('\n', out);
    print_exchange("argument", &sent[0], argument);
    print_exchange("parameters", &sent[1], parameters);
    fflush(out);
    pthread_mutex_unlock(&lock);
    free(sent);
    errno = error;
    return result;
}

void *mmap(void *address, size_t nbytes, int protection, int flags, int fd, off_t offset) {
    void *(*real)(void *, size_t, int, int, int, off_t) = dlsym(RTLD_NEXT, "mmap");
    void *result = real(address, nbytes, protection, flags, fd, offset);
    int error = errno;
    char path[PATH_BYTES];
    if (is_traced(fd, path)) {
        pthread_mutex_lock(&lock);
        fprintf(out, "mmap %p %#zx protection %d flags %#x %s at 0x%llx%s\n", result == MAP_FAILED ? address : result,
                nbytes, protection, flags, path, (unsigned long long)offset, result == MAP_FAILED ? " failed" : "");
        fflush(out);
        pthread_mutex_unlock(&lock);
    }
    errno = error;
    return result;
}

void *mmap64(void *, size_t, int, int, int, off64_t) __attribute__((alias("mmap")));

/* What the pool held at the last mark: zeros at first. */
static uint32_t *seen_in(uintptr_t start, uintptr_t end) {
    for (size_t index = 0; index < npools; index++)
        if (pools[index].start == start && pools[index].end == end) return pools[index].seen;
    if (npools == MOST_POOLS || end - start > MOST_POOL_BYTES) return NULL;
    pools[npools] = (Pool){start, end, calloc(end - start, 1)};
    return pools[npools++].seen;
}

static void print_changes(const uint32_t *now, uint32_t *seen, size_t nwords, size_t *room) {
    for (size_t first = 0; first < nwords; first++) {
        if (now[first] == seen[first]) continue;
        size_t last = first;
        for (size_t index = first; index < nwords && index - last <= GAP_WORDS; index++)
            if (now[index] != seen[index]) last = index;
        size_t count = (last + TAIL_WORDS < nwords ? last + TAIL_WORDS + 1 : nwords) - first;
        memcpy(seen + first, now + first, 4 * count);
        size_t shown = count < *room ? count : *room;
        if (shown) fprintf(out, "changed: %zu words%s\n", count, shown < count ? ", not all shown" : "");
        for (size_t index = 0; index < shown; index++) {
            if (index % 8 == 0) fprintf(out, "  %p:", (const void *)(now + first + index));
            fprintf(out, " %08x%s", seen[first + index], index % 8 == 7 || index + 1 == shown ? "\n" : "");
        }
        *room -= shown;
        first += count - 1;
    }
}

/* Call it while the GPU is idle and no other thread frees memory. */
void trace_cuda_mark(const char *label) {
    pthread_mutex_lock(&lock);
    fprintf(out, "---- %s\n", label);
    FILE *maps = fopen("/proc/self/maps", "re");
    char line[2 * PATH_BYTES], access[5];
    size_t room = MOST_WORDS;
    while (maps && fgets(line, sizeof line, maps)) {
        uintptr_t start, end;
        if (sscanf(line, "%lx-%lx %4s", &start, &end, access) != 3) continue;
        if (access[0] != 'r' || strcmp(last_part(line), "nvidiactl\n")) continue;
        uint32_t *seen = seen_in(start, end);
        if (seen) print_changes((const uint32_t *)start, seen, (end - start) / 4, &room);
    }
    if (maps) fclose(maps);
    fflush(out);
    pthread_mutex_unlock(&lock);
}
