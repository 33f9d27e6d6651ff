/* Calls a handler as XLA's CUDA platform does. The structures are those of jaxlib's own header. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <time.h>

#include "xla/ffi/api/c_api.h"

struct request { XLA_FFI_Handler* handler; int64_t site, device, stream, inputs, outputs, times; void** buffers; };
char xla_message[1024];
static atomic_int is_done;

static XLA_FFI_Error* create_error(XLA_FFI_Error_Create_Args* args) {
    snprintf(xla_message, sizeof xla_message, "%s", args->message);
    return (XLA_FFI_Error*)xla_message;
}
static XLA_FFI_Error* get_stream(XLA_FFI_Stream_Get_Args* args) {
    if (args->struct_size < XLA_FFI_Stream_Get_Args_STRUCT_SIZE) return (XLA_FFI_Error*)xla_message;
    return args->stream = (void*)((struct request*)args->ctx)->stream, NULL;
}
static XLA_FFI_Error* get_device(XLA_FFI_DeviceOrdinal_Get_Args* args) {
    if (args->struct_size < XLA_FFI_DeviceOrdinal_Get_Args_STRUCT_SIZE) return (XLA_FFI_Error*)xla_message;
    return args->device_ordinal = ((struct request*)args->ctx)->device, NULL;
}
static const XLA_FFI_Api api = {
    .XLA_FFI_Error_Create = create_error, .XLA_FFI_Stream_Get = get_stream, .XLA_FFI_DeviceOrdinal_Get = get_device};

void* xla_call(void* given) {
    struct request* request = given;
    XLA_FFI_Buffer buffers[16];
    void* items[16];
    for (int i = 0; i < request->inputs + request->outputs; i++) buffers[i].data = request->buffers[i], items[i] = buffers + i;
    XLA_FFI_Scalar site = {XLA_FFI_DataType_S64, &request->site};
    XLA_FFI_CallFrame frame = {
        .api = &api, .ctx = (XLA_FFI_ExecutionContext*)request, .stage = XLA_FFI_ExecutionStage_EXECUTE,
        .args = {.size = request->inputs, .args = items}, .rets = {.size = request->outputs, .rets = items + request->inputs},
        .attrs = {.size = 1, .types = (XLA_FFI_AttrType[]){XLA_FFI_AttrType_SCALAR}, .attrs = (void*[]){&site}}};
    XLA_FFI_Error* error = NULL;
    xla_message[0] = 0;
    for (int i = 0; i < request->times && !error; i++) error = request->handler(&frame);
    is_done = 1;
    return error;
}

/* Whether the call ends in another thread within a minute, while this one may hold the GIL. */
int xla_call_in_thread(struct request* request) {
    pthread_t thread;
    is_done = 0;
    pthread_create(&thread, NULL, xla_call, request);
    for (int i = 0; i < 60000 && !is_done; i++) nanosleep(&(struct timespec){0, 1000000}, NULL);
    return is_done ? !pthread_join(thread, NULL) : 0;
}

unsigned xla_traits(XLA_FFI_Handler* handler) {
    XLA_FFI_Metadata metadata = {.traits = 99};
    XLA_FFI_Metadata_Extension extension = {{.type = XLA_FFI_Extension_Metadata}, &metadata};
    handler(&(XLA_FFI_CallFrame){.extension_start = &extension.extension_base});
    return metadata.traits;
}
