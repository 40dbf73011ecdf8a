set_up() {
  publish_to_pypi
  printf '[tool.pdm]\ndistribution = false\n' >>pyproject.toml
  pdm config check_update false
  pdm config pypi.url "$url/simple"
  pdm install
}
work() {
  pdm sync
  pdm run python -c 'import one'
}
