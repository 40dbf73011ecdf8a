//! No back end is taken in place of another, and one that cannot hold does not start.

use crate::harness::World;

#[test]
fn without_a_supervisor_static_is_offered_with_its_gaps_and_never_taken() {
    let world = World::new();
    for missing in ["seccomp", "ptrace"] {
        let refusal = world
            .bare(&format!("without {missing} chiton touch ran"))
            .exits(125);
        refusal
            .says("--backend static")
            .says("cannot guard files inside the workspace")
            .says("by port alone");
        assert!(!world.exists("ran"));
    }
    world
        .bare("without ptrace chiton --backend static touch ran")
        .ok()
        .says("by port alone");
    assert!(world.exists("ran"));
}

#[test]
fn static_refuses_a_kernel_on_which_the_proxy_would_open_the_network() {
    let world = World::new();
    world
        .bare("CHITON_LANDLOCK_ABI=3 chiton --backend static touch ran")
        .exits(125)
        .says("without opening the network");
    world
        .bare("CHITON_LANDLOCK_ABI=3 without seccomp chiton touch ran")
        .exits(125)
        .says("cannot offer the proxy");
    assert!(!world.exists("ran"));
}

#[test]
fn without_runsc_it_says_how_to_get_it_and_takes_none_from_the_workspace() {
    let world = World::new();
    world.write("runsc", "#!/bin/sh\n: >ran");
    world
        .bare("chmod +x runsc; PATH=$PWD:${PATH%%:*} chiton --backend gvisor /bin/true")
        .exits(125)
        .says("apt install runsc");
    assert!(!world.exists("ran"));
}

#[test]
fn a_launch_that_probes_first_stops_if_one_gets_through() {
    let world = World::new();
    let flags = ["--backend", "static", "--probe-first"];
    world
        .inside_with(&flags, "true")
        .ok()
        .says("testing the sandbox");
    world.config("[env]\npass = ['*']");
    world
        .inside_with(&flags, "touch ran")
        .exits(125)
        .says("no token from the environment");
    assert!(!world.exists("ran"));
}
