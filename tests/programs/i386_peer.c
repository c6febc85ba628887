/* A 32-bit x86 program that needs no C library. It sends eight bytes to 127.0.0.1:7000 or, built
 * with -DHOLD, listens there for ever. */

enum { EXIT = 1, WRITE = 4, PAUSE = 29, GETEUID = 49, SOCKET = 359, BIND = 361, CONNECT, LISTEN };

static int call(int number, int a, const void *b, int c) {
    __asm__ volatile("int $0x80" : "+a"(number) : "b"(a), "c"(b), "d"(c) : "memory");
    return number;
}

void _start(void) {
    static const unsigned char address[16] = {2, 0, 7000 >> 8, 7000 & 255, 127, 0, 0, 1};
    int sock = call(SOCKET, 2, (void *)1, 0);
#ifdef HOLD
    if (call(BIND, sock, address, 16) || call(LISTEN, sock, (void *)1, 0)) call(EXIT, 1, 0, 0);
    call(WRITE, 1, "ready\n", 6);
    call(PAUSE, 0, 0, 0);
#else
    call(CONNECT, sock, address, 16);
    /* On x86-64 this number is bind's, and that register its descriptor. */
    __asm__ volatile("int $0x80" : "=a"((int){0}) : "a"(GETEUID), "D"(sock));
    call(EXIT, call(WRITE, sock, "eight by", 8) != 8, 0, 0);
#endif
}
