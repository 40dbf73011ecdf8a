//! The seccomp program: which calls go to the supervisor, and which are refused outright.

use std::ops::Range;

use libc::{c_long, sock_filter};

use super::datagrams::RESERVED_BITS;
use super::draft_numbers;
use super::landlock_rules::{GUARDS_SOCKETS, SCOPES_SIGNALS};
use super::sys::ADDRESS_QUERIES;

#[cfg(target_arch = "x86_64")]
const NATIVE_ARCH: u32 = 0xc000_003e;
#[cfg(target_arch = "aarch64")]
const NATIVE_ARCH: u32 = 0xc000_00b7;

#[cfg(target_arch = "x86_64")]
pub const SYS_RENAMEAT: libc::c_long = libc::SYS_renameat;
#[cfg(target_arch = "aarch64")]
pub const SYS_RENAMEAT: libc::c_long = 38;
#[cfg(target_arch = "x86_64")]
const LEGACY_OPEN: Option<c_long> = Some(libc::SYS_open);
#[cfg(target_arch = "aarch64")]
const LEGACY_OPEN: Option<c_long> = None;
pub const SYS_FCHMODAT2: c_long = 452;
/// `mseal`. Later calls, the x32 ABI among them, are unknown here and look absent.
const LAST_KNOWN_CALL: u32 = 462;

const ALLOW: u32 = libc::SECCOMP_RET_ALLOW;
const TRAP: u32 = libc::SECCOMP_RET_USER_NOTIF;
const FORBIDDEN: u32 = fail(libc::EPERM);
/// Makes a program fall back on an older call that the supervisor understands.
const ABSENT: u32 = fail(libc::ENOSYS);

const fn fail(errno: i32) -> u32 {
    libc::SECCOMP_RET_ERRNO | errno.cast_unsigned()
}

/// A test on the low 32 bits of an argument, which is all that the kernel reads of an int.
#[derive(Clone, Copy)]
enum Test {
    Is(usize, u32),
    IsNot(usize, u32),
    HasAny(usize, u32),
    HasNone(usize, u32),
}
use Test::{HasAny, HasNone, Is, IsNot};

/// A system call, its tests each with an action, and the action if no test holds. The first that holds wins.
type Rule = (c_long, Vec<(Test, u32)>, u32);

fn rules(landlock_abi: u8, keeper: u32) -> Vec<Rule> {
    use libc::*;
    let unless_self = |calls: &[c_long]| {
        calls
            .iter()
            .map(|call| (*call, vec![(Is(0, 0), ALLOW)], TRAP))
            .collect()
    };
    let bits = |bits: c_int| bits.cast_unsigned();
    let unreserved = RESERVED_BITS.map(|bit| (HasNone(0, bit), ALLOW));
    let if_reserved = |calls: &[c_long]| {
        calls
            .iter()
            .map(|call| (*call, unreserved.into(), TRAP))
            .collect()
    };
    let fast_open = |argument| (HasAny(argument, bits(MSG_FASTOPEN)), fail(EOPNOTSUPP));
    let namespaces = bits(
        CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWPID | CLONE_NEWNET | CLONE_NEWIPC | CLONE_NEWUTS,
    );

    #[rustfmt::skip]
    let mut groups: Vec<Vec<Rule>> = vec![
        // The supervisor performs these.
        all(&[SYS_mkdirat, SYS_mknodat, SYS_unlinkat, SYS_renameat2, SYS_linkat, SYS_symlinkat, SYS_truncate], TRAP),
        all(&[SYS_fchmod, SYS_fchmodat, SYS_FCHMODAT2, SYS_fchown, SYS_fchownat, SYS_utimensat], TRAP),
        all(&[SYS_setxattr, SYS_lsetxattr, SYS_fsetxattr, SYS_removexattr, SYS_lremovexattr, SYS_fremovexattr], TRAP),
        all(&[SYS_socket, SYS_connect, SYS_bind, SYS_listen, SYS_execve, SYS_execveat, SYS_exit_group], TRAP),
        all(&[SYS_RENAMEAT, SYS_openat2], TRAP),
        // These would give away that a UDP socket is emulated.
        if_reserved(&[SYS_recvfrom, SYS_recvmsg, SYS_getsockname, SYS_getpeername, SYS_setsockopt]),
        // System V objects are shared by number with the user's other programs.
        all(&[SYS_shmget, SYS_shmat, SYS_shmctl, SYS_semget, SYS_semop, SYS_semtimedop, SYS_semctl], TRAP),
        all(&[SYS_msgget, SYS_msgsnd, SYS_msgrcv, SYS_msgctl], TRAP),
        // Landlock does not keep these from acting on the user's other processes.
        unless_self(&[SYS_prlimit64, SYS_sched_setaffinity, SYS_sched_setscheduler, SYS_sched_setparam, SYS_sched_setattr]),
        all(&[SYS_setpriority, SYS_ioprio_set], TRAP),
        // These hide their arguments from the filter, or make calls that it never sees.
        all(&[SYS_clone3, SYS_io_uring_setup, SYS_io_uring_enter, SYS_io_uring_register], ABSENT),
        // The kernel's key rings hold credentials, and its message queues lead to other programs.
        all(&[SYS_add_key, SYS_request_key, SYS_keyctl, SYS_mq_open, SYS_mq_unlink], ABSENT),
        // These change what a path means, reach files without one, or open up more of the kernel.
        all(&[SYS_mount, SYS_umount2, SYS_pivot_root, SYS_chroot, SYS_setns, SYS_open_tree, SYS_move_mount], FORBIDDEN),
        all(&[SYS_fsopen, SYS_fspick, SYS_fsmount, SYS_mount_setattr, SYS_open_by_handle_at, SYS_fanotify_init], FORBIDDEN),
        all(&[SYS_bpf, SYS_perf_event_open, SYS_userfaultfd, SYS_syslog, SYS_acct, SYS_quotactl], FORBIDDEN),
        // This could rewrite the arguments of a program that waits for approval.
        all(&[SYS_process_vm_writev], FORBIDDEN),
        vec![
            // An O_PATH descriptor gives no access, and opening through it is trapped again.
            (SYS_openat, vec![(HasAny(2, bits(O_PATH)), ALLOW)], TRAP),
            (SYS_clone, vec![(HasAny(0, namespaces), TRAP)], ALLOW),
            (SYS_unshare, vec![(HasAny(0, namespaces), TRAP)], ALLOW),
            // A signal to its own group must not reach the keeper.
            (SYS_setpgid, vec![(Is(1, keeper), FORBIDDEN)], ALLOW),
            // The supervisor must be able to read the arguments of every call.
            (SYS_prctl, vec![(Is(0, bits(PR_SET_DUMPABLE)), fail(0))], ALLOW),
            // Datagram and raw sockets, which can send anywhere, both have this bit in their type.
            (SYS_socketpair, vec![(IsNot(0, bits(AF_UNIX)), fail(EOPNOTSUPP)), (HasAny(1, bits(SOCK_DGRAM)), TRAP)], ALLOW),
            // TCP Fast Open connects without `connect`.
            (SYS_sendto, vec![fast_open(3), (IsNot(5, 0), TRAP)], ALLOW),
            (SYS_sendmsg, [&[fast_open(2)], &unreserved[..]].concat(), TRAP),
            (SYS_sendmmsg, [&[fast_open(3)], &unreserved[..]].concat(), TRAP),
        ],
    ];
    #[cfg(target_arch = "x86_64")]
    #[rustfmt::skip]
    groups.extend([
        all(&[SYS_creat, SYS_mkdir, SYS_mknod, SYS_unlink, SYS_rmdir, SYS_rename, SYS_link, SYS_symlink], TRAP),
        all(&[SYS_chmod, SYS_chown, SYS_lchown, SYS_utime, SYS_utimes, SYS_futimesat], TRAP),
        all(&[SYS_uselib], ABSENT),
        vec![(SYS_open, vec![(HasAny(1, bits(O_PATH)), ALLOW)], TRAP)],
    ]);

    if landlock_abi < SCOPES_SIGNALS {
        groups.push(signal_rules());
    }
    groups.push(vec![ioctl_rule(landlock_abi)]);
    groups.concat()
}

/// The same action for each of these calls, whatever the arguments.
fn all(calls: &[c_long], action: u32) -> Vec<Rule> {
    calls.iter().map(|call| (*call, vec![], action)).collect()
}

/// For QEMU, which is given its one socket, and may make no other.
pub fn machine_program(landlock_abi: u8, keeper: u32) -> Vec<sock_filter> {
    use libc::*;
    let mut all_rules = all(
        &[
            SYS_socket,
            SYS_connect,
            SYS_bind,
            SYS_ptrace,
            SYS_process_vm_readv,
        ],
        FORBIDDEN,
    );
    // Landlock guards neither metadata nor, on older kernels, a file's length and signals.
    let is_needed = |call| {
        [
            SYS_openat,
            SYS_execve,
            SYS_exit_group,
            SYS_ioctl,
            SYS_tgkill,
        ]
        .contains(&call)
            || LEGACY_OPEN == Some(call)
    };
    all_rules.extend(all(
        &[SYS_recvmsg, SYS_sendmsg, SYS_getsockname, SYS_getpeername],
        ALLOW,
    ));
    for (call, mut tests, otherwise) in rules(landlock_abi, keeper) {
        let replace = |action| match action {
            TRAP if is_needed(call) => ALLOW,
            TRAP => FORBIDDEN,
            other => other,
        };
        for (_, action) in &mut tests {
            *action = replace(*action);
        }
        all_rules.push((call, tests, replace(otherwise)));
    }
    compile(all_rules)
}

/// For the command in a virtual machine. The helper there hears of these calls, and reports them.
pub fn guest_program() -> Vec<sock_filter> {
    use libc::*;
    let trapped = all(
        &[
            SYS_execve,
            SYS_execveat,
            SYS_exit_group,
            SYS_connect,
            SYS_listen,
        ],
        TRAP,
    );
    let unseen = all(
        &[
            SYS_io_uring_setup,
            SYS_io_uring_enter,
            SYS_io_uring_register,
        ],
        ABSENT,
    );
    compile([trapped, unseen, all(&[SYS_process_vm_writev], FORBIDDEN)].concat())
}

/// For kernels whose Landlock does not keep signals inside the sandbox.
fn signal_rules() -> Vec<Rule> {
    use libc::*;
    const F_SETOWN_EX: u32 = 15;
    let senders = [
        SYS_kill,
        SYS_tkill,
        SYS_tgkill,
        SYS_rt_sigqueueinfo,
        SYS_rt_tgsigqueueinfo,
        SYS_pidfd_send_signal,
    ];
    let mut rules = all(&senders, TRAP);
    // The owner of a descriptor is sent signals too.
    let set_owner = vec![
        (Is(1, F_SETOWN.cast_unsigned()), TRAP),
        (Is(1, F_SETOWN_EX), FORBIDDEN),
    ];
    rules.push((SYS_fcntl, set_owner, ALLOW));
    rules
}

fn ioctl_rule(landlock_abi: u8) -> Rule {
    use libc::*;
    const TYPE_INTO_TERMINAL: [u32; 3] = [TIOCSTI as u32, TIOCLINUX as u32, TIOCCONS as u32];
    // FS_IOC_SETFLAGS, _SETVERSION, _FSSETXATTR, _ENABLE_VERITY and _SET_ENCRYPTION_POLICY, ext4's
    // SETVERSION, and btrfs's subvolume calls change files through a descriptor that is only open to read.
    #[rustfmt::skip]
    const CHANGE_FILES: [u32; 13] = [
        0x4008_6602, 0x4008_7602, 0x401c_5820, 0x4080_6685, 0x800c_6613, 0x4008_6604,
        0x5000_9401, 0x5000_940e, 0x5000_940f, 0x5000_9417, 0x5000_9418, 0x5000_943f, 0x4008_941a,
    ];
    // TIOCGPTPEER. Landlock would refuse it with an error after which few programs try the name instead.
    const OPEN_PTY_PEER: u32 = 0x5441;
    // FIOSETOWN and SIOCSPGRP, which choose who is sent a descriptor's signals.
    const SET_OWNER: [u32; 2] = [0x8901, 0x8902];

    let mut tests = Vec::new();
    tests.extend(ADDRESS_QUERIES.map(|request| (Is(1, request), TRAP)));
    tests.extend(TYPE_INTO_TERMINAL.map(|request| (Is(1, request), FORBIDDEN)));
    tests.push((Is(1, OPEN_PTY_PEER), FORBIDDEN));
    tests.extend(CHANGE_FILES.map(|request| (Is(1, request), fail(EOPNOTSUPP))));
    if landlock_abi < SCOPES_SIGNALS {
        tests.extend(SET_OWNER.map(|request| (Is(1, request), FORBIDDEN)));
    }
    (SYS_ioctl, tests, ALLOW)
}

/// Traps only the numbers that drafts get. It comes first, as `close` is so frequent.
fn close_rule() -> Rule {
    let Range { start, end } = draft_numbers::NUMBERS;
    let set_bits = (0..32)
        .map(|shift| 1 << shift)
        .filter(|bit| start & bit != 0);
    let mut tests: Vec<_> = set_bits.rev().map(|bit| (HasNone(0, bit), ALLOW)).collect();
    tests.push((HasAny(0, !(end - 1)), ALLOW));
    (libc::SYS_close, tests, TRAP)
}

/// The filter of the supervised back end.
///
/// A search opens files for reading relative to a folder's descriptor. Without `traps_walks`, such
/// opens are left to Landlock, which is much faster. `moves_ports` is for a fork.
pub fn program(
    landlock_abi: u8,
    keeper: u32,
    traps_walks: bool,
    moves_ports: bool,
) -> Vec<sock_filter> {
    let mut all_rules = vec![close_rule()];
    if moves_ports {
        all_rules.extend(all(&[libc::SYS_getsockname, libc::SYS_getpeername], TRAP));
    }
    if !traps_walks {
        let tests = vec![
            (HasAny(2, libc::O_PATH.cast_unsigned()), ALLOW),
            (HasAny(2, super::fast_path::CHANGING.bits()), TRAP),
            (Is(0, libc::AT_FDCWD.cast_unsigned()), TRAP),
        ];
        all_rules.push((libc::SYS_openat, tests, ALLOW));
    }
    all_rules.extend(rules(landlock_abi, keeper));
    compile(all_rules)
}

/// The filter of the `static` back end. A call that the supervisor would get is left to Landlock, or
/// refused if Landlock cannot limit it.
pub fn plain_program(landlock_abi: u8, keeper: u32) -> Vec<sock_filter> {
    use libc::*;
    let bits = |bits: c_int| bits.cast_unsigned();
    let unix = if landlock_abi >= GUARDS_SOCKETS {
        ALLOW
    } else {
        fail(EACCES)
    };
    let datagrams = HasAny(1, bits(SOCK_DGRAM));
    // Landlock filters only TCP, so every other protocol is refused, MPTCP (262) included.
    let sockets = vec![
        (Is(0, bits(AF_UNIX)), unix),
        (Is(0, bits(AF_NETLINK)), ALLOW),
        (HasAny(1, 0xf & !bits(SOCK_STREAM)), fail(EACCES)),
        (HasAny(2, !bits(IPPROTO_TCP)), fail(EPROTONOSUPPORT)),
        (Is(0, bits(AF_INET)), ALLOW),
        (Is(0, bits(AF_INET6)), ALLOW),
    ];
    let mut all_rules = vec![
        (SYS_socket, sockets, fail(EAFNOSUPPORT)),
        (
            SYS_socketpair,
            vec![
                (IsNot(0, bits(AF_UNIX)), fail(EOPNOTSUPP)),
                (datagrams, unix),
            ],
            ALLOW,
        ),
        (
            SYS_setpriority,
            vec![(IsNot(0, 0), FORBIDDEN), (Is(1, 0), ALLOW)],
            FORBIDDEN,
        ),
        (
            SYS_ioprio_set,
            vec![(IsNot(0, 1), FORBIDDEN), (Is(1, 0), ALLOW)],
            FORBIDDEN,
        ),
        // With no supervisor to read its memory, a program may turn PR_SET_DUMPABLE off.
        (SYS_prctl, Vec::new(), ALLOW),
    ];
    all_rules.extend(rules(landlock_abi, keeper).into_iter().map(without_traps));
    compile(all_rules)
}

/// Replaces each trap in a rule with a fixed answer.
fn without_traps((call, mut tests, otherwise): Rule) -> Rule {
    use libc::*;
    #[rustfmt::skip]
    const REACH_OUTSIDE: [c_long; 18] = [
        SYS_shmget, SYS_shmat, SYS_shmctl, SYS_semget, SYS_semop, SYS_semtimedop, SYS_semctl, SYS_msgget, SYS_msgsnd, SYS_msgrcv,
        SYS_msgctl, SYS_sched_setaffinity, SYS_sched_setscheduler, SYS_sched_setparam, SYS_sched_setattr, SYS_prlimit64,
        SYS_clone, SYS_unshare,
    ];
    let answer = if REACH_OUTSIDE.contains(&call) {
        FORBIDDEN
    } else {
        ALLOW
    };
    let replace = |action| if action == TRAP { answer } else { action };
    for (_, action) in &mut tests {
        *action = replace(*action);
    }
    (call, tests, replace(otherwise))
}

/// Turns rules into classic BPF. Of two rules for one call, the first counts.
fn compile(rules: Vec<Rule>) -> Vec<sock_filter> {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JGT, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W};
    let step = |code: u32, k: u32, jt: u8, jf: u8| sock_filter {
        code: code as u16,
        jt,
        jf,
        k,
    };
    let load = |offset: usize| step(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0, 0);
    let load_argument =
        |index: usize| load(std::mem::offset_of!(libc::seccomp_data, args) + 8 * index);
    let give = |action| step(BPF_RET, action, 0, 0);

    let mut program = vec![
        load(std::mem::offset_of!(libc::seccomp_data, arch)),
        step(BPF_JMP | BPF_JEQ, NATIVE_ARCH, 1, 0),
        give(libc::SECCOMP_RET_KILL_PROCESS),
        load(std::mem::offset_of!(libc::seccomp_data, nr)),
        step(BPF_JMP | BPF_JGT, LAST_KNOWN_CALL, 0, 1),
        give(ABSENT),
    ];
    for (call, tests, otherwise) in rules {
        program.push(step(
            BPF_JMP | BPF_JEQ,
            call as u32,
            0,
            3 * tests.len() as u8 + 1,
        ));
        for (test, action) in tests {
            program.extend(match test {
                Is(index, value) => [load_argument(index), step(BPF_JMP | BPF_JEQ, value, 0, 1)],
                IsNot(index, value) => [load_argument(index), step(BPF_JMP | BPF_JEQ, value, 1, 0)],
                HasNone(index, bits) => {
                    [load_argument(index), step(BPF_JMP | BPF_JSET, bits, 1, 0)]
                }
                HasAny(index, bits) => [load_argument(index), step(BPF_JMP | BPF_JSET, bits, 0, 1)],
            });
            program.push(give(action));
        }
        program.push(give(otherwise));
    }
    program.push(give(ALLOW));
    program
}
