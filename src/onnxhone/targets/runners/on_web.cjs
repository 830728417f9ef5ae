// onnxruntime-web's WASM backend.
const fs = require("fs");
const path = require("path");
const { serve, theirRequire } = require("./pipe.cjs");
const infer = require("./tensors.cjs");

let ort, session;

serve({
  start() {
    ort = theirRequire("onnxruntime-web");
    return { version: ort.env.versions.web };
  },
  async load(order) {
    ort.env.wasm.numThreads = order.threads;
    const folder = path.dirname(order.path);
    const externalData = order.data.map((name) => ({ path: name, data: fs.readFileSync(path.join(folder, name)) }));
    const options = { executionProviders: ["wasm"], logSeverityLevel: 4, externalData };
    session = await ort.InferenceSession.create(fs.readFileSync(order.path), options);
  },
  run: (inputs) => infer(ort, session, inputs),
});
