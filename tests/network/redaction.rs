//! Secrets stay out of events, recordings and exports. Saved files stay exact.

use crate::harness::World;

const KNOWN: &str = "w7Qp2Zx9Lm4Rt8Vb";
const IN_A_FILE: &str = "c3Hn6Jy1Fd5Ks0Ug";
const SHAPED: &str = "ghp_Jd3Hs6Fy0Pg8Ua2Ne5Ri7Co1Wt4Bz9Qx";

#[test]
fn a_configured_credential_is_redacted_from_the_first_event_to_the_exported_diff() {
    let world = World::new();
    world.write("~/token", &format!("{IN_A_FILE}\n"));
    world.config("[[credential]]\nenv = 'ANY'\nfile = '~/token'\nhosts = ['site.test']");
    world.inside(&format!("echo {IN_A_FILE} >leak.txt")).ok();
    world.store_lacks(IN_A_FILE);
    world
        .chiton(&["export", "--format", "html"])
        .prints("leak.txt")
        .lacks(IN_A_FILE);
    world.chiton(&["diff"]).prints(IN_A_FILE);
}

#[test]
fn doctor_works_with_a_config_that_names_files_under_home() {
    let mut world = World::new();
    world.set("VAULT", world.path("~/vault"));
    let files = ["~/token", "~/vault/token", "~/.config/chiton/token"];
    for file in &files {
        world.write(file, IN_A_FILE);
    }
    let lent = ["~/token", "$VAULT/token", files[2]]
        .into_iter()
        .enumerate()
        .map(|(n, file)| {
            format!("[[credential]]\nenv = 'T{n}'\nfile = '{file}'\nhosts = ['site.test']\n")
        });
    world.write("~/more.toml", &lent.collect::<String>());
    world.config("extends = ['~/more.toml']");
    world.chiton(&["doctor"]).ok().prints("evidenced");
    for file in &files {
        assert_eq!(world.read(file), IN_A_FILE);
    }
}

#[test]
fn secrets_are_redacted_also_when_they_come_in_pieces() {
    let mut world = World::new();
    world.set("DB_PASSWORD", KNOWN);
    world.write(".env", &format!("STRIPE_KEY=\"{IN_A_FILE}\"\n"));
    world.write("old.txt", SHAPED);
    let script = r#". ./.env; for secret in $DB_PASSWORD $STRIPE_KEY $(<old.txt); do
        printf '%70s%s' 'it is ' ${secret:0:12}; sleep 0.2; echo ${secret:12}; /bin/echo --password=$secret; echo $secret >>new.txt
        done; rm old.txt; echo finished; read"#;
    let flags = ["--mode", "auto", "--env", "DB_PASSWORD", "--read", ".env"];
    let mut terminal = world.terminal(
        (80, 24),
        &[&["chiton"], &flags[..], &["bash", "-c", script]].concat(),
    );
    terminal
        .shows(SHAPED)
        .shows("finished")
        .press("\r")
        .exits(0);
    for format in ["jsonl", "asciicast", "html"] {
        let export = world
            .chiton(&["export", "--format", format])
            .ok()
            .prints("--password=");
        let export = export
            .lacks(&KNOWN[..8])
            .lacks(&KNOWN[8..])
            .lacks(&SHAPED[4..12])
            .lacks(&SHAPED[20..]);
        // An export knows the values of its own environment, and no longer those that a session read.
        assert!(format == "html" || !export.out.contains(&IN_A_FILE[..8]));
    }
    for secret in &[KNOWN, IN_A_FILE, SHAPED] {
        world.store_lacks(secret);
    }
    world.chiton(&["diff"]).prints(KNOWN);
    world.chiton(&["undo", "--to", "0", "--yes"]).ok();
    assert_eq!(world.read("old.txt"), SHAPED);
}
