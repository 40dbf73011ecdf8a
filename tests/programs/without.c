/* without CALL COMMAND...: runs a command on a kernel that seems to lack something. */
#define _GNU_SOURCE
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

static const struct { const char *name; int number, error; } calls[] = {
    {"pidfd_getfd", SYS_pidfd_getfd, EPERM},
    {"landlock", SYS_landlock_create_ruleset, ENOSYS},
    {"landlock_restrict_self", SYS_landlock_restrict_self, EPERM},
    {"seccomp", SYS_seccomp, EINVAL},
    {"ptrace", SYS_ptrace, EPERM},
    {"process_vm_readv", SYS_process_vm_readv, EPERM},
};

int main(int count, char **words) {
    for (size_t i = 0; count > 2 && i < sizeof calls / sizeof *calls; i++) {
        if (strcmp(words[1], calls[i].name)) continue;
        struct sock_filter steps[] = {
            BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
            BPF_JUMP(BPF_JMP | BPF_JEQ, calls[i].number, 0, 1),
            BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | calls[i].error),
            BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
        };
        struct sock_fprog program = {4, steps};
        if (!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program))
            execvp(words[2], words + 2);
    }
    perror("without");
    return 99;
}
