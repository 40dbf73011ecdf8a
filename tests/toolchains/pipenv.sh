set_up() {
  publish_to_pypi
  printf '[[source]]\nname = "own"\nurl = "%s/simple"\nverify_ssl = false\n' "$url" >Pipfile
  pipenv install one
}
work() {
  pipenv sync
  pipenv run python -c 'import one'
}
change() { echo >"$(pipenv --venv)/changed"; }
afterwards() { test -e "$(pipenv --venv)/changed"; }
