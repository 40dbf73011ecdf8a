/* Holds a file by a shared mapping alone, and writes through it on request.
 *
 *   mapper FILE
 *
 * Prints `mapped`, and then at each SIGUSR1 puts another digit in the file's first byte and prints `wrote N`. */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

int main(int count, char **words) {
    sigset_t wanted;
    sigemptyset(&wanted);
    sigaddset(&wanted, SIGUSR1);
    sigprocmask(SIG_BLOCK, &wanted, NULL);
    int file = count == 2 ? open(words[1], O_RDWR) : -1;
    volatile char *bytes = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (bytes == MAP_FAILED) return 1;
    dprintf(1, "mapped\n");
    for (int signal, writes = 1; !sigwait(&wanted, &signal); writes++) {
        bytes[0] = '0' + writes % 10;
        dprintf(1, "wrote %d\n", writes);
    }
}
