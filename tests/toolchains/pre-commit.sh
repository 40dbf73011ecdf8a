set_up() {
  git init -q "$registry/hooks"
  printf -- '- {id: check, name: check, language: script, entry: check}\n' >"$registry/hooks/.pre-commit-hooks.yaml"
  printf '#!/bin/sh\n! grep -r unstaged notes.txt .vscode\n' >"$registry/hooks/check"
  chmod +x "$registry/hooks/check"
  git -C "$registry/hooks" add .
  git -C "$registry/hooks" commit -qm hooks
  echo "repos: [{repo: $registry/hooks, rev: $(git -C "$registry/hooks" rev-parse HEAD), hooks: [{id: check}]}]" >.pre-commit-config.yaml
  mkdir .vscode
  echo staged | tee notes.txt .vscode/settings.json
  pre-commit install --install-hooks
  rm -rf "$registry/hooks"
}
# The hook runs with the unstaged edits taken away, and they are put back.
work() {
  grep -q unstaged notes.txt || echo unstaged | tee -a notes.txt .vscode/settings.json
  pre-commit install
  echo more >>third.txt
  git add third.txt
  git commit -m more
  test "$(cat notes.txt .vscode/settings.json | grep -c unstaged)" = 2
}
