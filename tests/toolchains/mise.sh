set_up() {
  mkdir -p ~/.local/share/mise/installs/jq/1.7.1
  printf '#!/bin/sh\necho installed by mise\n' >~/.local/share/mise/installs/jq/1.7.1/jq
  chmod +x ~/.local/share/mise/installs/jq/1.7.1/jq
  printf '[tools]\njq = "1.7.1"\n[tasks.check]\nrun = "jq"\n' >mise.toml
  variable MISE_OFFLINE=1
  mise trust
}
work() {
  mise run check
  mise exec -- jq | grep 'installed by mise'
}
