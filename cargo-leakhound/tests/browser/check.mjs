// Opens `page.html` in Chromium, works it, and fails on any error or request. It leaves screenshots beside it.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { pathToFileURL } from "node:url";
import puppeteer from "puppeteer-core";

const executablePath = execFileSync("sh", ["-c", "command -v chromium"], { encoding: "utf8" }).trim();
// As root, Chromium starts only without its sandbox.
const browser = await puppeteer.launch({ executablePath, args: ["--no-sandbox"] });
const [page, faults, url] = [await browser.newPage(), [], pathToFileURL("page.html").href];
page.on("pageerror", (error) => faults.push(error));
page.on("console", (message) => faults.push(message.text()));
page.on("dialog", (dialog) => faults.push(dialog.message()));
page.on("request", (request) => request.url() === url || request.url().startsWith("data:") || faults.push(request.url()));

const texts = (selector) => page.$$eval(selector, (all) => all.map((it) => it.textContent));
const untilCount = (selector, count) => page.waitForFunction((it, wanted) => document.querySelectorAll(it).length === wanted, {}, selector, count);
const untilText = (selector, text) => page.waitForFunction((it, wanted) => document.querySelector(it)?.textContent.includes(wanted), {}, selector, text);

const checks = {
  async watch() {
    assert.deepEqual((await texts(".holder code")).slice(0, 2), ["server.sessions", "server.cache"]);
    await untilText(".holders .path", "</script><img src=x");
    await untilCount("canvas", 4);
    const [newest] = await texts("figcaption b");
    await page.focus("input[type=range]");
    await page.keyboard.press("Home");
    await untilText(".time", "At 0 s");
    assert.notEqual((await texts("figcaption b"))[0], newest);
    const plot = await (await page.$(".u-over")).boundingBox();
    await page.mouse.move(plot.x + plot.width - 1, plot.y + 20);
    await untilText("figcaption b", newest);
    await page.keyboard.press("Tab");
    await page.keyboard.press("Tab");
    await page.keyboard.press("Enter");
    await untilText(".holders .path", "Server::remember");
    await page.type("input[type=search]", "Connect");
    await untilCount(".holder", 1);
    await page.click(".flames button.found");
    await untilText("h3 button", "Zoom out");
  },
  async causes() {
    assert.match((await texts("h1"))[0], /^2 causes of leaks.*heap errors in 1 program/);
    assert.deepEqual((await texts(".cycle .field")).sort(), [".on_close", ".parent"]);
    await page.type("input[type=search]", "dialog");
    await untilCount(".cause", 1);
    await untilText(".source .site", "Rc::new(");
    assert.match((await texts(".copy code")).join("\n"), /break_alloc='opens_a_dialog#\d+'"\nleak:@app::opens_a_dialog/);
  },
};

try {
  for (const [scheme, width] of [["dark", 400], ["light", 1100]]) {
    await page.emulateMediaFeatures([{ name: "prefers-color-scheme", value: scheme }]);
    await page.setViewport({ width, height: 900 });
    await page.goto(url);
    await page.waitForSelector("h1");
    await new Promise((resolve) => setTimeout(resolve, 300));
    await page.screenshot({ path: `${scheme}.png`, fullPage: true });
    assert(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth), "it scrolls sideways");
  }
  await checks[process.argv[2]]();
  await untilCount("img", 0);
  assert.deepEqual(faults, []);
} finally {
  await browser.close();
}
