/* Makes raw system calls, and prints the result of each: `ok`, or the name of the error.
 *
 *   syscalls 'NUMBER ARGUMENT...'...     one call to a word; with no words, one to a line of stdin
 *
 * An argument is a number, %N for what call N returned (from 0), or one of:
 *   s:TEXT    a string          unix:PATH, abstract:NAME, inet:PORT    a socket address and its length
 *   buffer    zeroed memory     longs:A,B,...                          an array
 * `i386` before the number makes the call through the 32-bit entry.
 * The status is 0 if the last call worked. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/un.h>
#include <unistd.h>

enum { MAX_CALLS = 1 << 16, ROOM = 8192 };
static long results[MAX_CALLS];
static int made;
/* One area for each argument, low enough for a 32-bit call. */
static char *memory;

static const char *after(const char *word, const char *prefix) {
    return strncmp(word, prefix, strlen(prefix)) ? NULL : word + strlen(prefix);
}

/* Appends one or two arguments. */
static long *parse(const char *word, long *next, char *area) {
    const char *rest;
    memset(area, 0, ROOM);
    *next = (long)area;
    if ((rest = after(word, "s:"))) {
        strncpy(area, rest, ROOM - 1);
    } else if ((rest = after(word, "unix:")) || (rest = after(word, "abstract:"))) {
        size_t start = offsetof(struct sockaddr_un, sun_path) + (*word == 'a');
        ((struct sockaddr_un *)area)->sun_family = AF_UNIX;
        strcpy(area + start, rest);
        *++next = start + strlen(rest);
    } else if ((rest = after(word, "inet:"))) {
        *(struct sockaddr_in *)area = (struct sockaddr_in){AF_INET, htons(atoi(rest)), {htonl(INADDR_LOOPBACK)}, {0}};
        *++next = sizeof(struct sockaddr_in);
    } else if ((rest = after(word, "longs:"))) {
        for (long *item = (long *)area; *rest; rest += *rest == ',') *item++ = strtol(rest, (char **)&rest, 0);
    } else if (strcmp(word, "buffer")) {
        *next = *word == '%' ? results[atoi(word + 1)] : strtol(word, NULL, 0);
    }
    return next + 1;
}

static long through_i386(long *a) {
    long result = -ENOSYS;
#ifdef __x86_64__
    __asm__ volatile("int $0x80" : "=a"(result) : "a"(a[0]), "b"(a[1]), "c"(a[2]), "d"(a[3]) : "memory");
#else
    (void)a;
#endif
    errno = -result;
    return result < 0 ? -1 : result;
}

static int call(char *line) {
    long a[9] = {0}, *next = a;
    int is_foreign = after(line, "i386 ") != NULL;
    for (char *word = strtok(line + 5 * is_foreign, " \n"); word && next < a + 7; word = strtok(NULL, " \n"))
        next = parse(word, next, memory + (next - a) * ROOM);
    long result = is_foreign ? through_i386(a) : syscall(a[0], a[1], a[2], a[3], a[4], a[5], a[6]);
    puts(result == -1 ? strerrorname_np(errno) : "ok");
    fflush(stdout);
    results[made++ % MAX_CALLS] = result;
    return result == -1;
}

int main(int count, char **words) {
    static char line[2 * ROOM];
    int failed = 0;
    memory = mmap((void *)0x20000000, 7 * ROOM, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (int i = 1; i < count; i++) failed = call(words[i]);
    while (count == 1 && fgets(line, sizeof line, stdin)) failed = call(line);
    return failed;
}
