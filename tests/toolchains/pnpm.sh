set_up() {
  publish_to_npm
  pnpm add one
  elsewhere pnpm add two
}
work() {
  pnpm install --offline --frozen-lockfile
  pnpm test
}
change() { pnpm add --offline two; }
afterwards() {
  node -e 'require("two")'
  pnpm remove one
  test ! -e .pnpm-store
}
