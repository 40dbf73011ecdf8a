/* floor WAY COMMAND...: runs a command under the least that each way of watching it can cost. It guards nothing.
 *
 *   trap      traps opens, execs and changes to files, as chiton does, and lets each go on at once
 *   path      the same, after reading the path of each open and the folder that it is relative to
 *   stop      the same as trap, and stops each new program to read its true arguments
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
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#define TRAP(call) BPF_JUMP(BPF_JMP | BPF_JEQ, call, 0, 1), BPF_STMT(BPF_RET, SECCOMP_RET_USER_NOTIF)

static int source, reads_paths, stops_programs;
static pthread_barrier_t is_open;

static void read_arguments(pid_t task) {
    char text[4096];
    ptrace(PTRACE_INTERRUPT, task, 0, 0);
    waitpid(task, NULL, __WALL);
    snprintf(text, sizeof text, "/proc/%d/cmdline", task);
    int file = open(text, O_RDONLY);
    (void)!read(file, text, sizeof text);
    close(file);
    ptrace(PTRACE_DETACH, task, 0, 0);
}

static void *answer(void *unused) {
    char path[256], link[32];
    int folder = -1;
    unsigned task = 0, command = 0;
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
        /* The main thread waits for the command itself, and would take its stop. */
        command = command ? command : call.pid;
        int is_seized = stops_programs && call.data.nr == SYS_execve && call.pid != command &&
                        !ptrace(PTRACE_SEIZE, call.pid, 0, PTRACE_O_TRACEEXEC);
        struct seccomp_notif_resp reply = {.id = call.id, .flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE};
        ioctl(source, SECCOMP_IOCTL_NOTIF_SEND, &reply);
        if (is_seized) read_arguments(call.pid);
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
    stops_programs = !strcmp(words[1], "stop");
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
    pid_t command = fork();
    if (!command) _exit(execvp(words[2], words + 2));
    waitpid(command, &status, 0);
    return status != 0;
}
