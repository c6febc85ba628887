/* A rank that only finds its master by name and greets it, as PyTorch would, for musl. */

#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

int main(void) {
    struct addrinfo wanted = {.ai_socktype = SOCK_STREAM}, *found;
    while (getaddrinfo(getenv("MASTER_ADDR"), getenv("MASTER_PORT"), &wanted, &found))
        sleep(1);
    char name[NI_MAXHOST];
    getnameinfo(found->ai_addr, found->ai_addrlen, name, sizeof name, NULL, 0, 0);
    int master = socket(found->ai_family, SOCK_STREAM, 0);
    if (connect(master, found->ai_addr, found->ai_addrlen)) {
        perror(name);
        return 1;
    }
    return 0;
}
