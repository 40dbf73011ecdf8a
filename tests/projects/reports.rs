//! Ordinary work that users have reported broken in other sandboxes. Each row names its report.

use crate::everyday::{repository, works};
use crate::harness::World;

const SRT: &str = "https://github.com/anthropic-experimental/sandbox-runtime/issues";
const CLAUDE: &str = "https://github.com/anthropics/claude-code/issues";
const NONO: &str = "https://github.com/nolabs-ai/nono/issues";
const CODEX: &str = "https://github.com/openai/codex/issues";

#[rustfmt::skip]
const REPORTS: [(&str, u32, &str); 14] = [
    (SRT, 261, "echo a >out; exec 3<out; grep a /proc/self/fd/3 | cmp out <(echo a)"),
    (SRT, 213, "python3 -c \"import socket, tempfile; socket.socket(1).bind(tempfile.mkdtemp() + '/worker-0123456789.sock')\""),
    (SRT, 87, "id=$(ipcmk -M 4096 | grep -o '[0-9]*'); ipcrm -m $id"),
    (CLAUDE, 25990, "zsh -fc 'cat <<<heredoc'"),
    (CLAUDE, 93464, "rm -rf r.git; git init -q --bare r.git; git fetch -q r.git || true; git config branch.main.merge refs/heads/main"),
    (NONO, 602, "sh -c 'sh -c \"grep -q grep /proc/self/maps && true\" && true'"),
    (NONO, 1791, "sleep 9 & ps -o comm= -p $!; ls /proc/$!/fd; kill $!"),
    (NONO, 1420, "rm -f s; python3 -c \"import socket as k; s = k.socket(1); s.bind('s'); s.listen(400); [k.socket(1).connect('s') for _ in range(300)]\""),
    (NONO, 1399, "rm -f done; sh -c 'setsid sh -c \"sleep 0.2; touch done\" &'; until [ -e done ]; do sleep 0.1; done"),
    (CODEX, 33793, "python3 -c 'import asyncio, time; asyncio.run(asyncio.to_thread(time.sleep, 0.1))'"),
    (CODEX, 41175, "node -e 'require(\"child_process\").execFileSync(\"cat\", { input: \"a\" })'"),
    (CODEX, 24943, "python3 -c \"import multiprocessing as m; p = m.get_context('forkserver').Process(target=abs, args=[1]); p.start(); p.join(); exit(p.exitcode)\""),
    (CODEX, 16011, "echo 'int main() {}' >a.c; cc -fsanitize=leak a.c; ./a.out"),
    (CODEX, 13190, "python3 -c \"import fcntl, socket; [fcntl.ioctl(socket.socket(type=2), request, b'lo'.ljust(40, bytes(1))) for request in (0x8927, 0x8915)]\""),
];

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn what_broke_elsewhere_works() {
    let mut world = repository();
    world.add_to_path(&crate::harness::installed().join("node_modules/.bin"));
    for (tracker, number, script) in REPORTS {
        println!("{tracker}/{number}");
        world.bare(&format!("set -e; {script}")).ok();
        works(&world, script);
    }
}

/// https://github.com/nolabs-ai/nono/pull/1902
#[test]
#[ignore = "needs what .ci/isolated installs"]
fn a_java_program_can_attach_to_itself_as_mockito_does() {
    let world = World::with_installed_programs();
    world.write(
        "Attach.java",
        "class Attach { public static void main(String[] words) throws Exception {
            com.sun.tools.attach.VirtualMachine.attach(\"\" + ProcessHandle.current().pid()).getSystemProperties(); } }",
    );
    works(&world, "java -Djdk.attach.allowAttachSelf=true Attach.java");
}
