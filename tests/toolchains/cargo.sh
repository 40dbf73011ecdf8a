set_up() {
  publish_to_crates
  variable "PWD=$PWD/crates/app"
}
work() { cargo run -q --offline; }
change() {
  rm -r ../../target
  echo 'two = "1"' >>Cargo.toml
  echo 'fn main() { two::run() }' >src/main.rs
}
