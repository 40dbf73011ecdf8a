set_up() {
  variable "NODE_PATH=$tools/playwright/node_modules"
  # Debian's browser stands where Playwright installs its own.
  local browser
  browser=$(node -p 'require("playwright-core").chromium.executablePath()')
  mkdir -p "$(dirname "$browser")"
  printf '#!/bin/sh\nexec /usr/lib/chromium/chromium "$@"\n' >"$browser"
  chmod +x "$browser"
  cat >test.js <<'END'
// This browser would call home.
const args = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND"];
require("playwright-core").chromium.launch({ channel: "chromium", args }).then(async (browser) => {
  const page = await browser.newPage();
  await page.setContent("<script>document.title = 6 * 7</script>");
  require("assert").equal(await page.title(), "42");
  await browser.close();
});
END
}
work() { node test.js; }
