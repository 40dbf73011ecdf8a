//! The agent sees what the user's caches hold, and never changes them.

use crate::everyday::works;
use crate::harness::{SECRET, Server, World};

/// With a tool named `npm` that runs its argument.
fn world() -> World {
    let world = World::new();
    world.write(
        "../../bin/npm",
        "#!/bin/bash\ncd $npm_config_cache/_cacache/content-v2 && eval \"$1\"\n",
    );
    world.bare("chmod +x ../../bin/npm").ok();
    for name in ["a/one", "a/two", "b/three"] {
        world.write(&format!("~/.npm/_cacache/content-v2/{name}"), "users\n");
    }
    world
}

#[test]
fn whatever_a_tool_does_to_its_cache_stays_private() {
    let world = world();
    let before = world.tree("~/.npm");
    let script = "cat a/one; echo more >>a/one; chmod +x a/two; touch b/three; truncate -s1 b/three; echo new >a/new; rm -r b; cat a/one";
    works(&world, &format!("npm '{script}'")).prints("users\nusers\nmore\n");
    assert_eq!(world.tree("~/.npm"), before);
    works(&world, "npm 'cat a/new b/three'").prints("new\nusers\n");
    world.bare("rm -r ~/.npm/_cacache/content-v2/b").ok();
    assert_eq!(works(&world, "npm ls").out, "a\n");
    world
        .inside("echo x >~/.npm/_cacache/content-v2/a/two")
        .fails();
}

#[test]
fn a_link_that_the_agent_leaves_in_a_cache_leads_chiton_nowhere() {
    let world = world();
    world.write("~/diary/page", SECRET);
    world.write("~/.npm/_logs/log", SECRET);
    works(
        &world,
        "npm 'rm -r a; ln -s ~/diary a; ln -s ~/.npm/_logs/log log'",
    );
    world
        .inside("npm 'echo x >>log; cat log a/page'")
        .fails()
        .lacks(SECRET);
    assert_eq!(world.bare("ls ~/diary").out, "page\n");
}

#[test]
fn settings_are_shown_with_no_tokens() {
    let world = World::new();
    world.write(
        "~/.m2/settings.xml",
        &format!("<settings><mirror>here</mirror><password>{SECRET}</password></settings>"),
    );
    world.write(
        "~/.gradle/gradle.properties",
        &format!("mirror=there\nrepoPassword={SECRET}\n"),
    );
    world.write(
        "~/.gradle/init.d/own.gradle",
        &format!("url 'init'\npassword '{SECRET}'\n"),
    );
    world.write(
        "~/.nuget/NuGet/NuGet.Config",
        &format!("<c><add key='feed'/><packageSourceCredentials><add value='{SECRET}'/></packageSourceCredentials></c>"),
    );
    works(&world, "cat ~/.m2/settings.xml $GRADLE_USER_HOME/gradle.properties $DOTNET_CLI_HOME/.nuget/NuGet/NuGet.Config ~/.gradle/gradle.properties $GRADLE_USER_HOME/init.d/*")
        .prints("url 'init'")
        .prints("<mirror>here")
        .prints("mirror=there")
        .prints("key='feed'")
        .lacks(SECRET);
}

#[test]
fn a_daemon_from_outside_is_refused_and_no_hint_offers_it() {
    let world = World::new();
    let serve = "import socket; s = socket.create_server(('127.0.0.1', 0)); print('port', s.getsockname()[1], flush=True); s.accept(); print('reached', flush=True)";
    let daemon = world.start(&[
        "python3",
        "-c",
        serve,
        "org.gradle.launcher.daemon.bootstrap.GradleDaemon",
    ]);
    let connect = format!("exec 3<>/dev/tcp/127.0.0.1/{}", daemon.line("port "));
    world
        .inside(&connect)
        .fails()
        .says("Gradle daemon was started outside")
        .lacks("--allow-host");
    daemon.so_far().lacks("reached");
    world.bare(&connect).ok();
    daemon.line("reached");
    let other = Server::start();
    world
        .inside(&format!("exec 3<>/dev/tcp/127.0.0.1/{}", other.port))
        .says("--allow-host");
}
