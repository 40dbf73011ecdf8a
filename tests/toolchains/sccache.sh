set_up() {
  publish_to_crates
  variable RUSTC_WRAPPER=sccache
}
work() { cargo run -q --offline; }
change() {
  rm -r target
  cargo build -q --offline
  sccache --show-stats | grep "Cache location.*/chiton/"
}
clean_up() { sccache --stop-server; }
