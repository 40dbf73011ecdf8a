set_up() {
  publish_to_maven
  mkdir ~/.gradle
  printf 'mirror=%s\nmirrorPassword=%s\n' "$url" "$secret" >~/.gradle/gradle.properties
  echo 'rootProject.name = "app"' >settings.gradle
  echo 'plugins { id "java" }
    repositories { maven { url = mirror; allowInsecureProtocol = true } }
    dependencies { implementation "sample:one:1" }' >build.gradle
  printf 'build\n.gradle\n' >.gitignore
  gradle -q jar
}
work() { gradle -q --offline jar; }
# Other flags make a second daemon, which asks the first for its locks by UDP.
change() {
  echo 'class Other {}' >src/main/java/Other.java
  timeout 60 gradle -q --offline -Dorg.gradle.jvmargs=-Xmx300m jar properties
}
afterwards() { test -e build/classes/java/main/Other.class; }
clean_up() { gradle --stop; }
