//! Secrets stay out of events, recordings and exports. Saved files stay exact.

use crate::harness::World;

const KNOWN: &str = "w7Qp2Zx9Lm4Rt8Vb";
const IN_A_FILE: &str = "c3Hn6Jy1Fd5Ks0Ug";
const SHAPED: &str = "ghp_Jd3Hs6Fy0Pg8Ua2Ne5Ri7Co1Wt4Bz9Qx";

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
    let mut terminal = world.terminal((80, 24), &[&["chiton"], &flags[..], &["bash", "-c", script]].concat());
    terminal.shows(SHAPED).shows("finished").press("\r").exits(0);
    for format in ["jsonl", "asciicast", "html"] {
        let export = world.chiton(&["export", "--format", format]).ok().prints("--password=");
        let export = export.lacks(&KNOWN[..8]).lacks(&KNOWN[8..]).lacks(&SHAPED[4..12]).lacks(&SHAPED[20..]);
        // An export knows the values of its own environment, and no longer those that a session read.
        assert!(format == "html" || !export.out.contains(&IN_A_FILE[..8]));
    }
    [KNOWN, IN_A_FILE, SHAPED].iter().for_each(|secret| world.store_lacks(secret));
    world.chiton(&["diff"]).prints(KNOWN);
    world.chiton(&["undo", "--to", "0", "--yes"]).ok();
    assert_eq!(world.read("old.txt"), SHAPED);
}
