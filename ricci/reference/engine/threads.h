/* Threads and mutexes, on POSIX and on Windows. */
#ifndef RICCI_THREADS_H
#define RICCI_THREADS_H

#include <stdbool.h>

#ifdef _WIN32
typedef void *Mutex, *ThreadHandle; /* an SRWLOCK and a HANDLE, without the names that windows.h would bring */
#else
#include <pthread.h>
typedef pthread_mutex_t Mutex;
typedef pthread_t ThreadHandle;
#endif

typedef struct {
    void (*run)(void* argument);
    void* argument;
    ThreadHandle handle;
} Thread;

/* These two return false if the system has no room for another. */
bool ricci_start_thread(Thread* thread);
bool ricci_make_mutex(Mutex* mutex);
void ricci_join_thread(Thread* thread);
void ricci_free_mutex(Mutex* mutex);
void ricci_lock(Mutex* mutex);
void ricci_unlock(Mutex* mutex);

#endif
