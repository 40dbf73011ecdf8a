set_up() {
  publish_to_npm
  ln -s "$tools/nx/node_modules" node_modules
  printf '.nx\ndist\n' >>.gitignore
  echo '{"analytics": false, "targetDefaults": {"build": {"cache": true}}}' >nx.json
  mkdir web
  echo '{"name": "web", "targets": {"build": {"command": "mkdir -p dist && cp web/project.json dist"}}}' >web/project.json
  variable NX_DAEMON=true
}
work() { nx build web; }
change() { echo >>web/project.json; }
afterwards() { cmp web/project.json dist/project.json; }
clean_up() { nx daemon --stop; }
