/* DLPack's table for a ctypes structure that starts with a DLTensor, so that a stand-in tensor is read without Python. */
#include <string.h>

struct ctypes_object { long references; void* type; char* contents; };

int view(struct ctypes_object* tensor, void* described) { return memcpy(described, tensor->contents, 48), 0; }
int current_stream(int device_type, int index, void** stream) { return *stream = 0, 0; }
