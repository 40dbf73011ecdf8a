set_up() {
  git lfs install
  git lfs track '*.bin'
  head -c 100000 /dev/urandom >large.bin
}
work() {
  head -c 100000 /dev/urandom >large.bin
  git commit -qam more
  git checkout -q HEAD~
  git checkout -q main
  git lfs fsck
  test "$(wc -c <large.bin)" = 100000
}
