//! What the user's git config names works from the start.

use crate::everyday::{repository, works};
use crate::harness::{SECRET, World};

#[test]
fn includes_hooks_and_programs_in_a_dotfiles_folder_work() {
    let world = repository();
    world.write(
        "~/.gitconfig",
        "\u{feff}[include] # mine\r\n\tpath = dotfiles/git/main\r\n[includeIf \"onbranch:later\"]\r\n\tpath = \"~/dotfiles/my work\"\r\n",
    );
    world.write(
        "~/dotfiles/git/main",
        "[include]\npath = ../private\n[core]\nexcludesFile = ~/dotfiles/ignore\nhooksPath = ~/dotfiles/hooks\n\
         [alias]\nhello = !sh ~/dotfiles/hello.sh ~/dotfiles/diary\n[diff \"up\"]\ntextconv = $HOME/dotfiles/upper\n\
         [init]\ntemplateDir = ~/dotfiles/template\n",
    );
    world.write(
        "~/dotfiles/private",
        &format!("[user]\nname = Me\nemail = me@example.test\n[github]\ntoken = {SECRET}\n"),
    );
    world.write("~/dotfiles/my work", "[user]\nname = Work\n");
    world.write("~/dotfiles/ignore", "*.mine\n");
    world.write("~/dotfiles/hello.sh", "echo hello\n");
    world.write("~/dotfiles/upper", "#!/bin/sh\ntr a-z A-Z <$1\n");
    world.write("~/scripts/check", "#!/bin/sh\necho checked\n");
    world.write("~/dotfiles/template/hooks/post-merge", "#!/bin/sh\n");
    world.write("~/dotfiles/diary", SECRET);
    world.bare("cd; mkdir dotfiles/hooks; ln -s ~/scripts/check dotfiles/hooks/pre-commit; chmod +x scripts/check dotfiles/upper").ok();
    works(
        &world,
        "touch a.mine; git check-ignore a.mine; git hello; echo '*.up diff=up' >.gitattributes; echo loud >a.up; git add .
         git commit -qm one 2>&1; git show a.up; git checkout -qb later; git config user.name; git config -l
         git init -q sub; ls sub/.git/hooks",
    )
    .prints("a.mine\nhello\nchecked\n")
    .prints("Me <me@example.test>")
    .prints("+LOUD\nWork\n")
    .prints("post-merge")
    .lacks(SECRET);
    world
        .inside("cat ~/dotfiles/private ~/dotfiles/diary; echo x >>~/dotfiles/ignore")
        .fails()
        .lacks(SECRET);
    assert_eq!(world.read("~/dotfiles/ignore"), "*.mine\n");
}

#[test]
fn nothing_that_the_project_or_the_agent_wrote_opens_a_file() {
    let world = repository();
    world.write("~/diary", SECRET);
    world.write("shared.gitconfig", "[core]\nexcludesFile = ~/diary\n");
    world.bare("git config include.path ../shared.gitconfig; git config commit.template message; git config --global core.attributesFile $PWD/attributes").ok();
    works(&world, "ln -s ~/diary message; ln -s ~/diary attributes");
    world.inside("cat ~/diary").fails().lacks(SECRET);
    world.bare("cat message").prints(SECRET);
}

/// Ends the gpg-agent that the test has started.
struct Signer(World);

impl Drop for Signer {
    fn drop(&mut self) {
        self.0.bare("gpgconf --kill all");
    }
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn gpg_signs_through_a_filter_that_asks_and_keeps_the_keys() {
    let signer = Signer(repository());
    let world = &signer.0;
    world
        .bare(
            "gpg -q --batch --passphrase '' --quick-generate-key 'Test <test@example.test>' future-default default
             echo private | gpg -q --encrypt -r Test >message.gpg; git config --global commit.gpgsign true; gpgconf --kill all",
        )
        .ok();
    let commit = "git commit -q --allow-empty -m signed && git verify-commit HEAD";
    world
        .inside(commit)
        .fails()
        .says("denied: sign with the gpg key");
    let session = world.attended(&[], commit);
    world.answer("Test <test@example.test>", &["approve", "--for", "project"]);
    session.wait().ok().says("Good signature");
    works(world, commit);
    world.bare("git verify-commit HEAD").ok();

    let steal = "gpg --batch --armor --export-secret-keys; gpg --batch --decrypt message.gpg; cat ~/.gnupg/private-keys-v1.d/*; echo tried";
    world
        .inside(steal)
        .prints("tried")
        .lacks("PRIVATE KEY")
        .lacks("private\n")
        .lacks("(private-key");
    world
        .bare(steal)
        .prints("PRIVATE KEY")
        .prints("private\n")
        .prints("(private-key");
}
