/* The baseline: cuLaunchKernel called from C, with the arguments already packed. */
typedef int (*Launch)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**, void**);

int launch_loop(Launch launch, void* function, unsigned block, void** parameters, int count) {
    int code = 0;
    while (count-- && !code) code = launch(function, 1, 1, 1, block, 1, 1, 0, 0, parameters, 0);
    return code;
}

void graph_loop(int (*launch)(void*, void*), void* graph, int count) {
    while (count--) launch(graph, 0);
}
