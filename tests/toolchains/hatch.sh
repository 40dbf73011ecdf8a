set_up() {
  publish_to_pypi
  printf '[tool.hatch.envs.default]\nskip-install = true\ninstaller = "pip"\ndependencies = ["one"]\n' >>pyproject.toml
}
work() { hatch run python -c 'import one'; }
