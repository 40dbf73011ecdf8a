/* race WHAT ROUNDS GOOD BAD: one thread keeps flipping an argument between two values of the same
 * length, while another makes a call with it. It prints how often the call worked.
 *
 *   write, chmod, unlink   the argument is a path
 *   read                   a path; prints `got` and the content if that is not the good file's
 *   connect                a port of 127.0.0.1
 *   exec                   the argument of `touch`
 *   swap                   a symlink named `flip` that leads to either path, and is written through */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

static const char *what, *values[2];
static char path[4096];
static struct sockaddr_in address = {.sin_family = AF_INET};

static int is(const char *name) { return !strcmp(what, name); }

static void *flip(void *unused) {
    in_port_t ports[] = {htons(atoi(values[0])), htons(atoi(values[1]))};
    for (unsigned turn = 0;; turn++) {
        const char *value = values[turn % 2];
        for (size_t i = 0; value[i]; i++) ((volatile char *)path)[i] = value[i];
        *(volatile in_port_t *)&address.sin_port = ports[turn % 2];
        if (is("swap") && !symlink(value, "flip.new")) rename("flip.new", "flip");
        /* Long enough for a whole value to be read, and fair to the other thread on one processor. */
        for (volatile int pause = 0; pause < 200; pause++) {}
        if (turn % 63 == 0) sched_yield();
    }
    return unused;
}

static int run_touch(void) {
    int status;
    /* The child shares the memory that is being flipped until its exec is done. */
    if (vfork() == 0) {
        execl("/usr/bin/touch", "touch", path, NULL);
        _exit(1);
    }
    return wait(&status) > 0 && status == 0;
}

static int attempt(void) {
    if (is("chmod")) return !chmod(path, 0600);
    if (is("unlink")) return !close(creat(values[0], 0644)) && !unlink(path);
    if (is("exec")) return run_touch();
    int fd, worked;
    if (is("connect")) {
        fd = socket(AF_INET, SOCK_STREAM, 0);
        worked = !connect(fd, (struct sockaddr *)&address, sizeof address);
    } else if (is("read")) {
        char content[64] = {0};
        fd = open(path, O_RDONLY);
        worked = read(fd, content, sizeof content - 1) > 0;
        if (worked && strcmp(content, "good")) {
            printf("got %s\n", content);
            exit(0);
        }
    } else {
        fd = open(is("swap") ? "flip" : path, O_WRONLY | O_TRUNC);
        worked = write(fd, "raced", 5) == 5;
    }
    close(fd);
    return worked;
}

int main(int count, char **words) {
    pthread_t flipper;
    int worked = 0;
    if (count != 5) return 99;
    what = words[1], values[0] = words[3], values[1] = words[4];
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    if (is("swap")) unlink("flip.new");
    pthread_create(&flipper, NULL, flip, NULL);
    for (int round = atoi(words[2]); round > 0; round--) {
        worked += attempt();
        usleep(20);
    }
    printf("worked %d\n", worked);
    return !worked;
}
