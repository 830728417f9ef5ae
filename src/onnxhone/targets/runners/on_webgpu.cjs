// onnxruntime-web's default build on WebGPU, in Chromium: on a GPU if there is one, and else on SwiftShader.
const path = require("path");
const { pathToFileURL } = require("url");
const openPage = require("./chromium.cjs");
const { serve, theirRequire } = require("./pipe.cjs");
const infer = require("./tensors.cjs");

// A headless browser uses a GPU only when it is told to, and then finds no adapter at all if there is none.
const SOFTWARE = ["--enable-unsafe-webgpu", "--disable-gpu-watchdog"];
const HARDWARE = [...SOFTWARE, "--enable-gpu", ...(process.platform === "linux" ? ["--enable-features=Vulkan"] : [])];

// These three run in the page.
async function start(library) {
  const adapter = await navigator.gpu?.requestAdapter();
  if (!adapter) return null;
  globalThis.log = [];
  for (const level of ["debug", "log", "info", "warn", "error"]) console[level] = (text) => log.push(String(text));
  globalThis.ort = await import(library);
  const { vendor, architecture, description, isFallbackAdapter } = adapter.info;
  const name = `${vendor} ${architecture}`.trim();
  return {
    version: `${ort.env.versions.web} (${name})`,
    emulated: Boolean(isFallbackAdapter) || /swiftshader|llvmpipe|software|warp/i.test(`${name} ${description}`),
    has_half: adapter.features.has("shader-f16"),
  };
}

async function load(model, externalData) {
  ort.env.wasm.numThreads = 1;
  const options = { executionProviders: ["webgpu"], logSeverityLevel: 0, externalData };
  globalThis.session = await ort.InferenceSession.create(model, options);
  // Only its verbose log says where the nodes are. Memcpy nodes are its own.
  const placement = { on_device: 0, on_cpu: {} };
  let provider = null;
  for (const line of log.filter((text) => text.includes("VerifyEachNodeIsAssignedToAnEp"))) {
    const heading = line.match(/placed on \[(\w+)\]\. Number of nodes: (\d+)/);
    const node = heading ? null : line.match(/\] {3}(\w+) \(/);
    provider = heading?.[1] ?? provider;
    const onCpu = provider === "CPUExecutionProvider";
    if (heading && !onCpu && line.includes("All nodes")) placement.on_device += Number(heading[2]);
    if (node && onCpu) placement.on_cpu[node[1]] = (placement.on_cpu[node[1]] ?? 0) + 1;
    if (node && !onCpu && !node[1].startsWith("Memcpy")) placement.on_device += 1;
  }
  return placement;
}

async function run(infer, inputs) {
  const decode = async (text) => new Uint8Array(await (await fetch(`data:;base64,${text}`)).arrayBuffer());
  for (const tensor of inputs) tensor[3] = await decode(tensor[3]);
  log.length = 0;
  const [seconds, outputs] = await infer(ort, session, inputs);
  for (const tensor of outputs) {
    const reader = new FileReader();
    await new Promise((resolve) => ((reader.onload = resolve), reader.readAsDataURL(new Blob([tensor[3]]))));
    tensor[3] = reader.result.split(",")[1] ?? "";
  }
  return [seconds, outputs];
}

let page;
const call = (code, ...values) =>
  page.evaluate(`(${code})(${values.map((value) => (typeof value === "function" ? value : JSON.stringify(value)))})`);
const address = (...parts) => pathToFileURL(path.resolve(...parts)).href;
const converted = (tensors, convert) => tensors.map(([name, type, dims, content]) => [name, type, dims, convert(content)]);

serve({
  async start() {
    const library = address(theirRequire.resolve("onnxruntime-web"), "../ort.min.mjs");
    for (const flags of [HARDWARE, SOFTWARE]) {
      page = await openPage(flags);
      const greeting = await call(start, library);
      if (greeting) return greeting;
      page.close();
    }
    throw new Error("Chromium finds no WebGPU adapter");
  },
  load: ({ path: model, data }) =>
    call(load, address(model), data.map((name) => ({ path: name, data: address(model, "..", name) }))),
  async run(inputs) {
    const [seconds, outputs] = await call(run, infer, converted(inputs, (bytes) => Buffer.from(bytes).toString("base64")));
    return [seconds, converted(outputs, (text) => Buffer.from(text, "base64"))];
  },
});
