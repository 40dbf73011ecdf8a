set_up() {
  publish_to_npm
  printf 'npmRegistryServer: "%s"\nunsafeHttpWhitelist: ["127.0.0.1"]\nnpmAuthToken: %s\nenableTelemetry: false\n' "$url" "$secret" >~/.yarnrc.yml
  yarn add one
}
work() {
  yarn install --immutable
  yarn test
}
change() { rm .pnp.cjs; }
afterwards() { ! grep -q chiton/ .pnp.cjs; }
