/* One thread's share of the baseline: cuLaunchKernel called from C, with the arguments already packed. */
typedef int (*Launch)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**, void**);

int thread_loop(Launch launch, void* function, unsigned block, void* stream, void** parameters, int count) {
    int code = 0;
    while (count-- && !code) code = launch(function, 1, 1, 1, block, 1, 1, 0, stream, parameters, 0);
    return code;
}
