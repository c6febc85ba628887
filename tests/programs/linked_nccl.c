/* A program with NCCL's interface linked in and not exported. NVIDIA's wheels have no static
 * library, so the functions are empty: this tests the probes' arguments on any kernel and
 * architecture. It takes the number of all-reduces to make. */

#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>

#define API __attribute__((noinline, visibility("hidden"))) int

typedef struct { char bytes[128]; } Id;
typedef void *Comm;

API ncclGroupStart(void) { return 0; }
API ncclGroupEnd(void) { return 0; }
API ncclAllReduce(void *from, void *to, size_t count, int type, int op, Comm comm, void *stream) { return 0; }
API ncclReduce(void *from, void *to, size_t count, int type, int op, int root, Comm comm, void *stream) { return 0; }
API ncclSend(void *from, size_t count, int type, int peer, Comm comm, void *stream) { return 0; }
API ncclCommDestroy(Comm comm) { free(comm); return 0; }
API ncclCommInitRank(Comm *comm, int size, Id id, int rank) { *comm = malloc(64); return 0; }
API ncclCommInitAll(Comm *comms, int size, int *devices) {
    for (int rank = 0; rank < size; rank++) comms[rank] = malloc(64);
    return 0;
}
/* Never called, and probed last. Before Linux 6.10 a breakpoint is written before its program is
 * attached, so it vouches only for the probes before it. */
API ncclCommInitAllConfig(void) { return 0; }

static int is_probed(void *function) {
    return *(volatile uint8_t *)function == 0xcc || *(volatile uint32_t *)function == 0xd42000a0;
}

static void *reduce(void *comm) {
    ncclReduce(0, 0, 5, 8, 0, 2, comm, 0);
    return 0;
}

int main(int count, char **arguments) {
    static Comm gpus[2], first, moved;
    while (!is_probed(ncclCommInitAllConfig)) usleep(10000);

    ncclCommInitAll(gpus, 2, 0);
    for (int step = atoi(arguments[1]); step > 0; step--) {
        ncclGroupStart();
        for (int gpu = 0; gpu < 2; gpu++) ncclAllReduce(0, 0, 1024, 7, 0, gpus[gpu], 0);
        ncclGroupEnd();
    }
    ncclSend(0, 1, 7, 1, gpus[0], 0);

    /* The second has the first one's address, in the same variable. */
    for (char name = 1; name <= 2; name++) {
        pthread_t thread;
        ncclCommInitRank(&first, 4, (Id){{name}}, 3);
        reduce(first);
        if (name == 2 && !pthread_create(&thread, 0, reduce, first)) pthread_join(thread, 0);
        ncclCommDestroy(first);
    }

    /* This handle is gone from its place before any other call. */
    ncclCommInitRank(&first, 4, (Id){{3}}, 3);
    moved = first, first = 0;
    reduce(moved);
    return 0;
}
