// The page's data, and the small helpers that its views share.

const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const number = (value) => value.toLocaleString("en-US");
const percent = (weight) => `${(100 * weight).toFixed(weight < 0.01 ? 2 : 1)}%`;

/** Strings among the children become text nodes, so that no token is ever parsed as HTML. */
function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** The bytes of an array that page.py compressed. */
function inflate(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).arrayBuffer();
}

// Shade 0 is no weight, and 1 is any up to the faintest. The others rise on a logarithmic scale.
const shadeWeights = Float32Array.from({ length: 256 }, (_, shade) =>
  shade > 1 ? data.faintest ** (1 - (shade - 1) / 254) : shade * 1e-12);
const shadeOf = (weight) =>
  weight && 1 + Math.round(254 * Math.min(Math.max(1 - Math.log(weight) / Math.log(data.faintest), 0), 1));

/** A query's stored keys, strongest first, as {side, index, weight}. `side` is the index of the key's axis. */
function linksOf(layer, head, query) {
  const start = (head * layer.count + query - layer.first) * layer.topK;
  const weightMask = 2 ** data.weightBits - 1;
  return Array.from(layer.packed.subarray(start, start + layer.topK)).filter(Boolean).map((packed) => {
    // The stored index counts through all axes of keys, one after another.
    let index = packed >>> data.weightBits;
    let side = 0;
    while (index >= layer.keys[side].length) {
      index -= layer.keys[side].length;
      side++;
    }
    return { side, index, weight: ((packed & weightMask) / weightMask) ** 2 };
  });
}

/** Line ends and other control characters, made visible. */
const visible = (text) => text.replace(/[\0-\x1f]/g, (c) =>
  ({ "\n": "↵", "\t": "→" })[c] ?? String.fromCharCode(0x2400 + c.charCodeAt(0)));

/** The [first, end) of the tokens that spell a character together with this one. Their later labels are null. */
function runOf(axis, index) {
  const labels = data.labels[axis.labels];
  let first = index, end = index + 1;
  while (labels[first + axis.offset] === null) first--;
  while (labels[end + axis.offset] === null) end++;
  return [first, end];
}

function textOf(axis, first, end) {
  const labels = data.labels[axis.labels].slice(Math.max(first + axis.offset, 0), Math.max(end + axis.offset, 0));
  return visible(labels.join(axis.isText ? "" : ", "));
}

const labelOf = (axis, index) => textOf(axis, ...runOf(axis, index));
const rangeOf = (axis, first, end) =>
  number(first + axis.offset) + (end - first > 1 ? `–${number(end - 1 + axis.offset)}` : "");
