// The runner's end of the pipe, as in pipe.py. A tensor is [name, type, dims, bytes].
const fs = require("fs");
const path = require("path");

console.log = console.error;

// Packages are looked up from the working directory, as the user's own script would find them.
exports.theirRequire = require("module").createRequire(path.resolve("script.js"));

function read(size) {
  const bytes = new Uint8Array(size);
  for (let filled = 0; filled < size; ) {
    const count = fs.readSync(0, bytes, filled, size - filled);
    if (count === 0) process.exit();
    filled += count;
  }
  return bytes;
}

function write(bytes) {
  for (let written = 0; written < bytes.length; ) written += fs.writeSync(1, bytes, written);
}

function receive() {
  const line = [];
  while (line.at(-1) !== 10) line.push(read(1)[0]);
  const header = JSON.parse(Buffer.from(line).toString());
  const sizeOf = (type, dims) => dims.reduce((product, dim) => product * dim, (type.match(/\d+/)?.[0] ?? 8) / 8);
  return [header, header.tensors.map(([name, type, dims]) => [name, type, dims, read(sizeOf(type, dims))])];
}

function send(header, tensors = []) {
  write(Buffer.from(JSON.stringify({ ...header, tensors: tensors.map((tensor) => tensor.slice(0, 3)) }) + "\n"));
  for (const [, , , bytes] of tensors) write(bytes);
}

// `start` gives a greeting, `load` a placement or nothing, and `run` the seconds and the outputs.
exports.serve = async ({ start, load, run }) => {
  try {
    send(await start());
    send((await load(receive()[0])) ?? {});
    for (;;) {
      const [seconds, tensors] = await run(receive()[1]);
      send({ seconds }, tensors);
    }
  } catch (error) {
    send({ error: String(error?.message ?? error).split("\nRequire stack")[0] });
    process.exit();
  }
};
