set_up() {
  publish_to_pypi
  printf '[tox]\nskipsdist = true\n[testenv]\ndeps = one\ncommands = python -c "import one"\n' >tox.ini
}
work() { tox; }
