set_up() {
  publish_to_npm
  rm package.json test.js
  echo '{}' >deno.json
  echo 'import one from "npm:one@1.0.0"; Deno.test(one, () => {});' >main_test.ts
  deno cache main_test.ts
}
work() { deno test --cached-only --no-check; }
