#include "threads.h"

#include <stddef.h>

#ifdef _WIN32
#include <process.h>
#include <windows.h>

static unsigned __stdcall enter(void* thread) { return ((Thread*)thread)->run(((Thread*)thread)->argument), 0; }

bool ricci_start_thread(Thread* thread) {
    return (thread->handle = (HANDLE)_beginthreadex(NULL, 0, enter, thread, 0, NULL)) != NULL;
}

void ricci_join_thread(Thread* thread) { WaitForSingleObject(thread->handle, INFINITE), CloseHandle(thread->handle); }
bool ricci_make_mutex(Mutex* mutex) { return InitializeSRWLock((PSRWLOCK)mutex), true; }
void ricci_free_mutex(Mutex* mutex) { (void)mutex; }
void ricci_lock(Mutex* mutex) { AcquireSRWLockExclusive((PSRWLOCK)mutex); }
void ricci_unlock(Mutex* mutex) { ReleaseSRWLockExclusive((PSRWLOCK)mutex); }
#else
static void* enter(void* thread) { return ((Thread*)thread)->run(((Thread*)thread)->argument), NULL; }

bool ricci_start_thread(Thread* thread) { return !pthread_create(&thread->handle, NULL, enter, thread); }
void ricci_join_thread(Thread* thread) { pthread_join(thread->handle, NULL); }
bool ricci_make_mutex(Mutex* mutex) { return !pthread_mutex_init(mutex, NULL); }
void ricci_free_mutex(Mutex* mutex) { pthread_mutex_destroy(mutex); }
void ricci_lock(Mutex* mutex) { pthread_mutex_lock(mutex); }
void ricci_unlock(Mutex* mutex) { pthread_mutex_unlock(mutex); }
#endif
