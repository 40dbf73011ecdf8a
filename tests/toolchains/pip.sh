set_up() {
  publish_to_pypi
  /usr/bin/python3 -m venv .venv
  .venv/bin/pip install -q one
  .venv/bin/pip download -q --dest wheels two
  printf 'import one\ndef test_name(): assert one.NAME\n' >test_app.py
  variable "PYTHONPATH=$(echo "$PWD"/.venv/lib/*/site-packages)"
}
work() {
  cat .venv/lib/*/site-packages/one.py
  pytest -q
}
change() { .venv/bin/pip install -q --no-index --find-links wheels two; }
afterwards() { .venv/bin/python -c 'import two'; }
