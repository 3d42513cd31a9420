// The model view and the heat map, and the choice of a head that ties the views together.

const THUMBNAIL = 64;  // the most cells along a side
const pixels = new Uint32Array(new Uint8Array(data.palette.flatMap((colour) => [...colour, 255])).buffer);
let chosen;

/** The same map in fewer cells, pooled as before: summed over keys and averaged over queries. */
function shrink(shades, rows, columns) {
  const down = Math.ceil(rows / THUMBNAIL);
  const across = Math.ceil(columns / THUMBNAIL);
  const height = Math.ceil(rows / down);
  const width = Math.ceil(columns / across);
  const sums = new Float32Array(width * height);
  const counts = new Float32Array(height);
  for (let row = 0; row < rows; row++) {
    const line = Math.floor(row / down);
    counts[line]++;
    for (let column = 0; column < columns; column++) {
      sums[line * width + Math.floor(column / across)] += shadeWeights[shades[row * columns + column]];
    }
  }
  return [sums.map((sum, place) => shadeOf(sum / counts[Math.floor(place / width)])), height, width];
}

function paint(shades, height, width) {
  const canvas = element("canvas", { width, height });
  const image = new ImageData(width, height);
  new Uint32Array(image.data.buffer).set(Uint32Array.from(shades).map((shade) => pixels[shade]));
  if (Math.max(height, width) > 256) canvas.style.imageRendering = "auto";  // or shrinking would skip cells
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

/** One head's shades for one axis of keys, with their rows and columns, as `paint` and `shrink` take them. */
function panelOf({ layer, head }, side) {
  const rows = layer.queries.cells;
  const columns = layer.keys[side].cells;
  return [layer.shades[side].subarray(head * rows * columns, (head + 1) * rows * columns), rows, columns];
}

function makeTile(layer, head) {
  const tile = { layer, head, entropy: layer.entropy[head] };
  const canvases = layer.keys.map((_, side) => paint(...shrink(...panelOf(tile, side))));
  tile.node = element(
    "button", { className: "head", title: `${layer.name}, head ${head}`, onclick: () => choose(tile) },
    element("div", { className: "thumbnail" }, ...canvases),
    element(
      "div", { className: "caption" },
      element("span", { className: "layer" }, layer.name),
      element("span", {}, element("small", {}, "head "), head),
      element("b", {}, tile.entropy.toFixed(1), element("small", {}, " bits")),
    ),
  );
  return tile;
}

/** Lays out the tiles in the order that the menu asks for. In the order of the layers, each layer gets a heading. */
function arrange() {
  const sign = Number($("order").value);
  const nodes = tiles.toSorted((a, b) => sign * (a.entropy - b.entropy)).flatMap(({ layer, head, node }) => {
    const axes = `${layer.queries.name} → ${layer.keys.map((axis) => axis.name).join(" + ")}`;
    return sign || head ? [node] : [element("h3", {}, layer.name, element("span", {}, axes)), node];
  });
  $("heads").classList.toggle("sorted", sign !== 0);
  $("heads").replaceChildren(...nodes);
}

function axisLabel(role, axis) {
  const [first, last] = [0, axis.length - 1].map((index) => element("span", {}, rangeOf(axis, index, index + 1)));
  return element("div", { className: "axis" }, first, element("b", {}, role + axis.name), last);
}

/** The [first, end) of the queries or keys in the cell at this fraction of an axis. */
function cellAt(axis, fraction) {
  const first = Math.max(Math.min(Math.floor(fraction * axis.cells), axis.cells - 1), 0) * axis.cell;
  return [first, Math.min(first + axis.cell, axis.length)];
}

function describeCell(axis, [first, end]) {
  const text = [...textOf(axis, runOf(axis, first)[0], end)];
  return `${axis.name} ${rangeOf(axis, first, end)}  “${text.slice(0, 32).join("")}${text.length > 32 ? "…" : ""}”`;
}

function describeShade(shade) {
  if (shade === 0) return "no weight";
  if (shade === 1) return `${percent(data.faintest)} or less`;
  return `about ${Number((100 * shadeWeights[shade]).toPrecision(2))}%`;
}

/** The heat map of one axis of keys, with its tooltip. */
function makePanel(tile, side) {
  const { queries } = tile.layer;
  const keys = tile.layer.keys[side];
  const [shades, rows, columns] = panelOf(tile, side);
  const canvas = paint(shades, rows, columns);
  const rowAt = (event) => cellAt(queries, event.offsetY / canvas.clientHeight);
  const heldQuery = (event) => Math.min(rowAt(event)[1], tile.layer.first + tile.layer.count) - 1;
  const canPin = (event) => heldQuery(event) >= Math.max(rowAt(event)[0], tile.layer.first);
  canvas.onmousemove = (event) => {
    const row = rowAt(event);
    const column = cellAt(keys, event.offsetX / canvas.clientWidth);
    const shade = shades[(row[0] / queries.cell) * keys.cells + column[0] / keys.cell];
    const lines = [`from ${describeCell(queries, row)}`, `to ${describeCell(keys, column)}`, describeShade(shade)];
    if (canPin(event)) lines.push("Click to pin the query");
    Object.assign($("tip"), { hidden: false, textContent: lines.join("\n") });
    const left = Math.min(event.clientX + 14, innerWidth - $("tip").offsetWidth - 4);
    Object.assign($("tip").style, { left: `${left}px`, top: `${event.clientY + 14}px` });
  };
  canvas.onmouseleave = () => ($("tip").hidden = true);
  canvas.onclick = (event) => { if (canPin(event)) headView.select(heldQuery(event), true); };
  const frame = element("div", { className: "frame" }, canvas, element("div", { className: "marker" }));
  return element("figure", { className: "panel" }, frame, axisLabel(side ? "" : "keys: ", keys));
}

function markRow(query) {
  const { cell, cells } = headView.layer.queries;
  for (const marker of document.querySelectorAll(".marker")) {
    Object.assign(marker.style, { top: `${(100 * Math.floor(query / cell)) / cells}%`, height: `${100 / cells}%` });
  }
}

async function choose(tile) {
  const { layer, head } = (chosen = tile);
  layer.packed ??= new Uint32Array(await inflate(layer.links));
  if (tile !== chosen) return;
  for (const each of tiles) each.node.setAttribute("aria-pressed", each === tile);
  $("head-name").textContent = `${layer.name}, head ${head}`;
  $("head-entropy").textContent = `mean entropy ${tile.entropy.toFixed(2)} bits`;
  const panels = layer.keys.map((_, side) => makePanel(tile, side));
  $("plot").replaceChildren(axisLabel("queries: ", layer.queries), ...panels);
  const count = (amount, one, many) => (amount > 1 ? `${number(amount)} ${many}` : `one ${one}`);
  const columns = layer.keys.map(({ name, cell }) =>
    name === "summaries" ? count(cell, "summary", name) : count(cell, "key", "keys"));
  const rows = count(layer.queries.cell, "query", "queries");
  const pooling = [layer.queries, ...layer.keys].some((axis) => axis.cell > 1)
    ? `Pooled: a cell is the weight on ${columns.join(" or ")}, averaged over ${rows}`
    : "A cell is one query's weight on one key";
  $("map-note").textContent = `${pooling}, rounded by up to 2% of its value.`;
  headView.show(layer, head);
}

for (const layer of data.layers) {
  layer.shades = await Promise.all(layer.panels.map(async (panel) => new Uint8Array(await inflate(panel))));
}
const tiles = data.layers.flatMap((layer) => layer.entropy.map((_, head) => makeTile(layer, head)));
const headView = new HeadView(markRow);
const headCounts = data.layers.map((layer) => layer.entropy.length);
const fewestHeads = Math.min(...headCounts);
const mostHeads = Math.max(...headCounts);
const heads = fewestHeads === mostHeads ? mostHeads : `${fewestHeads} to ${mostHeads}`;
const ramp = Uint8Array.from({ length: 255 }, (_, index) => index + 1);
$("legend").append(paint([0], 1, 1), "none\u2003", percent(data.faintest), paint(ramp, 1, 255), "100% (log scale)");
$("facts").textContent = [...data.facts, `attention layers: ${data.layers.length}`, `heads: ${heads}`].join(" · ");
$("heads").style.setProperty("--heads", mostHeads);
$("order").onchange = arrange;
arrange();
await choose(tiles[0]);
document.body.dataset.ready = "true";
