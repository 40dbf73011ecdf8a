set_up() {
  publish_to_npm
  mkdir -p packages/web
  printf '.turbo\ndist\n' >>.gitignore
  echo '{"name": "web", "version": "1.0.0", "scripts": {"build": "mkdir -p dist && cp package.json dist"}}' >packages/web/package.json
  npm pkg set 'workspaces[0]=packages/web' "packageManager=npm@$(npm --version)"
  echo '{"tasks": {"build": {"outputs": ["dist/**"]}}}' >turbo.json
  npm install
  variable "PWD=$PWD/packages/web"
}
work() { turbo run build --no-update-notifier; }
change() { echo >>package.json; }
afterwards() { cmp package.json dist/package.json; }
