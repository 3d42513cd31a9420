// The head view: a pane of queries, a pane for each axis of keys, and the ranking of one query's keys.

const RANKED = 24;  // the most keys that the ranking lists
const LINES = 5;  // the most keys that a line joins to the query

/** The tokens [first, end) as running text, in blocks that the browser lays out only when they are in sight. */
function makePane(axis, first, end) {
  const node = element("div", { className: "pane" });
  const spans = [];
  let block;
  let blockStart = -Infinity;
  const token = (index, ...text) => {
    const span = element("span", axis.isText ? {} : { className: "chip" }, ...text);
    span.dataset.index = index;
    return (spans[index] = span);
  };
  for (let index = first, previous = ""; index < end; ) {
    const stop = Math.min(runOf(axis, index)[1], end);
    const text = labelOf(axis, index);
    // A block ends at a line's end if it can, and otherwise at a space or anywhere.
    const inBlock = index - blockStart;
    if (inBlock > 1000 || (inBlock > 200 && previous.endsWith("↵")) || (inBlock > 800 && previous.endsWith(" "))) {
      node.append((block = element("div")));
      blockStart = index;
    }
    if (stop === index + 1) block.append(token(index, text));
    else {
      const slices = Array.from({ length: stop - index }, (_, i) => token(index + i));
      block.append(element("span", { className: "joint" }, text, element("span", {}, ...slices)));
    }
    if (text.endsWith("↵")) block.append("\n");
    index = stop;
    previous = text;
  }
  return { node, spans };
}

const panes = new Map();
function showPane(parent, role, axis, first, end) {
  const key = [role, axis.name, axis.labels, first, end].join();
  if (!panes.has(key)) panes.set(key, makePane(axis, first, end));
  parent.append(element("h3", {}, `${role}: ${axis.name} ${rangeOf(axis, first, end)}`), panes.get(key).node);
  return panes.get(key);
}

/** How far the pane must scroll to centre the token, or 0 if it is in sight. */
function distanceTo(pane, index) {
  const box = pane.node.getBoundingClientRect();
  const { top, bottom } = pane.spans[index].getBoundingClientRect();
  return top >= box.top && bottom <= box.bottom ? 0 : top - (box.top + box.bottom) / 2;
}

function reveal(pane, index) {
  // Blocks out of sight have a guessed height, so those that the jump will show are laid out first.
  const block = pane.spans[index].closest("div");
  for (const near of [block.previousSibling, block, block.nextSibling]) {
    if (near) near.style.contentVisibility = "visible";
  }
  pane.node.scrollTop += distanceTo(pane, index);
}

/** Shows one head's weights for the selected query. `onQuery` is told whenever another query is selected. */
class HeadView {
  marked = [];
  pinned = false;

  constructor(onQuery) {
    this.onQuery = onQuery;
    const indexAt = (event) => Number(event.target.dataset.index);
    $("queries").onmousemove = (event) => {
      if (!this.pinned && indexAt(event) !== this.query && this.holds(indexAt(event))) this.select(indexAt(event));
    };
    $("queries").onclick = (event) => {
      if (this.holds(indexAt(event))) this.select(indexAt(event), !this.pinned || indexAt(event) !== this.query);
    };
    $("panes").addEventListener("scroll", () => this.drawLines(), true);
    addEventListener("resize", () => this.drawLines());
    addEventListener("keydown", (event) => {
      const next = this.query + { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (event.key === "Escape") this.select(this.query, false);
      else if (event.target.tagName !== "SELECT" && this.holds(next)) this.select(next, true);
    });
  }

  /** Whether the page stores this query's strongest keys. */
  holds(query) {
    return query >= this.layer.first && query < this.layer.first + this.layer.count;
  }

  show(layer, head) {
    const end = layer.first + layer.count;
    if (layer !== this.layer) {
      $("queries").replaceChildren();
      $("keys").replaceChildren();
      this.queries = showPane($("queries"), "Queries", layer.queries, layer.first, end);
      this.keys = layer.keys.map((axis) => showPane($("keys"), "Keys", axis, 0, axis.length));
    }
    Object.assign(this, { layer, head });
    const notes = [
      layer.count < layer.queries.length &&
        `only ${number(layer.count)} of the ${number(layer.queries.length)} queries are here (see --focus)`,
      layer.topK < layer.mostVisible && `each query keeps only its ${number(layer.topK)} strongest keys`,
    ].filter(Boolean);
    $("text-note").textContent = notes.length ? `To save space, ${notes.join(", and ")}.` : "";
    this.select(this.holds(this.query) ? this.query : end - 1);
  }

  select(query, pinned = this.pinned) {
    const { layer } = this;
    const links = linksOf(layer, this.head, query);
    Object.assign(this, { query, pinned, links });
    for (const span of this.marked) {
      span.removeAttribute("style");
      span.classList.remove("current", "found");
    }
    this.marked = links.map(({ side, index, weight }) => {
      const span = this.keys[side].spans[index];
      const strength = Math.sqrt(weight / links[0].weight);
      span.style.background = `color-mix(in srgb, var(--blue) ${100 * strength}%, transparent)`;
      if (strength > 0.7) span.style.color = "white";
      return span;
    });
    this.mark(this.queries.spans[query], "current");
    if (!this.queries.spans[query].matches(":hover")) reveal(this.queries, query);
    $("queries").classList.toggle("pinned", pinned);
    this.keys.forEach((pane, side) => {
      const best = links.find((link) => link.side === side);
      if (best) reveal(pane, best.index);
    });
    const place = rangeOf(layer.queries, query, query + 1);
    $("query-name").textContent = `of query ${place}, “${labelOf(layer.queries, query)}”${pinned ? " (pinned)" : ""}`;
    const ranked = links.slice(0, RANKED).filter((link) => link.weight >= data.faintest);
    $("ranking").replaceChildren(...ranked.map((link) => this.rank(link)));
    const rest = 1 - ranked.reduce((sum, link) => sum + link.weight, 0);
    const others = layer.hasSink ? "The sink logit and all other keys" : "All other keys";
    $("rest").textContent = rest > 0.001 ? `${others}: ${percent(rest)}` : "";
    this.drawLines();
    this.onQuery(query);
  }

  mark(span, name) {
    span.classList.add(name);
    this.marked.push(span);
  }

  rank({ side, index, weight }) {
    const axis = this.layer.keys[side];
    const [first, end] = runOf(axis, index);
    const before = axis.isText ? textOf(axis, first - 12, first) : "";
    const after = axis.isText ? textOf(axis, end, end + 24) : "";
    const context = [[...before].slice(-10).join(""), element("mark", {}, labelOf(axis, index)), after];
    const onclick = () => {
      this.mark(this.keys[side].spans[index], "found");
      reveal(this.keys[side], index);
    };
    const row = element(
      "li", { onclick },
      element("span", { className: "weight" }, percent(weight)),
      element("span", { className: "context" }, ...context),
      element("span", { className: "place" }, axis.isText ? rangeOf(axis, index, index + 1) : axis.name),
    );
    Object.assign(row.dataset, { side, index, weight });
    row.style.setProperty("--share", `${100 * weight}%`);
    return row;
  }

  drawLines() {
    const origin = $("lines").getBoundingClientRect();
    const top = (pane, index) => {
      const box = pane.spans[index].getBoundingClientRect();
      return [box.x + box.width / 2 - origin.x, box.y - origin.y];
    };
    const [x, y] = top(this.queries, this.query);
    const strongest = distanceTo(this.queries, this.query) ? [] : this.links.slice(0, LINES);
    const inSight = strongest.filter(({ side, index }) => !distanceTo(this.keys[side], index));
    $("lines").replaceChildren(...inSight.map(({ side, index, weight }) => {
      const path = document.createElementNS($("lines").namespaceURI, "path");
      const [u, v] = top(this.keys[side], index);
      path.setAttribute("d", `M${x} ${y} Q${(x + u) / 2} ${Math.min(y, v) - 36} ${u} ${v}`);
      path.style.strokeWidth = 0.6 + 3 * weight;
      path.style.opacity = 0.15 + 0.6 * weight / this.links[0].weight;
      return path;
    }));
  }
}
