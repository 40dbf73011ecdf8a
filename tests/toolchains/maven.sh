set_up() {
  publish_to_maven
  # Debian's repository has the plugins, but not one file that they name.
  cp -rs /usr/share/maven-repo/* "$registry"
  mkdir -p "$registry/org/junit/junit-bom/debian"
  echo '<project><modelVersion>4.0.0</modelVersion><groupId>org.junit</groupId><artifactId>junit-bom</artifactId>
    <version>debian</version><packaging>pom</packaging></project>' >"$registry/org/junit/junit-bom/debian/junit-bom-debian.pom"
  mkdir ~/.m2
  echo "<settings><mirrors><mirror><id>own</id><mirrorOf>*</mirrorOf><url>$url</url></mirror></mirrors>
    <servers><server><id>other</id><password>$secret</password></server></servers></settings>" >~/.m2/settings.xml
  dependency() { echo "<dependency><groupId>sample</groupId><artifactId>$1</artifactId><version>1</version></dependency>"; }
  plugin() { echo "<plugin><artifactId>$1</artifactId><version>$(basename /usr/share/maven-repo/org/apache/maven/plugins/"$1"/3.*.*)</version></plugin>"; }
  echo "<project><modelVersion>4.0.0</modelVersion><groupId>sample</groupId><artifactId>app</artifactId><version>1</version>
    <properties><maven.compiler.source>17</maven.compiler.source><maven.compiler.target>17</maven.compiler.target></properties>
    <dependencies>$(dependency one)$(dependency two)</dependencies>
    <build><plugins>$(plugin maven-compiler-plugin)$(plugin maven-resources-plugin)</plugins></build></project>" >pom.xml
  echo target >.gitignore
  mvn -q -B compile
}
work() { mvn -q -B --offline compile; }
change() {
  cat ~/.m2/settings.xml
  echo 'class Other { two.Part part; }' >src/main/java/Other.java
}
afterwards() { test -e target/classes/Other.class; }
