// Runs a session of onnxruntime-web on tensors as pipe.cjs has them. A browser gets this function as text.
module.exports = async function infer(ort, session, inputs) {
  const arrays = {
    float16: globalThis.Float16Array ?? Uint16Array,
    float32: Float32Array,
    float64: Float64Array,
    bool: Uint8Array,
    int8: Int8Array,
    uint8: Uint8Array,
    int16: Int16Array,
    uint16: Uint16Array,
    int32: Int32Array,
    uint32: Uint32Array,
    int64: BigInt64Array,
    uint64: BigUint64Array,
  };
  const feed = {};
  for (const [name, type, dims, bytes] of inputs) feed[name] = new ort.Tensor(type, new arrays[type](bytes.buffer), dims);
  const start = performance.now();
  const outputs = Object.entries(await session.run(feed));
  const seconds = (performance.now() - start) / 1000;
  if (outputs.some(([, { type }]) => !arrays[type])) throw new Error("only numeric outputs can be checked");
  const bytesOf = (data) => new Uint8Array(data.buffer, data.byteOffset, data.byteLength);
  return [seconds, outputs.map(([name, { type, dims, data }]) => [name, type, dims, bytesOf(data)])];
};
