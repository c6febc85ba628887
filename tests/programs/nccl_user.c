/* Loads a real NCCL and calls it, with no GPU: nccl_user LIBRARY MODE [ARGUMENT].
 *
 *   loop FILE   Says whenever a probe comes or goes. Calls NCCL while FILE.calls exists, and ends once FILE does.
 *   brief       Listens as a rank does, and ends as soon as it is probed.
 *   debug       Attaches to itself once it is probed, and prints how long the probes take to come out.
 *   forks N     Forks N sleepers. Prints how long that holds up its own mmap, and a sibling's fork. */

#include <dlfcn.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static int (*group_start)(void), (*group_end)(void);

static int is_probed(void) { return *(volatile unsigned char *)group_start == 0xcc; }

static void load(char *path) {
    void *library = dlopen(path, RTLD_NOW);
    if (!library) puts(dlerror()), exit(2);
    group_start = dlsym(library, "ncclGroupStart"), group_end = dlsym(library, "ncclGroupEnd");
}

static void loop(char *end) {
    char calls[4096];
    snprintf(calls, sizeof calls, "%s.calls", end);
    for (int was_probed = 0, changes = 0, has_called = 0; access(end, F_OK); usleep(10000)) {
        if (is_probed() != was_probed) printf("change %d: %sprobed\n", ++changes, (was_probed ^= 1) ? "" : "not ");
        if (access(calls, F_OK)) continue;
        group_start(), group_end();
        if (!has_called++) puts("called");
    }
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e3 + time.tv_nsec / 1e6;
}

static void fork_once(void) {
    pid_t child = fork();
    if (!child) _exit(0);
    waitpid(child, 0, 0);
}

static void map_once(void) { munmap(mmap(0, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 4096); }

static void measure(char *name, void (*operation)(void)) {
    double longest = 0, total = 0;
    int count = 0;
    for (double end = now() + 20000; now() < end; usleep(2000), count++) {
        double began = now();
        operation();
        double took = now() - began;
        longest = took > longest ? took : longest, total += took;
    }
    printf("%s: mean %.3f ms, longest %.1f ms\n", name, total / count, longest);
}

static void forks(char *path, int count) {
    int start[2];
    if (pipe(start)) exit(2);
    pid_t sibling = fork();
    if (!sibling) {
        if (read(start[0], &count, 1) == 1) measure("fork", fork_once);
        exit(0);
    }
    load(path);
    sleep(2);
    if (write(start[1], "", 1) != 1) exit(2);
    while (count--)
        if (!fork()) prctl(PR_SET_PDEATHSIG, SIGKILL), pause();
    measure("mmap", map_once);
    waitpid(sibling, 0, 0);
}

static void debug(char *path) {
    int loaded[2];
    void *last;
    if (pipe(loaded)) exit(2);
    pid_t child = fork();
    if (!child) {
        load(path);
        /* The last to be probed is the last to be let go. */
        last = dlsym(dlopen(path, RTLD_NOW), "ncclCommInitAll");
        while (*(volatile unsigned char *)last != 0xcc) usleep(10000);
        sleep(1);
        if (write(loaded[1], &last, sizeof last) > 0) pause();
    }
    if (read(loaded[0], &last, sizeof last) < 0) exit(2);
    double began = now();
    ptrace(PTRACE_ATTACH, child, 0, 0), waitpid(child, 0, 0);
    while ((ptrace(PTRACE_PEEKTEXT, child, last, 0) & 0xff) == 0xcc) usleep(1000);
    printf("out after: %.0f ms\n", now() - began);
    kill(child, SIGKILL);
}

int main(int count, char **arguments) {
    setvbuf(stdout, 0, _IOLBF, 0);
    if (!strcmp(arguments[2], "forks")) return forks(arguments[1], atoi(arguments[3])), 0;
    if (!strcmp(arguments[2], "debug")) return debug(arguments[1]), 0;
    load(arguments[1]);
    if (!strcmp(arguments[2], "loop")) return loop(arguments[3]), 0;
    listen(socket(AF_INET, SOCK_STREAM, 0), 1);
    while (!is_probed()) usleep(10000);
    /* A rank lives for longer than the reading of its /etc/hosts takes. */
    sleep(1);
    return 0;
}
