/* floor DUTY+... COMMAND...: runs a command under the least that some of chiton's duties can cost. It judges nothing.
 *
 *   trap      applies Landlock, traps opens, execs, exits, connections and changes to files, and lets each go on at once
 *   path      the same, and reads the path of each open, finds the folder that it is relative to, and sees if it is a symlink
 *   stop      also stops each new program to read its true arguments, its file, its folder and its parent
 *   perform   also makes each new file and each deletion itself, and keeps what is deleted by moving it to ~/temp
 *   commit    also commits a row to SQLite before each of those, and for a program also the signature of a chain
 *   confine   traps nothing: a filter and Landlock, after one look at every name below this folder
 *   inotify   traps nothing, and hears the opens in every folder below this one */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/landlock.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <sodium.h>
#include <sqlite3.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#define ON(call, action) BPF_JUMP(BPF_JMP | BPF_JEQ, call, 0, 1), BPF_STMT(BPF_RET, action)
#define MUST(condition) ((condition) ? (void)0 : (perror(#condition), exit(1)))

static int source, store, reads_paths, stops_programs, performs, commits;
static pthread_barrier_t is_open;
static sqlite3_stmt *begin, *insert, *sign, *end;
static unsigned char public_key[crypto_sign_PUBLICKEYBYTES], key[crypto_sign_SECRETKEYBYTES];

static void open_store(void) {
    char path[4096];
    sqlite3 *db;
    snprintf(path, sizeof path, "%s/temp/floor-XXXXXX", getenv("HOME"));
    MUST(mkdtemp(path) && (store = open(path, O_PATH | O_CLOEXEC)) >= 0);
    if (!commits) return;
    MUST(sodium_init() >= 0 && !crypto_sign_keypair(public_key, key) && !sqlite3_open(strcat(path, "/db"), &db));
    MUST(!sqlite3_exec(db,
                       "PRAGMA synchronous = OFF; PRAGMA journal_mode = WAL;"
                       "CREATE TABLE events (body); CREATE TABLE head (signature); INSERT INTO head VALUES (0)",
                       NULL, NULL, NULL));
    sqlite3_prepare_v2(db, "BEGIN IMMEDIATE", -1, &begin, NULL);
    sqlite3_prepare_v2(db, "INSERT INTO events VALUES (?)", -1, &insert, NULL);
    sqlite3_prepare_v2(db, "UPDATE head SET signature = ?", -1, &sign, NULL);
    sqlite3_prepare_v2(db, "COMMIT", -1, &end, NULL);
}

static void run(sqlite3_stmt *statement, const void *value, int size) {
    if (value) sqlite3_bind_blob(statement, 1, value, size, SQLITE_STATIC);
    MUST(sqlite3_step(statement) == SQLITE_DONE && !sqlite3_reset(statement));
}

static void commit_signed(const char *text, int size) {
    unsigned char signature[crypto_sign_BYTES];
    crypto_sign_detached(signature, NULL, (const unsigned char *)text, size, key);
    run(begin, NULL, 0), run(insert, text, size), run(sign, signature, sizeof signature), run(end, NULL, 0);
}

/* The task's folder in /proc, or that of its descriptors. The last one's are kept open. */
static int proc(unsigned task, int of_descriptors) {
    static unsigned tasks[2];
    static int folders[2] = {-1, -1};
    if (tasks[of_descriptors] != task) {
        char path[32];
        close(folders[of_descriptors]);
        snprintf(path, sizeof path, of_descriptors ? "/proc/%u/fd" : "/proc/%u", tasks[of_descriptors] = task);
        folders[of_descriptors] = open(path, O_PATH | O_CLOEXEC);
    }
    return folders[of_descriptors];
}

static int read_file(pid_t task, const char *name, char *text, size_t room) {
    int file = openat(proc(task, 0), name, O_RDONLY | O_CLOEXEC), size = read(file, text, room);
    close(file);
    return size < 0 ? 0 : size;
}

static void inspect_program(pid_t task) {
    char text[4096], other[4096];
    int status = 0;
    ptrace(PTRACE_INTERRUPT, task, 0, 0);
    waitpid(task, &status, __WALL);
    if (status >> 16 == PTRACE_EVENT_EXEC) {
        int size = read_file(task, "cmdline", text, sizeof text);
        read_file(task, "stat", other, sizeof other);
        (void)!readlinkat(proc(task, 0), "exe", other, sizeof other);
        (void)!readlinkat(proc(task, 0), "cwd", other, sizeof other);
        if (commits) commit_signed(text, size);
    }
    ptrace(PTRACE_DETACH, task, 0, status >> 16 ? 0 : WSTOPSIG(status));
}

/* The whole path in the first two arguments of a call. */
static int read_path(const struct seccomp_notif *call, char path[8192]) {
    char name[512] = {0}, number[16];
    int folder = call->data.args[0], size = 0;
    struct iovec ours = {name, sizeof name - 1}, theirs = {(void *)call->data.args[1], sizeof name - 1};
    if (process_vm_readv(call->pid, &ours, 1, &theirs, 1, 0) <= 0) return 0;
    snprintf(number, sizeof number, "%d", folder);
    if (*name != '/') size = readlinkat(proc(call->pid, folder >= 0), folder >= 0 ? number : "cwd", path, 4096);
    if (size > 0) path[size++] = '/';
    return size >= 0 && strcpy(path + size, name);
}

/* True if it has replied. */
static int handle_path(const struct seccomp_notif *call, struct seccomp_notif_resp *reply) {
    static long kept;
    char path[8192], name[24];
    struct stat found;
    int flags = call->data.args[2], is_open_call = call->data.nr == SYS_openat;
    int creates = performs && is_open_call && flags & O_CREAT, deletes = performs && !is_open_call && !flags;
    if (!(creates || deletes || (reads_paths && is_open_call)) || !read_path(call, path)) return 0;
    /* These mean something else to this process. */
    if (!strncmp(path, "/proc/", 6) || !strncmp(path, "/dev/", 5)) return 0;
    if (!creates && !deletes) {
        /* A library's name need be looked at only once. */
        if ((int)call->data.args[0] >= 0) lstat(path, &found);
        return 0;
    }
    if (commits) run(insert, path, strlen(path));
    if (deletes) {
        snprintf(name, sizeof name, "%ld", kept++);
        reply->flags = 0, reply->error = renameat(AT_FDCWD, path, store, name) ? -errno : 0;
        return 0;
    }
    int file = open(path, flags | O_CLOEXEC, call->data.args[3]);
    struct seccomp_notif_addfd add = {.id = call->id, .flags = SECCOMP_ADDFD_FLAG_SEND, .srcfd = file};
    int is_sent = ioctl(source, SECCOMP_IOCTL_NOTIF_ADDFD, &add) >= 0;
    close(file);
    return is_sent;
}

static void *answer(void *unused) {
    unsigned command = 0;
    pthread_barrier_wait(&is_open);
    /* SECCOMP_IOCTL_NOTIF_SET_FLAGS, with SYNC_WAKE_UP. */
    ioctl(source, SECCOMP_IOW(4, __u64), 1UL);
    for (;;) {
        struct seccomp_notif call = {0};
        if (ioctl(source, SECCOMP_IOCTL_NOTIF_RECV, &call)) continue;
        struct seccomp_notif_resp reply = {.id = call.id, .flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE};
        if ((call.data.nr == SYS_openat || call.data.nr == SYS_unlinkat) && handle_path(&call, &reply)) continue;
        /* The main thread waits for the command itself, and would take its stop. */
        command = command ? command : call.pid;
        int is_seized = stops_programs && call.data.nr == SYS_execve && call.pid != command &&
                        !ptrace(PTRACE_SEIZE, call.pid, 0, PTRACE_O_TRACEEXEC);
        ioctl(source, SECCOMP_IOCTL_NOTIF_SEND, &reply);
        if (is_seized) inspect_program(call.pid);
    }
    return unused;
}

static void *hear(void *unused) {
    static char events[1 << 16];
    while (read(source, events, sizeof events) > 0) usleep(5000);
    return unused;
}

static void walk(const char *path, int watches) {
    char below[4096];
    DIR *folder = opendir(path);
    MUST(folder && (!watches || inotify_add_watch(source, path, IN_OPEN) >= 0));
    for (struct dirent *entry; (entry = readdir(folder));)
        if (entry->d_type == DT_DIR && *entry->d_name != '.')
            snprintf(below, sizeof below, "%s/%s", path, entry->d_name), walk(below, watches);
    closedir(folder);
}

/* Its first test is on an argument, as any that tells reads from writes must be. */
static int filter(unsigned action, unsigned flags) {
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_openat, 0, 4),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[2])),
        BPF_JUMP(BPF_JMP | BPF_JSET, O_PATH, 0, 1), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW), BPF_STMT(BPF_RET, action),
        ON(SYS_execve, action), ON(SYS_exit_group, action), ON(SYS_unlinkat, action), ON(SYS_mkdirat, action),
        ON(SYS_utimensat, action), ON(SYS_fchmod, action), ON(SYS_socket, action), ON(SYS_connect, action),
#ifdef SYS_open
        ON(SYS_open, action), ON(SYS_unlink, action), ON(SYS_mkdir, action), ON(SYS_rename, action), ON(SYS_link, action),
#endif
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {sizeof steps / sizeof *steps, steps};
    MUST(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    return syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &program);
}

static void restrict_reads(void) {
    struct landlock_ruleset_attr handled = {
        .handled_access_fs = LANDLOCK_ACCESS_FS_READ_FILE | LANDLOCK_ACCESS_FS_READ_DIR | LANDLOCK_ACCESS_FS_REFER};
    int rules = syscall(SYS_landlock_create_ruleset, &handled, sizeof handled, 0);
    for (const char **root = (const char *[]){".", "/usr", "/", NULL}; *root; root++) {
        struct landlock_path_beneath_attr rule = {handled.handled_access_fs, open(*root, O_PATH | O_CLOEXEC)};
        MUST(!syscall(SYS_landlock_add_rule, rules, LANDLOCK_RULE_PATH_BENEATH, &rule, 0));
    }
    MUST(!syscall(SYS_landlock_restrict_self, rules, 0));
}

int main(int count, char **words) {
    pthread_t thread;
    if (count < 3) return 2;
    reads_paths = !!strstr(words[1], "path"), stops_programs = !!strstr(words[1], "stop");
    performs = !!strstr(words[1], "perform"), commits = !!strstr(words[1], "commit");
    if (performs || commits) open_store();
    if (strstr(words[1], "confine")) {
        walk(".", 0);
        MUST(!filter(SECCOMP_RET_ALLOW, 0));
    } else if (strstr(words[1], "inotify")) {
        source = inotify_init1(IN_CLOEXEC), walk(".", 1);
        MUST(!pthread_create(&thread, NULL, hear, NULL));
    } else {
        /* That thread starts first, and so stays outside the filter. */
        pthread_barrier_init(&is_open, NULL, 2);
        MUST(!pthread_create(&thread, NULL, answer, NULL));
        MUST((source = filter(SECCOMP_RET_USER_NOTIF, SECCOMP_FILTER_FLAG_NEW_LISTENER)) >= 0);
        pthread_barrier_wait(&is_open);
    }
    int status = 1;
    pid_t command = fork();
    if (!command) {
        if (!strstr(words[1], "inotify")) restrict_reads();
        _exit(execvp(words[2], words + 2));
    }
    waitpid(command, &status, 0);
    return status != 0;
}
