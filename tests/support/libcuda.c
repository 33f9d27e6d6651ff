/* A stand-in for libcuda. Device memory is host memory, and calls are logged as JSON lines.
 *
 * It runs one kernel, vector_add. The environment makes it play other machines:
 *   STANDIN_VERSION, STANDIN_GPUS, STANDIN_CAPABILITY, STANDIN_POOLS, STANDIN_FREE_MIB    what it is
 *   STANDIN_INIT_ERROR, STANDIN_CONTEXT_ERROR, STANDIN_STUB, STANDIN_WRONG_SUMS    how it is broken
 * -DANCIENT builds a driver from before CUDA 12, and -DDO_NOTHING one whose launch returns at once.
 */
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { OK, INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, INVALID_CONTEXT = 201, NOT_FOUND = 500, NOT_READY = 600, CAPTURE_UNSUPPORTED = 900, CAPTURE_IMPLICIT = 906 };

/* Tests read and write these. */
int standin_param_count, standin_param_sizes[8192];
int standin_max_threads = 1024, standin_static_shared, standin_required_cluster;
int standin_busy, standin_live, standin_contexts, standin_started;
uintptr_t standin_capturing;
int standin_capture_blocks;  /* the captured stream synchronizes with the default one */
char standin_failing[64];
int standin_failure;
int standin_countdown;       /* the call that brings it to 0 fails with standin_failure */
const char* standin_victim;  /* that call's name */
int standin_sticky;          /* while set, all that needs a context fails with it */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static __thread uintptr_t context; /* the device's ordinal plus one */
static __thread int capture_mode;
static pid_t owner;
static char* journal;
static size_t journal_length;
static FILE* journal_file;

static int setting(const char* name, int otherwise) {
    const char* text = getenv(name);
    return text ? atoi(text) : otherwise;
}

static void note(const char* format, ...) {
#ifndef DO_NOTHING
    va_list values;
    va_start(values, format);
    pthread_mutex_lock(&lock);
    if (!journal_file) journal_file = open_memstream(&journal, &journal_length);
    vfprintf(journal_file, format, values);
    fputc('\n', journal_file);
    pthread_mutex_unlock(&lock);
    va_end(values);
#endif
}

/* The log so far, which stays valid until the next call. */
const char* standin_take_log(void) {
    static char* taken;
    pthread_mutex_lock(&lock);
    free(taken);
    taken = NULL;
    if (journal_file) {
        fclose(journal_file);
        journal_file = NULL;
        taken = journal;
    }
    pthread_mutex_unlock(&lock);
    return taken ? taken : "";
}

int standin_watches_gil; /* logs each call that is made while it is held */
extern int PyGILState_Check(void) __attribute__((weak));

static int injected(const char* name) {
#ifndef DO_NOTHING
    if (standin_watches_gil && PyGILState_Check()) note("{\"call\": \"with the GIL\", \"name\": \"%s\"}", name);
    if (standin_countdown && !--standin_countdown) return standin_victim = name, standin_failure;
#endif
    return OK;
}
static int gate(const char* name, int needs_context) {
    if (owner != getpid()) return NOT_INITIALIZED;
    if (!strcmp(name, standin_failing)) return standin_failure;
    if (needs_context && standin_sticky) return standin_sticky;
    return needs_context && !context ? INVALID_CONTEXT : injected(name);
}
#define REFUSE(code) for (int refusal = code; refusal;) return refusal
#ifdef DO_NOTHING
#define ENTER(needs_context)
#else
#define ENTER(needs_context) REFUSE(gate(__func__, needs_context))
#endif
#define USE(stream) REFUSE(!stream && standin_capturing && standin_capture_blocks ? CAPTURE_IMPLICIT : OK)
#define MAY_FAIL REFUSE(injected(__func__))
/* Like close(), a call that destroys a handle has done so even when it reports an error. */
#define DESTROYED (COUNT(-1), injected(__func__))
#define COUNT(change) __atomic_add_fetch(&standin_live, change, __ATOMIC_SEQ_CST)

int cuInit(unsigned flags) {
    MAY_FAIL;
    if (owner && owner != getpid()) return NOT_INITIALIZED;
    if (setting("STANDIN_INIT_ERROR", 0)) return setting("STANDIN_INIT_ERROR", 0);
    owner = getpid();
    standin_started = 1;
    return setting("STANDIN_GPUS", 2) ? OK : 100;
}
int cuDriverGetVersion(int* version) { MAY_FAIL; return *version = setting("STANDIN_VERSION", 13000), OK; }
static int cuGetErrorName(int code, const char** name) {
    static __thread char text[40];
    MAY_FAIL;
    snprintf(text, sizeof text, "STANDIN_ERROR_%d", code);
    return *name = text, OK;
}
static int cuGetErrorString(int code, const char** text) { MAY_FAIL; return *text = "as arranged", OK; }

/* Devices and contexts */

static int cuDeviceGetCount(int* count) { ENTER(0); return *count = setting("STANDIN_GPUS", 2), OK; }
static int cuDeviceGet(int* device, int ordinal) { ENTER(0); return *device = ordinal, OK; }
static int cuDeviceGetName(char* name, int length, int device) { ENTER(0); return snprintf(name, length, "Stand-in"), OK; }
static int cuDeviceTotalMem(size_t* bytes, int device) { ENTER(0); return *bytes = 1ull << 32, OK; }
static int cuDeviceGetAttribute(int* value, int attribute, int device) {
    ENTER(0);
    int capability = setting("STANDIN_CAPABILITY", 90);
    switch (attribute) {
        case 8: return *value = 49152, OK;
        case 10: return *value = 32, OK;
        case 16: return *value = 4, OK;
        case 38: return *value = 1 << 16, OK;
        case 75: return *value = capability / 10, OK;
        case 76: return *value = capability % 10, OK;
        case 95: return *value = 1, OK;
        case 97: return *value = 232448, OK;
        case 115: return *value = setting("STANDIN_POOLS", 1), OK;
        case 120: return *value = capability >= 90, OK;
    }
    return INVALID_VALUE;
}
static int cuDevicePrimaryCtxRetain(uintptr_t* result, int device) {
    ENTER(0);
    if (setting("STANDIN_CONTEXT_ERROR", 0)) return setting("STANDIN_CONTEXT_ERROR", 0);
    standin_contexts |= 1 << device;
    return *result = device + 1, OK;
}
static int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
    MAY_FAIL;
    return *flags = 0, *active = standin_contexts >> device & 1, OK;
}
int cuCtxGetCurrent(uintptr_t* result) { MAY_FAIL; return *result = context, OK; }
int cuCtxSetCurrent(uintptr_t chosen) { ENTER(0); return context = chosen, OK; }
static int cuCtxGetDevice(int* device) { ENTER(1); return *device = context - 1, OK; }
static int cuCtxRecordEvent(uintptr_t in, void* event) { ENTER(1); return standin_capturing ? CAPTURE_UNSUPPORTED : OK; }
static int cuCtxWaitEvent(uintptr_t in, void* event) { ENTER(1); return standin_capturing ? CAPTURE_UNSUPPORTED : OK; }
static int cuCtxSynchronize(void) { ENTER(1); return standin_capturing ? CAPTURE_UNSUPPORTED : (note("{\"call\": \"sync device\"}"), OK); }

/* Memory */

static struct range { char* start; size_t size; int device; /* -1 if pinned */ } ranges[1 << 14];
static int range_count;

void standin_register(char* start, size_t size, int device) {
    pthread_mutex_lock(&lock);
    ranges[range_count++] = (struct range){start, size, device};
    pthread_mutex_unlock(&lock);
}
int standin_forget(char* start) {
    int found = 0;
    pthread_mutex_lock(&lock);
    for (int i = range_count - 1; i >= 0 && !found; i--)
        if (ranges[i].start == start) ranges[i] = ranges[--range_count], found = 1;
    pthread_mutex_unlock(&lock);
    return found;
}
static struct range find(const char* address, size_t size) {
    struct range found = {0};
    pthread_mutex_lock(&lock);
    for (int i = 0; i < range_count; i++)
        if (ranges[i].start <= address && address + size <= ranges[i].start + ranges[i].size) found = ranges[i];
    pthread_mutex_unlock(&lock);
    return found;
}
static int allocate(char** address, size_t size, int device) {
    if (!size) return INVALID_VALUE;
    if (size > 1ull << 32 || posix_memalign((void**)address, 256, size)) return OUT_OF_MEMORY;
    memset(*address, 0xCD, size);
    standin_register(*address, size, device);
    return COUNT(1), OK;
}
static int release(char* address, long stream) {
    if (!standin_forget(address)) abort();
    note("{\"call\": \"free\", \"address\": %lu, \"stream\": %ld}", (uintptr_t)address, stream);
    free(address);
    return COUNT(-1), OK;
}
static int cuMemGetInfo(size_t* free, size_t* total) { ENTER(1); return *free = (size_t)setting("STANDIN_FREE_MIB", 3072) << 20, *total = 1ull << 32, OK; }
static int cuMemAlloc(char** address, size_t size) { ENTER(1); return allocate(address, size, context - 1); }
static int cuMemAllocAsync(char** address, size_t size, uintptr_t stream) {
    ENTER(1);
    USE(stream);
    note("{\"call\": \"allocate\", \"stream\": %lu}", stream);
    return allocate(address, size, context - 1);
}
static int cuMemHostAlloc(char** address, size_t size, unsigned flags) { ENTER(1); return allocate(address, size, -1); }
/* Like the real one, it waits for the device. One byte is freed only for that, and is gone even after an error. */
static int cuMemFree(char* address) {
    if (find(address, 1).size == 1 && setting("STANDIN_POOLS", 1)) {
        standin_forget(address), free(address), COUNT(-1);
        ENTER(1);
        return note("{\"call\": \"sync device\"}"), OK;
    }
    ENTER(1);
    return release(address, -1);
}
static int cuMemFreeHost(char* address) { ENTER(1); return release(address, -1); }
static int cuMemFreeAsync(char* address, long stream) { ENTER(1); return release(address, stream); }
static int cuMemHostGetDevicePointer(char** address, char* host, unsigned flags) {
    ENTER(1);
    return find(host, 1).device == -1 ? (*address = host, OK) : INVALID_VALUE;
}
static int cuPointerGetAttributes(unsigned count, int* attributes, int** values, char* address) {
    ENTER(0);
    struct range range = find(address, 1);
    for (unsigned i = 0; i < count; i++)
        *values[i] = attributes[i] == 2 ? (!range.start ? 0 : range.device < 0 ? 1 : 2) : range.start ? range.device : -2;
    return OK;
}
static int copy(char* target, const char* source, size_t size, uintptr_t stream, int valid) {
    if (!valid) return INVALID_VALUE;
    note("{\"call\": \"copy\", \"stream\": %lu}", stream);
    return memcpy(target, source, size), OK;
}
static int cuMemcpyHtoDAsync(char* target, char* source, size_t size, uintptr_t stream) {
    ENTER(1);
    return copy(target, source, size, stream, find(target, size).size > 0);
}
static int cuMemcpyDtoHAsync(char* target, char* source, size_t size, uintptr_t stream) {
    ENTER(1);
    return copy(target, source, size, stream, find(source, size).size > 0);
}
static int cuMemcpyAsync(char* target, char* source, size_t size, uintptr_t stream) {
    ENTER(1);
    int apart = (size_t)labs(target - source) >= size;
    return copy(target, source, size, stream, apart && find(target, size).size && find(source, size).size);
}
static int set(char* target, unsigned value, size_t width, size_t count, uintptr_t stream) {
    if ((uintptr_t)target % width || !find(target, width * count).size) return INVALID_VALUE;
    note("{\"call\": \"fill\", \"stream\": %lu}", stream);
    for (size_t i = 0; i < count; i++) memcpy(target + i * width, &value, width);
    return OK;
}
static int cuMemsetD8Async(char* at, unsigned char value, size_t n, uintptr_t s) { ENTER(1); return set(at, value, 1, n, s); }
static int cuMemsetD16Async(char* at, unsigned short value, size_t n, uintptr_t s) { ENTER(1); return set(at, value, 2, n, s); }
static int cuMemsetD32Async(char* at, unsigned value, size_t n, uintptr_t s) { ENTER(1); return set(at, value, 4, n, s); }

/* Streams and events */

struct event { uintptr_t stream; double ms; };

/* A created stream's handle ends in its context. Tests make up smaller ones, which belong to whichever is current. */
enum { FIRST_STREAM = 0x100000 };

static int cuStreamCreateWithPriority(uintptr_t* stream, unsigned flags, int priority) {
    static uintptr_t next = FIRST_STREAM;
    ENTER(1);
    *stream = __atomic_add_fetch(&next, 16, __ATOMIC_SEQ_CST) + context;
    return COUNT(1), OK;
}
static int cuStreamDestroy(uintptr_t stream) {
    return note("{\"call\": \"destroy stream\", \"stream\": %lu}", stream), DESTROYED;
}
static int cuStreamSynchronize(uintptr_t stream) {
    ENTER(1);
    USE(stream);
    if (stream && stream == standin_capturing) return CAPTURE_UNSUPPORTED;
    return note("{\"call\": \"sync\", \"stream\": %lu}", stream), OK;
}
static int cuStreamQuery(uintptr_t stream) { ENTER(1); return standin_busy ? NOT_READY : OK; }
static int cuStreamGetId(uintptr_t stream, uint64_t* id) {
    ENTER(1);
    if (stream && stream == standin_capturing) return CAPTURE_UNSUPPORTED;
    return *id = stream == 2 ? (uintptr_t)&context : stream, OK;
}
static int cuStreamGetCtx(uintptr_t stream, uintptr_t* result) { ENTER(1); return *result = stream > FIRST_STREAM ? stream % 16 : context, OK; }
static int cuStreamGetGreenCtx(uintptr_t stream, void** green) { ENTER(1); return *green = NULL, OK; }
static int cuStreamWaitEvent(uintptr_t stream, struct event* event, unsigned flags) {
    ENTER(1);
    return note("{\"call\": \"wait\", \"stream\": %lu, \"for\": %lu}", stream, event->stream), OK;
}
static int cuStreamIsCapturing(uintptr_t stream, int* status) {
    ENTER(0);
    USE(stream);
    return *status = stream && stream == standin_capturing, OK;
}
int cuThreadExchangeStreamCaptureMode(int* mode) {
    MAY_FAIL;
    int previous = capture_mode;
    return capture_mode = *mode, *mode = previous, OK;
}
static int cuEventCreate(struct event** event, unsigned flags) { ENTER(1); return *event = calloc(1, sizeof **event), COUNT(1), OK; }
static int cuEventDestroy(struct event* event) { return free(event), DESTROYED; }
static int cuEventRecord(struct event* event, uintptr_t stream) {
    struct timespec now;
#ifdef DO_NOTHING
    return OK;
#endif
    ENTER(1);
    USE(stream);
    clock_gettime(CLOCK_MONOTONIC, &now);
    *event = (struct event){stream, now.tv_sec * 1e3 + now.tv_nsec / 1e6};
    return note("{\"call\": \"record\", \"stream\": %lu}", stream), OK;
}
static int cuEventQuery(struct event* event) { ENTER(0); return standin_busy ? NOT_READY : OK; }
static int cuEventSynchronize(struct event* event) { ENTER(0); return note("{\"call\": \"sync\", \"stream\": %lu}", event->stream), OK; }
static int cuEventElapsedTime(float* ms, struct event* start, struct event* end) { ENTER(0); return *ms = end->ms - start->ms, OK; }

/* Code. Like the real driver, it compiles PTX at the first lookup. */

struct kernel { struct kernel* next; char name[]; };
struct library { const char* image; char* log; size_t log_size; struct kernel* kernels; char variable[20]; };

static int cuLibraryLoadData(struct library** result, const char* image, int* options, void** values, unsigned count) {
    ENTER(0);
    struct library* library = *result = calloc(1, sizeof *library);
    library->image = image;
    for (unsigned i = 0; i < count; i++) {
        if (options[i] == 5) library->log = values[i];
        if (options[i] == 6) library->log_size = (size_t)values[i];
    }
    standin_register(library->variable, sizeof library->variable, 0);
    return COUNT(1), OK;
}
static int cuLibraryUnload(struct library* library) {
    for (struct kernel *kernel = library->kernels, *next; kernel; kernel = next) next = kernel->next, free(kernel);
    standin_forget(library->variable);
    return note("{\"call\": \"unload\"}"), free(library), DESTROYED;
}
static int compile(struct library* library) {
    int major, minor, line = 1, cuda = setting("STANDIN_VERSION", 13000);
    int newest = (cuda / 1000 - 4) * 10 + cuda % 1000 / 10;
    if (sscanf(strstr(library->image, ".version"), ".version %d.%d", &major, &minor) != 2) return 218;
    if (major * 10 + minor > newest) return 222;
    if (minor == 9 || (major * 10 + minor < 78 && strstr(library->image, "sm_90"))) return 218;
    for (const char* at = library->image; *at; line += *at++ == '\n') {
        if (*at < 0) return 218;
        if (strncmp(at, "bogus", 5)) continue;
        snprintf(library->log, library->log_size, "ptxas application ptx input, line %d; error   : Unknown 'bogus'", line);
        return 218;
    }
    return OK;
}
static int cuLibraryGetKernel(struct kernel** result, struct library* library, const char* name) {
    ENTER(0);
    if (library->image[0] != 0x7f && library->image[1] != (char)0xed) {
        if (compile(library)) return compile(library);
        if (!strstr(library->image, name)) return NOT_FOUND;
    }
    *result = malloc(sizeof **result + strlen(name) + 1);
    strcpy((*result)->name, name);
    (*result)->next = __atomic_exchange_n(&library->kernels, *result, __ATOMIC_SEQ_CST);
    return OK;
}
static int cuLibraryGetGlobal(char** address, size_t* size, struct library* library, const char* name) {
    ENTER(1);
    int is_binary = library->image[0] == 0x7f || library->image[1] == (char)0xed;
    return is_binary || strstr(library->image, name) ? (*address = library->variable, *size = sizeof library->variable, OK) : NOT_FOUND;
}
/* Whatever is in a compressed fatbin, it lists as one kernel. */
static int cuLibraryGetKernelCount(unsigned* count, struct library* library) { ENTER(0); return *count = 1, OK; }
static int cuLibraryEnumerateKernels(struct kernel** kernels, unsigned count, struct library* library) {
    ENTER(0);
    return cuLibraryGetKernel(kernels, library, "listed");
}
static int cuKernelGetName(const char** name, struct kernel* kernel) { ENTER(0); return *name = kernel->name, OK; }
static int cuKernelGetParamInfo(struct kernel* kernel, size_t index, size_t* offset, size_t* size) {
    ENTER(0);
    return index < (size_t)standin_param_count ? (*size = standin_param_sizes[index], OK) : INVALID_VALUE;
}
static int cuKernelGetFunction(struct kernel** function, struct kernel* kernel) { ENTER(1); return *function = kernel, OK; }
static int cuFuncGetName(const char** name, struct kernel* function) { ENTER(0); return *name = function->name, OK; }
static int cuFuncGetParamInfo(struct kernel* function, size_t index, size_t* offset, size_t* size) {
    ENTER(1);
    return index < (size_t)standin_param_count ? (*size = standin_param_sizes[index], OK) : INVALID_VALUE;
}
static int cuFuncGetAttribute(int* value, int attribute, struct kernel* function) {
    ENTER(1);
    int known[16] = {[0] = standin_max_threads, [1] = standin_static_shared, [4] = 40, [11] = standin_required_cluster};
    return *value = known[attribute], OK;
}
static int cuFuncSetAttribute(struct kernel* function, int attribute, int value) {
    ENTER(1);
    return note("{\"call\": \"set attribute\", \"attribute\": %d, \"value\": %d}", attribute, value), OK;
}
static int cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, struct kernel* function, int threads, size_t shared) {
    ENTER(1);
    int by_threads = 2048 / threads, by_shared = 233472 / (shared + 1024);
    return *blocks = by_threads < by_shared ? by_threads : by_shared, OK;
}
static int cuOccupancyMaxPotentialClusterSize(int* blocks, void* function, unsigned* config) {
    ENTER(1);
    return *blocks = config[6] > 128 << 10 ? 8 : 16, OK; /* config[6] is the bytes of shared memory */
}

/* Launches */

struct attribute { int id, padding; unsigned value[16]; };
struct config { unsigned grid[3], block[3], shared; uintptr_t stream; struct attribute* attributes; unsigned count; };

static int run(struct config* config, struct kernel* function, void** parameters) {
    if (!strcmp(function->name, "vector_add")) {
        float *a = *(float**)parameters[0], *b = *(float**)parameters[1], *out = *(float**)parameters[2];
        for (uint64_t i = 0; i < *(uint64_t*)parameters[3]; i++) out[i] = a[i] + b[i];
        if (setting("STANDIN_WRONG_SUMS", 0)) out[*(uint64_t*)parameters[3] - 1] += 1;
        return OK;
    }
    char* text;
    size_t length;
    FILE* entry = open_memstream(&text, &length);
    fprintf(entry, "{\"call\": \"launch\", \"kernel\": \"%s\", \"device\": %lu, \"stream\": %lu, \"shared\": %u, ",
            function->name, context - 1, config->stream, config->shared);
    fprintf(entry, "\"grid\": [%u, %u, %u], \"block\": [%u, %u, %u], \"attributes\": {", config->grid[0],
            config->grid[1], config->grid[2], config->block[0], config->block[1], config->block[2]);
    for (unsigned i = 0; i < config->count; i++) {
        unsigned* value = config->attributes[i].value;
        fprintf(entry, "%s\"%d\": [%u, %u, %u]", i ? ", " : "", config->attributes[i].id, value[0], value[1], value[2]);
    }
    fprintf(entry, "}, \"parameters\": [");
    for (int i = 0; i < standin_param_count; i++) {
        fprintf(entry, "%s\"", i ? ", " : "");
        for (int at = 0; at < standin_param_sizes[i]; at++) fprintf(entry, "%02x", ((unsigned char*)parameters[i])[at]);
        fprintf(entry, "\"");
    }
    fclose(entry);
    note("%s]}", text);
    return free(text), OK;
}
static struct graph* begun; /* by cuStreamBeginCapture, on this stream */
static uintptr_t begun_on;
static int record_launch(struct config* config, struct kernel* function, void** parameters);

static int cuLaunchKernelEx(struct config* config, struct kernel* function, void** parameters, void** extra) {
    ENTER(1);
    return run(config, function, parameters);
}
int cuLaunchKernel(struct kernel* function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                   unsigned bz, unsigned shared, uintptr_t stream, void** parameters, void** extra) {
#ifdef DO_NOTHING
    return OK;
#endif
    ENTER(1);
    struct config config = {{gx, gy, gz}, {bx, by, bz}, shared, stream};
    return (begun && stream == begun_on ? record_launch : run)(&config, function, parameters);
}

/* Graphs are chains. Launching one logs its nodes as launches. */

struct node_params { struct kernel* function; unsigned grid[3], block[3], shared; void** parameters; };
struct node { struct node_params params; struct attribute attributes[2]; unsigned count, position; void* pointers[16]; char bytes[16][128]; };
struct graph { struct node* nodes[8192]; unsigned count; };

static void keep_params(struct node* node, const struct node_params* params) {
    node->params = *params;
    int count = strcmp(params->function->name, "vector_add") ? standin_param_count : 4;
    for (int i = 0; i < count && i < 16; i++)
        node->pointers[i] = memcpy(node->bytes[i], params->parameters[i], standin_param_count ? standin_param_sizes[i] : 8);
}
static int cuGraphCreate(struct graph** graph, unsigned flags) { ENTER(1); COUNT(1); return *graph = calloc(1, sizeof **graph), OK; }
static int cuGraphAddKernelNode(struct node** node, struct graph* graph, struct node** before, size_t count, struct node_params* params) {
    ENTER(1);
    if (graph->count == sizeof graph->nodes / sizeof *graph->nodes) return 2; /* out of memory */
    /* A node that does not just follow the one before it is logged. */
    int is_chained = count == (graph->count > 0) && (!count || *before == graph->nodes[graph->count - 1]);
    if (!is_chained) note("{\"call\": \"branch\", \"node\": %u}", graph->count);
    for (size_t i = 0; i < count && !is_chained; i++)
        note("{\"call\": \"edge\", \"node\": %u, \"after\": %u}", graph->count, before[i]->position);
    *node = graph->nodes[graph->count] = calloc(1, sizeof **node);
    (*node)->position = graph->count++;
    return keep_params(*node, params), OK;
}
static int record_launch(struct config* config, struct kernel* function, void** parameters) {
    struct node* node;
    struct node_params params = {function, .shared = config->shared, .parameters = parameters};
    memcpy(params.grid, config->grid, 24);
    return cuGraphAddKernelNode(&node, begun, begun->nodes + begun->count - !!begun->count, !!begun->count, &params);
}
static int cuStreamBeginCapture(uintptr_t stream, int mode) { ENTER(1); return begun_on = stream, cuGraphCreate(&begun, 0); }
static int cuStreamEndCapture(uintptr_t stream, struct graph** graph) { return *graph = begun, begun = NULL, injected(__func__); }
static int cuGraphAddDependencies(struct graph* graph, struct node** from, struct node** to, unsigned char* edge, size_t count) {
    ENTER(1);
    if (count != 1 || memcmp(edge, "\1\0\1\0\0\0\0", 8)) return INVALID_VALUE;
    return note("{\"call\": \"programmatic\", \"node\": %u, \"after\": %u}", (*to)->position, (*from)->position), OK;
}
static int cuGraphKernelNodeSetAttribute(struct node* node, int id, const unsigned* value) {
    ENTER(1);
    node->attributes[node->count].id = id;
    return memcpy(node->attributes[node->count++].value, value, 12), OK;
}
/* An executable is its graph, which Ricci keeps for as long. */
static int cuGraphInstantiateWithFlags(struct graph** executable, struct graph* graph, uint64_t flags) {
    ENTER(1);
    note("{\"call\": \"instantiate\", \"nodes\": %u}", graph->count);
    return COUNT(1), *executable = graph, OK;
}
static int cuGraphExecKernelNodeSetParams(struct graph* executable, struct node* node, struct node_params* params) {
#ifndef DO_NOTHING
    ENTER(1);
    note("{\"call\": \"update\", \"node\": %u}", node->position);
    keep_params(node, params);
#endif
    return OK;
}
static int cuGraphLaunch(struct graph* executable, uintptr_t stream) {
#ifndef DO_NOTHING
    ENTER(1);
    if (stream && stream == standin_capturing) return CAPTURE_UNSUPPORTED;
    note("{\"call\": \"graph\", \"stream\": %lu}", stream);
    for (unsigned i = 0; i < executable->count; i++) {
        struct node* node = executable->nodes[i];
        struct config config = {{0}, {0}, node->params.shared, stream, node->attributes, node->count};
        memcpy(config.grid, node->params.grid, 24);
        run(&config, node->params.function, node->pointers);
    }
#endif
    return OK;
}
static int cuGraphExecDestroy(struct graph* executable) { return DESTROYED; }
static int cuGraphDestroy(struct graph* graph) {
    while (graph->count) free(graph->nodes[--graph->count]);
    return free(graph), DESTROYED;
}

/* There is one capture at a time, and its graph has the user objects that were given since the last was destroyed. */

static struct user_object { void (*destroy)(void*); void* data; int references; } *captured[64];
static int captured_count;
static uint64_t capture_id;

static int cuStreamGetCaptureInfo(uintptr_t stream, int* status, uint64_t* id, void** graph, void* nodes, void* count) {
    ENTER(1);
    if (id) *id = capture_id;
    return *status = stream && stream == standin_capturing, *graph = captured, OK;
}
/* A child has one kernel, of which the parent gets a copy. */
static int cuGraphAddChildGraphNode(struct node** node, void* graph, struct node** before, size_t count, struct graph* child) {
    ENTER(1);
    if (child->count != 1) return INVALID_VALUE;
    struct node_params params = child->nodes[0]->params;
    params.parameters = child->nodes[0]->pointers;
    note("{\"call\": \"child\", \"captured\": %d}", graph == captured);
    return graph == captured ? OK : cuGraphAddKernelNode(node, graph, before, count, &params);
}
static int cuStreamUpdateCaptureDependencies(uintptr_t stream, struct node** nodes, size_t count, unsigned flags) {
    ENTER(1);
    return stream == standin_capturing && count == 1 && flags == 1 ? OK : INVALID_VALUE;
}
static int cuUserObjectCreate(struct user_object** object, void* data, void (*destroy)(void*), unsigned references, unsigned flags) {
    ENTER(0);
    if (flags != 1) return INVALID_VALUE;
    *object = malloc(sizeof **object);
    return **object = (struct user_object){destroy, data, references}, COUNT(1), OK;
}
static void drop(struct user_object* object, unsigned references) {
    if (!(object->references -= references)) object->destroy(object->data), free(object), COUNT(-1);
}
static int cuUserObjectRelease(struct user_object* object, unsigned references) { return drop(object, references), injected(__func__); }
static int cuGraphRetainUserObject(void* graph, struct user_object* object, unsigned references, unsigned flags) {
    ENTER(0);
    return (captured[captured_count++] = object)->references += !flags, OK;
}
void standin_destroy_captured_graph(void) {
    for (capture_id++; captured_count;) drop(captured[--captured_count], 1);
}

/* Tensor maps */

static const char* listed(char* text, const void* values, int size, int count) {
    char* end = text + sprintf(text, "[");
    for (int i = 0; i < count; i++)
        end += sprintf(end, "%s%lld", i ? "," : "", size == 8 ? ((long long*)values)[i] : ((int*)values)[i]);
    return strcpy(end, "]"), text;
}
#define LIST(values, count) listed((char[128]){0}, values, sizeof *values, count)

/* A map is its address, and then all ones. */
int cuTensorMapReplaceAddress(uint64_t* map, uint64_t address) {
#ifdef DO_NOTHING
    return OK;
#endif
    ENTER(1);
    if ((uintptr_t)map % 64) return INVALID_VALUE;
    return memset(map, 0xFF, 128), map[0] = address, OK;
}
int cuTensorMapEncodeTiled(uint64_t* map, int type, int rank, uint64_t address, uint64_t* extents, uint64_t* strides,
                           int* box, int* steps, int interleave, int swizzle, int promotion, int fill) {
#ifdef DO_NOTHING
    return OK;
#endif
    ENTER(1);
    note("{\"call\":\"encode\",\"device\":%d,\"arguments\":[%d,%d,%llu,%s,%s,%s,%s,%d,%d,%d,%d]}", (int)context - 1, type,
         rank, (unsigned long long)address, LIST(extents, rank), LIST(strides, rank - 1), LIST(box, rank),
         LIST(steps, rank), interleave, swizzle, promotion, fill);
    return cuTensorMapReplaceAddress(map, address);
}
int cuTensorMapEncodeIm2col(uint64_t* map, int type, int rank, uint64_t address, uint64_t* extents, uint64_t* strides,
                            int* lower, int* upper, int channels, int pixels, int* steps, int interleave, int swizzle,
                            int promotion, int fill) {
    ENTER(1);
    note("{\"call\":\"encode\",\"arguments\":[%d,%d,%llu,%s,%s,%s,%s,%d,%d,%s,%d,%d,%d,%d]}", type, rank,
         (unsigned long long)address, LIST(extents, rank), LIST(strides, rank - 1), LIST(lower, rank - 2),
         LIST(upper, rank - 2), channels, pixels, LIST(steps, rank), interleave, swizzle, promotion, fill);
    return cuTensorMapReplaceAddress(map, address);
}

/* Textures. Each handle is its own array's. */

static int cuArray3DCreate(size_t** array, const size_t* shape) {
    ENTER(1);
    note("{\"call\":\"array\",\"extents\":%s,\"format\":%s}", LIST(shape, 3), LIST((const int*)(shape + 3), 3));
    return *array = malloc(1), COUNT(1), OK;
}
static int cuArrayDestroy(void* array) { return free(array), DESTROYED; }
static int cuMemcpy3DAsync(const size_t* copy, uintptr_t stream) { ENTER(1); return OK; }
static int cuTexObjectCreate(size_t* texture, const size_t* resource, const int* description, const void* view) {
    ENTER(1);
    note("{\"call\":\"texture\",\"handle\":%zu,\"description\":%s}", resource[1], LIST(description, 5));
    return *texture = resource[1], COUNT(1), OK;
}
static int cuTexObjectDestroy(size_t texture) { return note("{\"call\":\"destroy texture\"}"), DESTROYED; }

#ifndef ANCIENT
#define ROW(name, version) {#name, version, (void*)name}
static struct { const char* name; int version; void* function; } rows[] = {
    ROW(cuInit, 2000), ROW(cuDriverGetVersion, 2020), ROW(cuGetErrorName, 6000), ROW(cuGetErrorString, 6000),
    ROW(cuDeviceGetCount, 2000), ROW(cuDeviceGet, 2000), ROW(cuDeviceGetName, 2000), ROW(cuDeviceTotalMem, 3020),
    ROW(cuDeviceGetAttribute, 2000), ROW(cuDevicePrimaryCtxRetain, 7000), ROW(cuCtxGetCurrent, 4000),
    ROW(cuCtxSetCurrent, 4000), ROW(cuCtxGetDevice, 2000), ROW(cuCtxSynchronize, 2000), ROW(cuMemGetInfo, 3020),
    ROW(cuMemAlloc, 3020), ROW(cuMemAllocAsync, 11020), ROW(cuMemHostAlloc, 2020), ROW(cuMemFree, 3020),
    ROW(cuMemFreeHost, 2000), ROW(cuMemFreeAsync, 11020), ROW(cuMemHostGetDevicePointer, 3020),
    ROW(cuPointerGetAttributes, 7000), ROW(cuMemcpyHtoDAsync, 3020), ROW(cuMemcpyDtoHAsync, 3020),
    ROW(cuMemcpyAsync, 4000), ROW(cuMemsetD8Async, 3020), ROW(cuMemsetD16Async, 3020), ROW(cuMemsetD32Async, 3020),
    ROW(cuStreamCreateWithPriority, 5050), ROW(cuStreamDestroy, 4000), ROW(cuStreamSynchronize, 2000),
    ROW(cuStreamQuery, 2000), ROW(cuStreamWaitEvent, 3020), ROW(cuStreamIsCapturing, 10000),
    ROW(cuThreadExchangeStreamCaptureMode, 10010), ROW(cuEventCreate, 2000), ROW(cuEventDestroy, 4000),
    ROW(cuEventRecord, 2000), ROW(cuEventQuery, 2000), ROW(cuEventSynchronize, 2000), ROW(cuEventElapsedTime, 2000),
    ROW(cuLibraryLoadData, 12000), ROW(cuLibraryUnload, 12000), ROW(cuLibraryGetKernel, 12000),
    ROW(cuLibraryGetGlobal, 12000), ROW(cuKernelGetFunction, 12000), ROW(cuFuncGetName, 12030),
    ROW(cuFuncGetParamInfo, 12040), ROW(cuFuncGetAttribute, 2020), ROW(cuFuncSetAttribute, 9000),
    ROW(cuOccupancyMaxActiveBlocksPerMultiprocessor, 6050), ROW(cuOccupancyMaxPotentialClusterSize, 11070),
    ROW(cuLaunchKernel, 4000), ROW(cuLaunchKernelEx, 11060), ROW(cuTensorMapEncodeTiled, 12000),
    ROW(cuGraphCreate, 10000), ROW(cuGraphAddKernelNode, 12000), ROW(cuGraphKernelNodeSetAttribute, 11000),
    ROW(cuGraphInstantiateWithFlags, 11040), ROW(cuGraphExecKernelNodeSetParams, 12000), ROW(cuGraphLaunch, 10000),
    ROW(cuArray3DCreate, 3020), ROW(cuArrayDestroy, 2000), ROW(cuMemcpy3DAsync, 3020), ROW(cuTexObjectCreate, 5000),
    ROW(cuTexObjectDestroy, 5000),
    ROW(cuGraphExecDestroy, 10000), ROW(cuGraphDestroy, 10000),
    ROW(cuTensorMapEncodeIm2col, 12000), ROW(cuTensorMapReplaceAddress, 12000), ROW(cuLibraryGetKernelCount, 12040),
    ROW(cuLibraryEnumerateKernels, 12040), ROW(cuKernelGetName, 12030), ROW(cuKernelGetParamInfo, 12040),
    ROW(cuDevicePrimaryCtxGetState, 7000), ROW(cuStreamGetCaptureInfo, 11030), ROW(cuUserObjectCreate, 11030),
    ROW(cuUserObjectRelease, 11030), ROW(cuGraphRetainUserObject, 11030), ROW(cuStreamGetId, 12000),
    ROW(cuStreamGetCtx, 9020), ROW(cuStreamGetGreenCtx, 12040), ROW(cuCtxRecordEvent, 12050), ROW(cuCtxWaitEvent, 12050),
    ROW(cuStreamBeginCapture, 10010), ROW(cuStreamEndCapture, 10000), ROW(cuGraphAddChildGraphNode, 10000),
    ROW(cuStreamUpdateCaptureDependencies, 11030), ROW(cuGraphAddDependencies, 12030),
};

/* Gives an entry point another implementation, before Ricci has started. Returns the one before. */
void* standin_replace(const char* name, void* function) {
    for (size_t i = 0; i < sizeof rows / sizeof *rows; i++)
        if (!strcmp(rows[i].name, name)) return __atomic_exchange_n(&rows[i].function, function, __ATOMIC_SEQ_CST);
    return NULL;
}

/* Only the exact version is served, since another could have another prototype. */
int cuGetProcAddress_v2(const char* name, void** function, int version, uint64_t flags, int* status) {
    if (setting("STANDIN_STUB", 0)) return 34;
    if (version > setting("STANDIN_VERSION", 13000)) return INVALID_VALUE;
    *function = NULL;
    for (size_t i = 0; i < sizeof rows / sizeof *rows; i++)
        if (!strcmp(rows[i].name, name) && rows[i].version == version) *function = rows[i].function;
    if (status) *status = !*function;
    return OK;
}
#endif
