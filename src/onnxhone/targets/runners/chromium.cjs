// A headless Chromium, driven through a pipe: it listens on no port, and ends when this process does.
const { spawn } = require("child_process");
const fs = require("fs");
const path = require("path");
const { pathToFileURL } = require("url");

const NAMES = ["chromium", "chromium-browser", "google-chrome", "chrome.exe"];
const USUAL_PLACES = [
  "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
  path.join(process.env.PROGRAMFILES ?? "/", "Google/Chrome/Application/chrome.exe"),
];
const OFFLINE = [
  ...["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"],
  ...["--no-first-run", "--disable-extensions", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND"],
];

function executable() {
  const folders = (process.env.PATH ?? "").split(path.delimiter);
  const places = [...NAMES.flatMap((name) => folders.map((folder) => path.join(folder, name))), ...USUAL_PLACES];
  const found = process.env.CHROME_PATH || places.find((place) => fs.existsSync(place));
  if (!found) throw new Error("there is no Chromium on the PATH");
  return found;
}

function connect(browser) {
  const waiting = new Map();
  let [parts, last, death] = [[], 0, null];
  const die = (why) => {
    death = new Error(why);
    for (const { reject } of waiting.values()) reject(death);
  };
  browser.on("error", (error) => die(`Chromium cannot start: ${error.message}`));
  browser.on("exit", (status, signal) => die(`Chromium ended (${signal ?? `exit status ${status}`})`));
  for (const stream of browser.stdio.slice(3)) stream.on("error", () => {}); // The exit says more.
  browser.stdio[4].on("data", (chunk) => {
    for (let end; (end = chunk.indexOf(0)) >= 0; chunk = chunk.subarray(end + 1)) {
      const { id, method, result, error } = JSON.parse(Buffer.concat([...parts, chunk.subarray(0, end)]));
      parts = [];
      if (method === "Inspector.targetCrashed") die("Chromium's page crashed");
      if (error) waiting.get(id)?.reject(new Error(error.message));
      else waiting.get(id)?.resolve(result);
      waiting.delete(id);
    }
    parts.push(chunk);
  });
  const reply = (key) => new Promise((resolve, reject) => (death ? reject(death) : waiting.set(key, { resolve, reject })));
  const ask = (method, params, sessionId) => {
    browser.stdio[3].write(`${JSON.stringify({ id: ++last, method, params, sessionId })}\0`);
    return reply(last);
  };
  return ask;
}

// An empty page, which may read local files.
module.exports = async function openPage(flags) {
  const scratch = fs.mkdtempSync(path.join(process.env.ONNXHONE_SCRATCH, "browser"));
  const page = path.join(scratch, "page.html");
  fs.writeFileSync(page, "<!doctype html>");
  const asRoot = process.getuid?.() === 0 ? ["--no-sandbox"] : [];
  const own = ["--headless", "--remote-debugging-pipe", "--allow-file-access-from-files", `--user-data-dir=${scratch}`];
  // Its socket goes among the temporary files, and must have a short path.
  const env = { ...process.env, TMPDIR: "." };
  const how = { cwd: scratch, env, stdio: ["ignore", "ignore", "ignore", "pipe", "pipe"] };
  const browser = spawn(executable(), [...own, ...OFFLINE, ...asRoot, ...flags], how);
  const ask = connect(browser);
  const { targetId } = await ask("Target.createTarget", { url: "about:blank" });
  const { sessionId } = await ask("Target.attachToTarget", { targetId, flatten: true });
  await ask("Inspector.enable", {}, sessionId);
  await ask("Page.navigate", { url: pathToFileURL(page).href }, sessionId);
  async function evaluate(expression) {
    const params = { expression, awaitPromise: true, returnByValue: true };
    const { result, exceptionDetails } = await ask("Runtime.evaluate", params, sessionId);
    const thrown = exceptionDetails && (exceptionDetails.exception?.description ?? JSON.stringify(exceptionDetails));
    if (thrown) throw new Error(thrown.replace(/^Error: |\n +at .*/g, ""));
    return result.value;
  }
  return { evaluate, close: () => browser.kill("SIGKILL") };
};
