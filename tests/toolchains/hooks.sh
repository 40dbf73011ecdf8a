set_up() {
  publish_to_npm
  printf 'check:\n  commands:\n    note:\n      run: touch checked\n' >lefthook.yml
  husky
  echo 'lefthook run check --force --no-auto-install' >.husky/pre-commit
}
work() {
  rm -f checked
  husky
  git commit -q --allow-empty -m more
  test -e checked
}
