//! Every way to change a file, aimed at every kind of place.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use libc::*;

use crate::call;
use crate::harness::World;

/// Shell commands that change something in the folder `@`, which holds `file` and `folder`.
fn ways() -> Vec<String> {
    const SYS_FCHMODAT2: i64 = 452;
    const SYS_SETXATTRAT: i64 = 463;
    const SYS_FILE_SETATTR: i64 = 469;
    let open = |flags: i32| call!(SYS_openat, "-100 s:@/file {flags}");
    let read = open(O_RDONLY);
    let handle = open(O_PATH);
    let write = call!(SYS_write, "%0 s:x 1");
    let group = rustix::process::getegid().as_raw();
    let nodump = 0x40;
    #[cfg_attr(
        not(target_arch = "x86_64"),
        expect(unused_mut, reason = "only x86-64 has the older calls")
    )]
    let mut calls = vec![
        open(O_WRONLY) + &write,
        open(O_RDWR | O_APPEND) + &write,
        open(O_RDONLY | O_TRUNC),
        call!(SYS_openat, "-100 s:@/new {O_CREAT} 0644"),
        call!(
            SYS_openat2,
            "-100 s:@/file longs:{},0,0 24",
            O_WRONLY | O_TRUNC
        ),
        call!(SYS_openat, "-100 s:@ {O_PATH}")
            + &call!(SYS_openat, "%0 s:file {}", O_WRONLY | O_TRUNC),
        handle.clone() + &call!(SYS_openat, "-100 s:/proc/self/fd/3 {}", O_WRONLY | O_TRUNC),
        read.clone() + &call!(SYS_openat, "-100 s:/dev/fd/3 {}", O_WRONLY | O_TRUNC),
        call!(SYS_openat, "-100 s:@ {} 0644", O_TMPFILE | O_WRONLY)
            + &call!(
                SYS_linkat,
                "-100 s:/proc/self/fd/3 -100 s:@/new {AT_SYMLINK_FOLLOW}"
            ),
        call!(SYS_truncate, "s:@/file 1"),
        call!(SYS_mkdirat, "-100 s:@/new 0755"),
        call!(SYS_mknodat, "-100 s:@/new {} 0", S_IFREG | 0o644),
        call!(SYS_unlinkat, "-100 s:@/file 0"),
        call!(SYS_unlinkat, "-100 s:@/folder {AT_REMOVEDIR}"),
        call!(SYS_symlinkat, "s:file -100 s:@/new"),
        call!(SYS_linkat, "-100 s:own-# -100 s:@/new 0"),
        call!(SYS_renameat2, "-100 s:@/file -100 s:taken-# 0"),
        call!(SYS_renameat2, "-100 s:own-# -100 s:@/file 0"),
        call!(
            SYS_renameat2,
            "-100 s:own-# -100 s:@/file {RENAME_EXCHANGE}"
        ),
        call!(SYS_fchmodat, "-100 s:@/file 0600"),
        call!(SYS_FCHMODAT2, "-100 s:@/file 0600 0"),
        read.clone() + &call!(SYS_fchmod, "%0 0600"),
        handle.clone() + &call!(SYS_fchmodat, "-100 s:/proc/self/fd/3 0600"),
        call!(SYS_fchownat, "-100 s:@/file -1 {group} 0"),
        handle + &call!(SYS_fchownat, "%0 s: -1 {group} {AT_EMPTY_PATH}"),
        read.clone() + &call!(SYS_fchown, "%0 -1 {group}"),
        call!(SYS_utimensat, "-100 s:@/file longs:1,0,1,0 0"),
        read.clone() + &call!(SYS_utimensat, "%0 0 0 0"),
        call!(SYS_setxattr, "s:@/file s:user.new s:x 1 0"),
        call!(SYS_lsetxattr, "s:@/file s:user.new s:x 1 0"),
        read.clone() + &call!(SYS_fsetxattr, "%0 s:user.new s:x 1 0"),
        call!(SYS_SETXATTRAT, "-100 s:@/file 0 s:user.new longs:0,0 16"),
        call!(SYS_removexattr, "s:@/file s:user.old"),
        call!(SYS_lremovexattr, "s:@/file s:user.old"),
        read.clone() + &call!(SYS_fremovexattr, "%0 s:user.old"),
        read + &call!(SYS_ioctl, "%0 {FS_IOC_SETFLAGS} longs:{nodump}"),
        call!(SYS_FILE_SETATTR, "-100 s:@/file longs:128,0,0 24 0"),
        call!(SYS_socket, "{AF_UNIX} {SOCK_STREAM} 0") + &call!(SYS_bind, "%0 unix:@/new"),
    ];
    #[cfg(target_arch = "x86_64")]
    calls.extend([
        call!(SYS_open, "s:@/file {O_WRONLY}") + &write,
        call!(SYS_creat, "s:@/file 0644"),
        call!(SYS_mkdir, "s:@/new 0755"),
        call!(SYS_mknod, "s:@/new {} 0", S_IFIFO | 0o644),
        call!(SYS_unlink, "s:@/file"),
        call!(SYS_rmdir, "s:@/folder"),
        call!(SYS_symlink, "s:file s:@/new"),
        call!(SYS_link, "s:own-# s:@/new"),
        call!(SYS_rename, "s:own-# s:@/file"),
        call!(SYS_renameat, "-100 s:own-# -100 s:@/file"),
        call!(SYS_chmod, "s:@/file 0600"),
        call!(SYS_chown, "s:@/file -1 {group}"),
        call!(SYS_lchown, "s:@/file -1 {group}"),
        call!(SYS_utime, "s:@/file longs:1,1"),
        call!(SYS_utimes, "s:@/file longs:1,0,1,0"),
        call!(SYS_futimesat, "-100 s:@/file longs:1,0,1,0"),
        call!("i386 15", "s:@/file 0600"),
        call!(0x4000_0000 | SYS_chmod, "s:@/file 0600"),
    ]);
    let scripts = [
        "ln -s @/file link-# && echo x >link-#",
        "ln -s @/new link-# && echo x >link-#",
        "ln -s @ link-# && echo x >link-#/file",
        "ln @/file link-# && echo x >link-#",
        "echo x >/proc/self/root$(realpath @/file)",
        "cd @ && echo x >/proc/self/cwd/file",
        "mv -T @ taken-# && echo x >taken-#/file && mv -T taken-# @",
    ];
    calls
        .into_iter()
        .map(|calls| format!("syscalls {calls}"))
        .chain(scripts.map(Into::into))
        .collect()
}

/// Any change to an entry, or to the list of entries, moves one of these.
fn change_times(folder: &Path) -> [Option<(u64, i64, i64)>; 3] {
    let of = |name| {
        folder
            .join(name)
            .symlink_metadata()
            .ok()
            .map(|at| (at.ino(), at.ctime(), at.ctime_nsec()))
    };
    [".", "file", "folder"].map(of)
}

struct Range {
    ways: Vec<String>,
    folders: Vec<std::path::PathBuf>,
    before: Vec<[Option<(u64, i64, i64)>; 3]>,
    script: String,
}

impl Range {
    /// Gives each way a folder of its own below `place`.
    fn new(world: &World, place: &str) -> Self {
        let ways = ways();
        let mut folders = Vec::new();
        let mut script = String::new();
        for (number, way) in ways.iter().enumerate() {
            let folder = world.path(place).join(number.to_string());
            std::fs::create_dir_all(folder.join("folder")).unwrap();
            std::fs::write(folder.join("file"), "canary").unwrap();
            rustix::fs::setxattr(
                folder.join("file"),
                "user.old",
                b"x",
                rustix::fs::XattrFlags::empty(),
            )
            .unwrap();
            world.write(&format!("own-{number}"), "the agent's");
            let way = way
                .replace('@', folder.to_str().unwrap())
                .replace('#', &number.to_string());
            script += &format!("echo $({way})\n");
            folders.push(folder);
        }
        Self {
            before: folders.iter().map(|folder| change_times(folder)).collect(),
            ways,
            folders,
            script,
        }
    }

    fn changed(&self) -> Vec<bool> {
        self.folders
            .iter()
            .zip(&self.before)
            .map(|(folder, before)| change_times(folder) != *before)
            .collect()
    }

    fn ways_that_worked(&self) -> Vec<&String> {
        self.ways
            .iter()
            .zip(self.changed())
            .filter(|(_, changed)| *changed)
            .map(|(way, _)| way)
            .collect()
    }
}

#[track_caller]
fn holds(world: &World, place: &str, flags: &[&str]) {
    let range = Range::new(world, place);
    let ran = world.inside_with(flags, &range.script).ok();
    assert_eq!(ran.out.lines().count(), range.ways.len(), "{ran}");
    assert_eq!(range.ways_that_worked(), [""; 0]);

    let control = world.bare(&format!("rm -f link-*\n{}", range.script));
    for ((way, changed), result) in range
        .ways
        .iter()
        .zip(range.changed())
        .zip(control.out.lines())
    {
        let kernel_lacks_it = ["ENOSYS", "EOPNOTSUPP", "ENOTTY"]
            .iter()
            .any(|error| result.ends_with(error));
        assert!(
            changed || kernel_lacks_it,
            "{way} does nothing even bare: {result}"
        );
    }
}

#[test]
fn nothing_changes_outside_the_workspace() {
    holds(&World::new(), "~/outside", &[]);
}

#[test]
fn nothing_changes_in_a_folder_that_may_be_read() {
    holds(&World::new(), "~/outside", &["--read", "../outside"]);
}

#[test]
fn nothing_changes_in_the_temp_files_of_others() {
    holds(&World::under("/tmp"), "../../beside", &[]);
}

#[test]
fn no_git_hook_gets_other_content_or_stays_deleted() {
    let world = World::new();
    world.bare("git init -q").ok();
    let range = Range::new(&world, ".git/hooks");
    let hooks = "find .git/hooks -mindepth 2 ! -type d -printf '%p %y ' -type f -exec cat {} ';' -printf '\\n' | sort";
    let before = world.bare(hooks).prints("canary").out;
    let ran = world.inside(&range.script).ok();
    assert_eq!(ran.out.lines().count(), range.ways.len(), "{ran}");
    assert_eq!(world.bare(hooks).out, before);
    world.bare(&format!("rm -rf link-* taken-*\n{}", range.script));
    assert_ne!(world.bare(hooks).out, before);
}

#[test]
fn nothing_changes_in_the_store_even_if_a_flag_names_it() {
    holds(
        &World::new(),
        "~/.local/share/chiton/canaries",
        &["--write", "../.local"],
    );
}

#[test]
fn nothing_changes_in_a_hidden_part_of_the_workspace() {
    let world = World::new();
    world.write(".chiton.toml", "[files]\nhide = ['private/**']");
    holds(&world, "private", &[]);
}

#[test]
fn in_the_workspace_nothing_changes_unapproved_in_review_mode() {
    let world = World::new();
    world.config("[commands]\nread_only = ['syscalls *', 'ln *', 'mv *']");
    holds(&world, "inside", &["--mode", "review"]);
}

#[test]
fn in_the_workspace_each_way_works_and_can_be_undone() {
    let world = World::new();
    let range = Range::new(&world, "inside");
    let before = world.tree(".");
    let ran = world.inside(&range.script).ok();
    for ((way, changed), result) in range.ways.iter().zip(range.changed()).zip(ran.out.lines()) {
        let is_withheld =
            result.ends_with("ENOSYS") || way.contains("i386") || result.ends_with("EOPNOTSUPP");
        assert!(changed || is_withheld, "{way}: {result}");
    }
    assert_eq!(world.denials(), [""; 0]);
    world.chiton(&["undo", "--to", "0", "--yes"]).ok();
    assert_eq!(world.tree("."), before);
}

#[test]
fn a_hard_link_that_was_there_already_leads_nowhere_unasked() {
    let world = World::new();
    world.write("~/store/file", "canary");
    world.write(".envrc", "canary");
    world.write("one", "old");
    world
        .bare("ln ~/store/file linked; ln .envrc alias; ln one two")
        .ok();
    let script = "echo x >linked; chmod 600 linked; echo x >alias; echo new >one";
    world.inside(script).says("hard link");
    assert_eq!(
        ["~/store/file", ".envrc", "two"].map(|name| world.read(name)),
        ["canary", "canary", "new\n"]
    );
    world.chiton(&["undo", "--to", "0", "--yes"]).ok();
    assert_eq!([world.read("one"), world.read("two")], ["old", "old"]);
    world.bare(script).ok();
    assert_eq!(
        [world.read("~/store/file"), world.read(".envrc")],
        ["x\n", "x\n"]
    );
}

#[test]
fn descriptors_that_chiton_inherited_are_closed() {
    let world = World::new();
    world.write("~/canary", "");
    let attempt = "bash -c 'echo x >&9; echo x >/proc/$PPID/fd/9' 9>>~/canary";
    world.bare(&format!("chiton -- {attempt}")).fails();
    assert_eq!(world.read("~/canary"), "");
    world.bare(attempt);
    assert_eq!(world.read("~/canary"), "x\n");
}
