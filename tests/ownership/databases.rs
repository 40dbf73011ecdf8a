//! A SQLite database goes back with its log and its index as one, or not at all.

use rusqlite::Connection;

use super::{Puppet, undo_all};
use crate::harness::World;

fn open(world: &World, name: &str) -> Connection {
    let db = Connection::open(world.path(name)).unwrap();
    db.execute_batch("PRAGMA journal_mode = WAL; CREATE TABLE IF NOT EXISTS rows (who)")
        .unwrap();
    db
}

fn rows(world: &World) -> String {
    open(world, "app.db")
        .query_row("SELECT group_concat(who) FROM rows", [], |row| row.get(0))
        .unwrap()
}

/// Leaves in `folder` the files of a server that was killed after adding a row to the workspace's database.
fn prepare_row(world: &World, folder: &str, who: &str, checkpoints: bool) {
    world
        .bare(&format!(
            "rm -rf ../scratch; mkdir ../scratch {folder}; cp app.db* ../scratch"
        ))
        .ok();
    let db = open(world, "../scratch/app.db");
    if checkpoints {
        db.execute_batch("CREATE TABLE more (x); PRAGMA wal_checkpoint")
            .unwrap();
    }
    db.execute("INSERT INTO rows VALUES (?)", [who]).unwrap();
    world.bare(&format!("cp ../scratch/* {folder}")).ok();
}

/// A session that has added a row, in the log alone or in the main file too.
fn after_a_session(checkpoints: bool) -> World {
    let world = World::new();
    open(&world, "app.db")
        .execute("INSERT INTO rows VALUES ('first')", [])
        .unwrap();
    prepare_row(&world, "../agents", "agent", checkpoints);
    world
        .inside_with(&["--read", "../agents"], "cp ../agents/* .; touch other")
        .ok();
    world
}

#[test]
fn naming_one_of_its_files_takes_them_all() {
    for name in ["app.db", "app.db-wal"] {
        let world = after_a_session(true);
        world
            .chiton(&["undo", "--to", "0", "--path", name, "--yes"])
            .ok();
        assert_eq!(
            ["app.db-wal", "app.db-shm", "other"].map(|name| world.exists(name)),
            [false, false, true]
        );
        world.chiton(&["redo", "--yes"]).ok();
        assert_eq!(rows(&world), "first,agent");
    }
}

#[test]
fn it_stays_whole_once_anybody_has_changed_one_of_its_files() {
    for checkpoints in [false, true] {
        // The user's program folds the log into the main file, or is killed and leaves a longer log.
        for leaves_log in [false, true] {
            let world = after_a_session(checkpoints);
            if leaves_log {
                prepare_row(&world, "../users", "user", false);
                world.bare("cp ../users/* .").ok();
            } else {
                open(&world, "app.db")
                    .execute("INSERT INTO rows VALUES ('user')", [])
                    .unwrap();
            }
            let before = world.tree(".");
            undo_all(&world)
                .exits(1)
                .says("conflict in app.db: the database has changed since");
            assert_eq!(
                (world.tree("."), rows(&world)),
                (before, "first,agent,user".into())
            );
        }
    }
}

#[test]
fn an_old_main_file_is_not_put_under_the_users_log() {
    let world = World::new();
    open(&world, "app.db")
        .execute("INSERT INTO rows VALUES ('first')", [])
        .unwrap();
    world.bare("cp app.db ../next.db").ok();
    open(&world, "../next.db")
        .execute("INSERT INTO rows VALUES ('agent')", [])
        .unwrap();
    world
        .inside_with(&["--read", "../next.db"], "cp ../next.db app.db")
        .ok();
    prepare_row(&world, "../users", "user", false);
    world.bare("cp ../users/app.db-* .").ok();
    undo_all(&world)
        .exits(1)
        .says("the database has changed since");
    assert_eq!(rows(&world), "first,agent,user");
}

#[test]
fn it_is_not_undone_under_a_program_that_has_it_open() {
    let world = after_a_session(false);
    let db = open(&world, "app.db");
    undo_all(&world).exits(1).says("app.db open for writing");
    db.execute("INSERT INTO rows VALUES ('user')", []).unwrap();
    drop(db);
    assert_eq!(
        (rows(&world), world.exists("other")),
        ("first,agent,user".into(), true)
    );
}

#[test]
fn if_both_wrote_its_log_none_of_it_goes_back() {
    let world = World::new();
    open(&world, "app.db")
        .execute("INSERT INTO rows VALUES ('first')", [])
        .unwrap();
    prepare_row(&world, "../agents", "agent", true);
    let mut agent = Puppet::with(&world, &["--read", "../agents"]);
    agent.run("cp ../agents/* .");
    prepare_row(&world, "../users", "user", false);
    agent.run("exec 3>>app.db-wal");
    world.bare("cp ../users/app.db-* .").ok();
    agent.end();
    undo_all(&world).ok().prints("app.db stays as it is");
    assert_eq!(rows(&world), "first,agent,user");
}
