// usage: node read.mjs NODE_MODULES TRACE LATE_RANK PREFIX
// Gives a 2-rank timeline of examples/mnist to DevTools' trace engine, and judges what comes out.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { pathToFileURL } from "node:url";

const LAYERS = ["fc1", "fc2"];
const STEPS = Math.ceil(60_000 / 256);

// The engine calls this, and Debian 12's Node.js 18 lacks it.
URL.parse ??= (text) => (URL.canParse(text) ? new URL(text) : null);

const [modules, path, late, prefix] = process.argv.slice(2);
const engine = pathToFileURL(`${modules}/@paulirish/trace_engine/analyze-trace.mjs`);
const { analyzeTrace } = await import(engine);
const { Meta, Renderer } = (await analyzeTrace(path)).parsedTrace.data;

const waitedFor = { 0: 0, 1: 0 };
const ranks = [];
let slicesKept = 0;
for (const [pid, { threads }] of Renderer.processes) {
  ranks.push(/^rank (\d+)/.exec(Meta.processNames.get(pid).args.name)[1]);
  const tracks = new Map();
  for (const { name, tree } of threads.values()) {
    // The engine drops a slice that overlaps another, and nests one that starts with another.
    const slices = [...tree.roots].flatMap(withChildren);
    tracks.set(name, slices);
    slicesKept += slices.length;
    for (const slice of slices) {
      const rank = /^waiting for rank (\d+)$/.exec(slice.name)?.[1];
      if (rank) waitedFor[rank] += slice.dur / 1e3;
    }
  }
  const tensors = LAYERS.map((layer) => prefix + layer);
  assert.deepEqual([...tracks.keys()].sort(), [...tensors, "ordered calls"].sort());
  for (const tensor of tensors) {
    const transfers = tracks.get(tensor).filter((slice) => slice.name === "allreduce");
    assert.equal(transfers.length, STEPS, "a tensor's track lacks some steps");
    assert.ok(transfers.every((slice) => slice.args.tensor === tensor));
  }
}

const slicesWritten = JSON.parse(readFileSync(path, "utf8")).filter(({ ph }) => ph === "X").length;
console.log(`${slicesKept} of ${slicesWritten} slices; milliseconds waited for:`, waitedFor);
assert.deepEqual(ranks.sort(), ["0", "1"]);
assert.equal(slicesKept, slicesWritten, "the reader dropped slices");
assert.ok(waitedFor[late] > 2 * waitedFor[1 - late], `rank ${late} does not stand out`);

function withChildren(node) {
  return [node.entry, ...node.children.flatMap(withChildren)];
}
