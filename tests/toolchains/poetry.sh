set_up() {
  publish_to_pypi
  printf '[tool.poetry]\npackage-mode = false\n' >>pyproject.toml
  poetry config keyring.enabled false
  poetry source add own "$url/simple"
  poetry install
}
work() {
  poetry install
  poetry run python -c 'import one'
}
change() { echo >"$(poetry env info --path)/changed"; }
afterwards() { test -e "$(poetry env info --path)/changed"; }
