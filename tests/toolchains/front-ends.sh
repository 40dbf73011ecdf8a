set_up() {
  mkdir -p ~/.config/lazygit
  printf 'disableStartupPopups: true\nupdate: {method: never}\ngit: {autoFetch: false}\n' >~/.config/lazygit/config.yml
  echo 'set main-view-date = no' >~/.tigrc
  echo code >file
}
# Waits until the screen shows the commit, and quits.
shows() {
  local tmux=(tmux -S "$PWD/.git/tmux-$$-$1")
  "${tmux[@]}" new -d -x 150 -y 40 "$1"
  until "${tmux[@]}" capture-pane -p | grep -q first; do sleep 0.1; done
  "${tmux[@]}" send-keys q
  while "${tmux[@]}" has-session 2>/dev/null; do sleep 0.1; done
}
work() {
  shows tig
  shows lazygit
}
