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

/* The least that new arguments cost through a graph: each node is updated, with its first two arguments swapped. */
int update_loop(int (*launch)(void*, void*), int (*update)(void*, void*, void*), void* graph, void** nodes, int size,
                void* params, void** arguments, int count) {
    int code = 0;
    while (count-- && !code) {
        void* first = arguments[0];
        arguments[0] = arguments[1], arguments[1] = first;
        for (int node = 0; node < size; node++) code |= update(graph, nodes[node], params);
        code |= launch(graph, 0);
    }
    return code;
}

struct Ordering {
    int (*record)(void*, void*), (*wait)(void*, void*, unsigned), (*query)(void*);
    void *side, *follower, *before, *after;
};

/* A launch on a side stream with the driver calls that Ricci makes for tensors of the default stream: the side stream
 * waits for that, and a third follows the launch, for PyTorch's allocator to record its event on. */
int ordered_loop(Launch launch, void* function, unsigned block, void** parameters, struct Ordering* by, int count) {
    int code = 0;
    while (count-- && !code) {
        by->query(by->after);
        code = by->record(by->before, 0) | by->wait(by->side, by->before, 0);
        code |= launch(function, 1, 1, 1, block, 1, 1, 0, by->side, parameters, 0);
        code |= by->record(by->after, by->side) | by->wait(by->follower, by->after, 0);
    }
    return code;
}
