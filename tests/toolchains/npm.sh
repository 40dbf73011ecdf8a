set_up() {
  publish_to_npm
  mkdir -p packages/web
  echo '{"name": "web", "version": "1.0.0"}' >packages/web/package.json
  npm pkg set 'workspaces[0]=packages/web'
  npm install one
  elsewhere npm install two
  variable "PWD=$PWD/packages/web"
}
work() {
  npm --prefix ../.. ci --offline
  node ../../test.js
}
change() { npm install --offline two 2>&1 | (! grep warn); }
afterwards() { node -e 'require("two")'; }
