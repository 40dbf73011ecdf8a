/* floor WAY COMMAND...: runs a command under the least that each way of watching it can cost. It guards nothing.
 *
 *   trap      traps opens, execs and changes to files, as chiton does, and lets each go on at once
 *   path      the same, after reading the path of each open and the folder that it is relative to
 *   inotify   traps nothing, and hears the opens in every folder below this one */
#define _GNU_SOURCE
#include <fcntl.h>
#include <ftw.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#define TRAP(call) BPF_JUMP(BPF_JMP | BPF_JEQ, call, 0, 1), BPF_STMT(BPF_RET, SECCOMP_RET_USER_NOTIF)

static int source, reads_paths;
static pthread_barrier_t is_open;

static void *answer(void *unused) {
    char path[256], link[32];
    int folder = -1;
    unsigned task = 0;
    pthread_barrier_wait(&is_open);
    /* SECCOMP_IOCTL_NOTIF_SET_FLAGS, with SYNC_WAKE_UP. */
    ioctl(source, SECCOMP_IOW(4, __u64), 1UL);
    for (;;) {
        struct seccomp_notif call = {0};
        if (ioctl(source, SECCOMP_IOCTL_NOTIF_RECV, &call)) continue;
        if (reads_paths && call.data.nr == SYS_openat) {
            if (task != call.pid) {
                close(folder);
                snprintf(link, sizeof link, "/proc/%u/fd", task = call.pid);
                folder = open(link, O_PATH);
            }
            struct iovec ours = {path, sizeof path}, theirs = {(void *)call.data.args[1], sizeof path};
            snprintf(link, sizeof link, "%d", (int)call.data.args[0]);
            if (process_vm_readv(call.pid, &ours, 1, &theirs, 1, 0) > 0 && *path != '/')
                (void)!readlinkat(folder, link, path, sizeof path);
        }
        struct seccomp_notif_resp reply = {.id = call.id, .flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE};
        ioctl(source, SECCOMP_IOCTL_NOTIF_SEND, &reply);
    }
    return unused;
}

static void *hear(void *unused) {
    static char events[1 << 16];
    while (read(source, events, sizeof events) > 0) usleep(5000);
    return unused;
}

static int watch(const char *path, const struct stat *about, int kind, struct FTW *place) {
    (void)about, (void)place;
    return kind == FTW_D && inotify_add_watch(source, path, IN_OPEN) < 0;
}

int main(int count, char **words) {
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        TRAP(SYS_openat), TRAP(SYS_execve), TRAP(SYS_unlinkat), TRAP(SYS_mkdirat), TRAP(SYS_utimensat), TRAP(SYS_fchmod),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {sizeof steps / sizeof *steps, steps};
    pthread_t thread;
    if (count < 3) return 2;
    reads_paths = !strcmp(words[1], "path");
    if (!strcmp(words[1], "inotify")) {
        source = inotify_init1(IN_CLOEXEC);
        if (nftw(".", watch, 64, FTW_PHYS) || pthread_create(&thread, NULL, hear, NULL)) return 1;
    } else {
        /* That thread starts first, and so stays outside the filter. */
        pthread_barrier_init(&is_open, NULL, 2);
        if (pthread_create(&thread, NULL, answer, NULL) || prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)) return 1;
        source = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER, &program);
        if (source < 0) return 1;
        pthread_barrier_wait(&is_open);
    }
    int status = 1;
    if (!fork()) _exit(execvp(words[2], words + 2));
    wait(&status);
    return status != 0;
}
