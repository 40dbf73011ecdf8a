set_up() {
  publish_to_pypi
  mkdir ~/.config/uv
  printf 'index-url = "%s/simple"\n' "$url" >~/.config/uv/uv.toml
  uv sync --python /usr/bin/python3
  elsewhere uv init --bare --python /usr/bin/python3
  elsewhere uv add --python /usr/bin/python3 two
}
work() { uv run --offline python -c 'import one'; }
change() {
  rm -r .venv
  uv add --offline --python /usr/bin/python3 two
}
afterwards() { .venv/bin/python -c 'import two'; }
