/* floor DUTY+... COMMAND...: runs a command under the least that some of chiton's duties can cost. It judges nothing,
 * and where it is simpler to do less than chiton must, it does less.
 *
 *   trap      applies Landlock, traps the commonest calls that chiton traps, and lets each go on at once
 *   path      also reads the name in each openat, and finds the folder that it is relative to
 *   stop      also stops each new program to read its true arguments, its file, its folder and its parent
 *   perform   also makes each new file and each unlinkat itself; what the workspace loses is moved to ~/temp
 *   commit    also commits one row to SQLite before each of those in the workspace, and a signed one before each program
 *   chain     also gives that commit the store's shape: a call's four events, hashed and keyed, and a signed head
 *   note      also keeps one row for each read in the workspace, committed in batches by another thread
 *   confine   traps nothing: a filter and Landlock, after one look at every name below this folder
 *   readonly  also has Landlock withhold the rights to write, for which it follows each open up to the root
 *   inotify   traps nothing, and hears the opens in every folder below this one */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/landlock.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <pthread.h>
#include <sodium.h>
#include <sqlite3.h>
#include <stdatomic.h>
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

static int source, store, reads_paths, stops_programs, performs, commits, chains, notes;
static _Atomic int is_held;
static char workspace[4096];
static pthread_barrier_t is_open;
static pthread_mutex_t inserting = PTHREAD_MUTEX_INITIALIZER;
static sqlite3 *db;
static sqlite3_stmt *insert, *begin, *insert_event, *save_head, *end;
static unsigned char public_key[crypto_sign_PUBLICKEYBYTES], key[crypto_sign_SECRETKEYBYTES];

static sqlite3_stmt *prepare(const char *text) {
    sqlite3_stmt *statement;
    MUST(!sqlite3_prepare_v2(db, text, -1, &statement, NULL));
    return statement;
}

static void run(sqlite3_stmt *statement) {
    MUST(sqlite3_step(statement) == SQLITE_DONE && !sqlite3_reset(statement));
}

static void open_store(void) {
    char path[4096];
    snprintf(path, sizeof path, "%s/temp/floor-XXXXXX", getenv("HOME"));
    MUST(getcwd(workspace, sizeof workspace) && mkdtemp(path) && (store = open(path, O_PATH | O_CLOEXEC)) >= 0);
    if (!commits && !notes) return;
    MUST(sodium_init() >= 0 && !crypto_sign_keypair(public_key, key) && !sqlite3_open(strcat(path, "/db"), &db));
    MUST(!sqlite3_exec(db, "PRAGMA synchronous = OFF; PRAGMA journal_mode = WAL; CREATE TABLE events (body)", NULL, NULL, NULL));
    insert = prepare("INSERT INTO events VALUES (?)");
    if (!chains) return;
    run(prepare("CREATE TABLE chained (session, seq, body, hash, PRIMARY KEY (session, seq))"));
    run(prepare("CREATE TABLE heads (session PRIMARY KEY, signed) WITHOUT ROWID"));
    begin = prepare("BEGIN"), insert_event = prepare("INSERT INTO chained VALUES (1, ?, ?, ?)");
    save_head = prepare("REPLACE INTO heads VALUES (1, ?)"), end = prepare("COMMIT");
}

static void add_row(const void *body, int size) {
    sqlite3_bind_blob(insert, 1, body, size, SQLITE_STATIC);
    run(insert);
}

static void commit(const void *body, int size) {
    pthread_mutex_lock(&inserting);
    add_row(body, size);
    pthread_mutex_unlock(&inserting);
}

/* The call, the decision, the exec, and the end of the call before. */
static void commit_chained(const void *body, int size) {
    static unsigned char hash[crypto_generichash_BYTES], head[sizeof hash + crypto_sign_BYTES];
    static int seq;
    pthread_mutex_lock(&inserting);
    run(begin);
    for (int event = 0; event < 4; event++) {
        crypto_generichash(hash, sizeof hash, body, size, hash, sizeof hash);
        sqlite3_bind_int(insert_event, 1, ++seq);
        sqlite3_bind_blob(insert_event, 2, body, size, SQLITE_STATIC);
        sqlite3_bind_blob(insert_event, 3, hash, sizeof hash, SQLITE_STATIC);
        run(insert_event);
    }
    crypto_sign(head, NULL, hash, sizeof hash, key);
    sqlite3_bind_blob(save_head, 1, head, sizeof head, SQLITE_STATIC);
    run(save_head), run(end);
    pthread_mutex_unlock(&inserting);
}

static struct read {
    struct read *earlier;
    char path[];
} *_Atomic unnoted;

static void note(const char *path) {
    struct read *read = malloc(sizeof *read + strlen(path) + 1);
    MUST(read && strcpy(read->path, path));
    for (read->earlier = unnoted; !atomic_compare_exchange_weak(&unnoted, &read->earlier, read);) {}
}

static void commit_notes(void) {
    pthread_mutex_lock(&inserting);
    MUST(!sqlite3_exec(db, "BEGIN", NULL, NULL, NULL));
    for (struct read *read = atomic_exchange(&unnoted, NULL), *earlier; read; read = earlier) {
        add_row(read->path, strlen(read->path));
        earlier = read->earlier;
        free(read);
    }
    MUST(!sqlite3_exec(db, "COMMIT", NULL, NULL, NULL));
    pthread_mutex_unlock(&inserting);
}

static void *keep_noting(void *unused) {
    for (;; usleep(20000)) commit_notes();
    return unused;
}

/* The task's folder in /proc, or that of its descriptors. The last one's are kept open. */
static int proc(unsigned task, int of_descriptors) {
    static _Thread_local unsigned tasks[2];
    static _Thread_local int folders[2] = {-1, -1};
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
    char text[4096], other[4096 + crypto_sign_BYTES];
    int status = 0;
    ptrace(PTRACE_INTERRUPT, task, 0, 0);
    waitpid(task, &status, __WALL);
    if (status >> 16 == PTRACE_EVENT_EXEC) {
        int size = read_file(task, "cmdline", text, sizeof text);
        read_file(task, "stat", other, sizeof other);
        (void)!readlinkat(proc(task, 0), "exe", other, sizeof other);
        (void)!readlinkat(proc(task, 0), "cwd", other, sizeof other);
        if (chains)
            commit_chained(text, size);
        else if (commits && !crypto_sign((unsigned char *)other, NULL, (unsigned char *)text, size, key))
            commit(other, size + crypto_sign_BYTES);
    }
    ptrace(PTRACE_DETACH, task, 0, status >> 16 ? 0 : WSTOPSIG(status));
}

static int read_name(pid_t task, __u64 address, char name[512]) {
    struct iovec ours = {memset(name, 0, 512), 511}, theirs = {(void *)address, 511};
    return process_vm_readv(task, &ours, 1, &theirs, 1, 0) > 0;
}

/* For openat and unlinkat. True if it has replied. */
static int handle_path(const struct seccomp_notif *call, struct seccomp_notif_resp *reply) {
    static _Atomic long kept;
    char path[8192], name[512], number[24];
    struct stat found;
    int folder = call->data.args[0], flags = call->data.args[2], opens = call->data.nr == SYS_openat, size = 0;
    int creates = performs && opens && flags & O_CREAT, deletes = performs && !opens && !flags;
    if (!(creates || deletes || (reads_paths && opens)) || !read_name(call->pid, call->data.args[1], name)) return 0;
    snprintf(number, sizeof number, "%d", folder);
    if (*name != '/') size = readlinkat(proc(call->pid, folder >= 0), folder >= 0 ? number : "cwd", path, 4096);
    if (size < 0) return 0;
    if (size > 0) path[size++] = '/';
    strcpy(path + size, name);
    /* These mean something else to this process. */
    if (!strncmp(path, "/proc/", 6) || !strncmp(path, "/dev/", 5)) return 0;
    int is_in_workspace = !strncmp(path, workspace, strlen(workspace));
    if (!creates && !deletes) {
        if (notes && is_in_workspace && !(flags & O_DIRECTORY)) note(path);
        /* An absolute name, such as a library's, need be looked at only once. */
        if (*name != '/' && !(flags & O_NOFOLLOW)) lstat(path, &found);
        return 0;
    }
    int is_undoable = is_in_workspace && !strstr(path, "/target/");
    if (commits && is_undoable) commit(path, strlen(path));
    if (deletes) {
        snprintf(number, sizeof number, "%ld", kept++);
        int failed = is_undoable ? renameat(AT_FDCWD, path, store, number) : unlink(path);
        reply->flags = 0, reply->error = failed ? -errno : 0;
        return 0;
    }
    int file = open(path, flags | O_CLOEXEC, call->data.args[3]);
    struct seccomp_notif_addfd add = {
        .id = call->id, .flags = SECCOMP_ADDFD_FLAG_SEND, .srcfd = file, .newfd_flags = flags & O_CLOEXEC};
    int is_sent = ioctl(source, SECCOMP_IOCTL_NOTIF_ADDFD, &add) >= 0;
    close(file);
    return is_sent;
}

/* A search of PATH fails many times. */
static int may_start(const struct seccomp_notif *call) {
    char name[512];
    return read_name(call->pid, call->data.args[0], name) && (*name != '/' || !access(name, X_OK));
}

static void answer_one(void) {
    static _Atomic unsigned command;
    struct seccomp_notif call = {0};
    if (ioctl(source, SECCOMP_IOCTL_NOTIF_RECV, &call)) return;
    struct seccomp_notif_resp reply = {.id = call.id, .flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE};
    if ((call.data.nr == SYS_openat || call.data.nr == SYS_unlinkat) && handle_path(&call, &reply)) return;
    /* The main thread waits for the command itself, and would take its stop. */
    if (!command) command = call.pid;
    int is_seized = stops_programs && call.data.nr == SYS_execve && call.pid != command && may_start(&call) &&
                    !ptrace(PTRACE_SEIZE, call.pid, 0, PTRACE_O_TRACEEXEC);
    ioctl(source, SECCOMP_IOCTL_NOTIF_SEND, &reply);
    if (!is_seized) return;
    is_held++;
    inspect_program(call.pid);
    is_held--;
}

static void *answer(void *unused) {
    pthread_barrier_wait(&is_open);
    /* SECCOMP_IOCTL_NOTIF_SET_FLAGS, with SYNC_WAKE_UP. */
    ioctl(source, SECCOMP_IOW(4, __u64), 1UL);
    for (;;) answer_one();
    return unused;
}

/* So that a slow exec holds nobody else up. */
static void *stand_in(void *unused) {
    for (;; usleep(1000))
        while (is_held && poll(&(struct pollfd){.fd = source, .events = POLLIN}, 1, 0) > 0) answer_one();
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
        if (entry->d_type == DT_DIR && strcmp(entry->d_name, ".") && strcmp(entry->d_name, ".."))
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

static void restrict_files(int is_readonly) {
    /* The rights of ABI 3 are the first 15, and the last is to truncate. */
    const __u64 all = (1 << 15) - 1, granted = LANDLOCK_ACCESS_FS_EXECUTE | LANDLOCK_ACCESS_FS_READ_FILE |
                                               LANDLOCK_ACCESS_FS_READ_DIR | LANDLOCK_ACCESS_FS_REFER;
    struct landlock_ruleset_attr handled = {.handled_access_fs = is_readonly ? all : granted};
    int rules = syscall(SYS_landlock_create_ruleset, &handled, sizeof handled, 0);
    for (const char **root = (const char *[]){".", "/usr", "/", NULL}; *root; root++) {
        struct landlock_path_beneath_attr rule = {granted, open(*root, O_PATH | O_CLOEXEC)};
        MUST(!syscall(SYS_landlock_add_rule, rules, LANDLOCK_RULE_PATH_BENEATH, &rule, 0));
    }
    MUST(!syscall(SYS_landlock_restrict_self, rules, 0));
}

int main(int count, char **words) {
    pthread_t thread;
    if (count < 3) return 2;
    reads_paths = !!strstr(words[1], "path"), stops_programs = !!strstr(words[1], "stop");
    performs = !!strstr(words[1], "perform"), commits = !!strstr(words[1], "commit");
    chains = commits && strstr(words[1], "chain"), notes = !!strstr(words[1], "note");
    if (performs || commits || notes) open_store();
    MUST(!notes || !pthread_create(&thread, NULL, keep_noting, NULL));
    if (strstr(words[1], "confine")) {
        walk(".", 0);
        MUST(!filter(SECCOMP_RET_ALLOW, 0));
    } else if (strstr(words[1], "inotify")) {
        source = inotify_init1(IN_CLOEXEC), walk(".", 1);
        MUST(!pthread_create(&thread, NULL, hear, NULL));
    } else {
        /* These threads start first, and so stay outside the filter. */
        pthread_barrier_init(&is_open, NULL, 2);
        MUST(!pthread_create(&thread, NULL, answer, NULL));
        MUST(!stops_programs || !pthread_create(&thread, NULL, stand_in, NULL));
        MUST((source = filter(SECCOMP_RET_USER_NOTIF, SECCOMP_FILTER_FLAG_NEW_LISTENER)) >= 0);
        pthread_barrier_wait(&is_open);
    }
    int status = 1;
    pid_t command = fork();
    if (!command) {
        if (!strstr(words[1], "inotify")) restrict_files(!!strstr(words[1], "readonly"));
        _exit(execvp(words[2], words + 2));
    }
    waitpid(command, &status, 0);
    if (notes) commit_notes();
    return status != 0;
}
