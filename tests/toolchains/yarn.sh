set_up() {
  publish_to_npm
  printf 'registry "%s"\ndisable-self-update-check true\n' "$url" >~/.yarnrc
  yarn add one
}
work() {
  yarn install --offline --frozen-lockfile
  yarn test
}
change() { rm -r node_modules; }
