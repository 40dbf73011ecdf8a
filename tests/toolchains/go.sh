set_up() {
  local name folder
  for name in one two; do
    folder=example.test/$name@v1.0.0
    mkdir -p "$registry/$folder" "$registry/example.test/$name/@v"
    (
      cd "$registry"
      echo "module example.test/$name" | tee "$folder/go.mod" >"example.test/$name/@v/v1.0.0.mod"
      echo "package $name" >"$folder/part.go"
      echo '{"Version": "v1.0.0"}' >"example.test/$name/@v/v1.0.0.info"
      /usr/bin/python3 -c 'import sys, zipfile; z = zipfile.ZipFile(sys.argv[1], "w"); [z.write(f) for f in sys.argv[2:]]' \
        "example.test/$name/@v/v1.0.0.zip" "$folder"/*
    )
  done
  go env -w "GOPROXY=$url" GOSUMDB=off GOFLAGS=-mod=mod
  go mod init app
  go get example.test/{one,two}@v1.0.0
  go env -w GOPROXY=off
  printf 'package main\nimport _ "example.test/one"\nfunc main() {}\n' >main.go
}
work() { go run .; }
change() { sed -i s/one/two/ main.go; }
