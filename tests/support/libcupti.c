// A stand-in for libcupti. Tests make up the records, which reach the client through its buffer callbacks.
#include <pthread.h>
#include <stdint.h>
#include <string.h>

enum { OK, MAX_LIMIT_REACHED = 12, HELD = 39, RECORD_BYTES = 216, MOST_HELD = 1024 };

typedef void (*Request)(uint8_t** buffer, size_t* size, size_t* most_records);
typedef void (*Complete)(void* context, uint32_t stream, uint8_t* buffer, size_t size, size_t filled);

int standin_version = 130000;
int standin_subscribed, standin_kind, standin_attached, standin_has_clock;
int standin_held_outside;  // by a tool that detaching does not remove
int standin_enable_error;
int standin_hoards;        // delivers nothing until a flush

static Request request;
static Complete complete;
static struct { uint8_t* data; size_t size, filled; } held[MOST_HELD];
static int count;
static size_t dropped;

static void deliver(void) {
    for (int i = 0; i < count; i++) complete(NULL, 0, held[i].data, held[i].size, held[i].filled);
    count = 0;
}

static uint8_t* next_place(void) {
    if (!count || held[count - 1].filled + RECORD_BYTES > held[count - 1].size) {
        size_t most_records;
        if (!standin_hoards) deliver();
        request(&held[count].data, &held[count].size, &most_records);
        if (!held[count].data || (uintptr_t)held[count].data % 8) return NULL;
        held[count++].filled = 0;
    }
    held[count - 1].filled += RECORD_BYTES;
    return held[count - 1].data + held[count - 1].filled - RECORD_BYTES;
}

#define PUT(type, offset, value) memcpy(record + offset, &(type){value}, sizeof(type))

// Launch i lasts duration + i * growth. A kind of 0 means the enabled one.
void standin_emit(const char* name, long times, uint64_t start, long duration, long growth, int grid, int kind) {
    for (long i = 0; i < times && standin_kind; i++) {
        uint8_t* record = next_place();
        if (!record) {
            dropped++;
            continue;
        }
        memset(record, 0xEE, RECORD_BYTES);
        PUT(uint32_t, 0, kind ? kind : standin_kind), PUT(uint16_t, 6, 40);
        PUT(uint64_t, 16, start);
        start += duration + i * growth;
        PUT(uint64_t, 24, start);
        PUT(uint32_t, 40, 1), PUT(uint32_t, 48, 7);
        PUT(int32_t, 52, grid), PUT(int32_t, 56, 2), PUT(int32_t, 60, 1);
        PUT(int32_t, 64, 32), PUT(int32_t, 68, 4), PUT(int32_t, 72, 3);
        PUT(int32_t, 76, 100), PUT(int32_t, 80, 28), PUT(const char*, 104, name);
    }
}

static void* work(void* times) {
    standin_emit("from_a_thread", (long)times, 1, 1000, 0, 1, 0);
    return deliver(), NULL;
}

void standin_emit_from_a_thread(long times) {
    pthread_t thread;
    pthread_create(&thread, NULL, work, (void*)times);
    pthread_join(thread, NULL);
}

int cuptiGetVersion(uint32_t* version) { return *version = standin_version, OK; }
int cuptiGetResultString(int status, const char** text) { return *text = "CUPTI_ERROR_MADE_UP", OK; }
int cuptiUnsubscribe(void* subscriber) { return standin_subscribed = 0, OK; }
int cuptiActivityRegisterCallbacks(Request first, Complete second) { return request = first, complete = second, OK; }
int cuptiActivityRegisterTimestampCallback(uint64_t (*clock)(void)) { return standin_has_clock = clock() > 0, OK; }
int cuptiActivityEnable(int kind) { return standin_enable_error ? standin_enable_error : (standin_kind = kind, OK); }
int cuptiActivityDisable(int kind) { return standin_kind = kind == standin_kind ? 0 : standin_kind, OK; }
int cuptiFinalize(void) { return standin_subscribed = standin_kind = standin_attached = count = 0, OK; }

int cuptiSubscribe(void** subscriber, void* callback, void* data) {
    if (standin_subscribed || standin_held_outside) return HELD;
    return *subscriber = &standin_subscribed, standin_subscribed = standin_attached = 1, OK;
}

int cuptiActivityFlushAll(uint32_t forced) {
    deliver();
    // The stand-in driver runs nothing, so this plays the kernel with which a profile ends.
    if (forced) standin_emit("ricci_profile_check", 1, 1, 1000, 0, 1, 0);
    return deliver(), OK;
}

int cuptiActivityGetNumDroppedRecords(void* context, uint32_t stream, size_t* result) {
    return *result = dropped, dropped = 0, OK;
}

int cuptiActivityGetNextRecord(uint8_t* buffer, size_t filled, uint8_t** record) {
    uint8_t* next = *record ? *record + RECORD_BYTES : buffer;
    return next < buffer + filled ? (*record = next, OK) : MAX_LIMIT_REACHED;
}
