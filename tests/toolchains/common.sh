# What the projects share. Each of the other files defines these steps:
#
#   set_up      outside, with a registry at $url that serves the folder $registry
#   work        what a developer does all day: outside, then twice inside, then outside again
#   change      inside, between those two: adds a dependency that only the user's cache holds
#   afterwards  outside, at the end: uses that dependency, with nothing installed again
#   clean_up    stops the daemons that ran outside
set -euo pipefail
: "${registry=} ${url=} ${tools=} ${installed=} ${secret=}"
change() { :; }
afterwards() { :; }
clean_up() { :; }

# NAME=VALUE, as in the user's shell. PWD is where they start chiton.
variable() {
  export "${1?}"
  echo "$1" >>~/variables
}

# The packages `one` and `two`. Like many real ones, they ship an editor's settings.
publish_to_npm() {
  local name sum
  for name in one two; do
    mkdir -p "$registry/package/.vscode"
    echo "{\"name\": \"$name\", \"version\": \"1.0.0\"}" >"$registry/package/package.json"
    echo "module.exports = '$name'" >"$registry/package/index.js"
    echo '{}' >"$registry/package/.vscode/settings.json"
    tar -C "$registry" -czf "$registry/$name-1.0.0.tgz" package
    sum=$(openssl sha512 -binary "$registry/$name-1.0.0.tgz" | base64 -w0)
    echo "{\"name\": \"$name\", \"dist-tags\": {\"latest\": \"1.0.0\"}, \"time\": {\"1.0.0\": \"2020-01-01T00:00:00Z\"},
      \"versions\": {\"1.0.0\": {\"name\": \"$name\", \"version\": \"1.0.0\",
      \"dist\": {\"tarball\": \"$url/$name-1.0.0.tgz\", \"integrity\": \"sha512-$sum\",
      \"shasum\": \"$(sha1sum "$registry/$name-1.0.0.tgz" | cut -c-40)\"}}}}" >"$registry/$name"
  done
  printf 'registry=%s/\n//elsewhere.test/:_authToken=%s\naudit=false\nupdate-notifier=false\n' "$url" "$secret" >~/.npmrc
  echo node_modules >.gitignore
  echo '{"name": "app", "version": "1.0.0", "private": true, "scripts": {"test": "node test.js"}}' >package.json
  echo 'require("one")' >test.js
}

# Runs a command in another project, which leaves its packages in the user's cache.
elsewhere() {
  mkdir -p ~/elsewhere
  (cd ~/elsewhere && "$@")
}

publish_to_pypi() {
  local name folder
  for name in one two; do
    folder=$registry/simple/$name
    mkdir -p "$folder/$name-1.0.dist-info"
    (
      cd "$folder"
      echo "NAME = '$name'" >"$name.py"
      printf 'Metadata-Version: 2.1\nName: %s\nVersion: 1.0\n' "$name" >"$name-1.0.dist-info/METADATA"
      printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >"$name-1.0.dist-info/WHEEL"
      find . -type f -printf '%P,,\n' >"../record"
      echo "$name-1.0.dist-info/RECORD,," | cat ../record - >"$name-1.0.dist-info/RECORD"
      /usr/bin/python3 -m zipfile -c "$name-1.0-py3-none-any.whl" "$name.py" "$name-1.0.dist-info"
      echo "<a href='$name-1.0-py3-none-any.whl#sha256=$(sha256sum ./*.whl | cut -c-64)'>$name-1.0-py3-none-any.whl</a>" >index.html
    )
  done
  mkdir -p ~/.config/pip
  printf '[global]\nindex-url = %s/simple\ndisable-pip-version-check = true\n' "$url" >~/.config/pip/pip.conf
  printf '.venv\n__pycache__\n' >.gitignore
  printf '[project]\nname = "app"\nversion = "1.0"\nrequires-python = ">=3.11"\ndependencies = ["one"]\n' >pyproject.toml
}

# A workspace whose member `app` uses the crate `one`.
publish_to_crates() {
  local name
  mkdir -p ~/.cargo "$registry/3/o" "$registry/3/t" crates/app/src
  variable "RUSTUP_HOME=$installed/rustup"
  variable "PATH=$installed/cargo-bin:$PATH"
  echo "{\"dl\": \"$url/{crate}.crate\"}" >"$registry/config.json"
  for name in one two; do
    mkdir -p "$registry/$name-1.0.0/src"
    printf '[package]\nname = "%s"\nversion = "1.0.0"\nedition = "2021"\n' "$name" >"$registry/$name-1.0.0/Cargo.toml"
    echo 'pub fn run() {}' >"$registry/$name-1.0.0/src/lib.rs"
    tar -C "$registry" -czf "$registry/$name.crate" "$name-1.0.0"
    echo "{\"name\": \"$name\", \"vers\": \"1.0.0\", \"deps\": [], \"features\": {}, \"cksum\": \"$(sha256sum "$registry/$name.crate" | cut -c-64)\"}" \
      >"$registry/3/${name:0:1}/$name"
  done
  printf '[source.crates-io]\nreplace-with = "own"\n[source.own]\nregistry = "sparse+%s/"\n[registry]\ntoken = "%s"\n' "$url" "$secret" >~/.cargo/config.toml
  printf '[workspace]\nresolver = "2"\nmembers = ["crates/app"]\n' >Cargo.toml
  printf '[package]\nname = "app"\nedition = "2021"\n[dependencies]\none = "1"\ntwo = "1"\n' >crates/app/Cargo.toml
  echo 'fn main() { one::run() }' >crates/app/src/main.rs
  echo target >.gitignore
  cargo fetch -q
  sed -i /^two/d crates/app/Cargo.toml
}

# The jars `one` and `two`.
publish_to_maven() {
  local name folder
  for name in one two; do
    folder=$registry/sample/$name/1
    mkdir -p "$folder"
    echo "package $name; public class Part {}" >"$folder/Part.java"
    javac -d "$folder" "$folder/Part.java"
    jar cf "$folder/$name-1.jar" -C "$folder" "$name"
    echo "<project><modelVersion>4.0.0</modelVersion><groupId>sample</groupId><artifactId>$name</artifactId><version>1</version></project>" \
      >"$folder/$name-1.pom"
  done
  mkdir -p src/main/java
  echo 'class App { one.Part part; }' >src/main/java/App.java
  # Java takes the home folder from /etc/passwd.
  variable "JAVA_TOOL_OPTIONS=-Duser.home=$HOME"
}
