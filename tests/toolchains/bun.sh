set_up() {
  publish_to_npm
  bun add one
}
work() {
  bun install --frozen-lockfile
  bun test.js
}
change() { rm -r node_modules; }
