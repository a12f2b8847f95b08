// A card with one plot. A line is { run, bins, label, style, dash, marked }; the view is shared by all charts.

const MARGIN = { left: 52, right: 14, top: 12, bottom: 22 };
const MOST_MARKS = 60;

// What all charts show: which runs, against which count, over which range of it, and where the pointer is.
class View {
  charts = [];
  hiddenRuns = new Set();
  axis = "step";
  zoom = null;
  readout = html("div", { class: "readout", hidden: "" });

  constructor(runs) {
    this.runs = runs;
  }

  position(run, step) {
    return this.axis === "step" ? step : run.countAt(this.axis, step);
  }

  range() {
    const shown = this.runs.filter((run) => !this.hiddenRuns.has(run) && (this.axis === "step" || run.hasCount(this.axis)));
    return this.zoom ?? [0, Math.max(1, ...shown.map((run) => this.position(run, run.last_step)))];
  }

  change(settings) {
    Object.assign(this, settings);
    for (const chart of this.charts) chart.draw();
  }

  pointAt(position) {
    for (const chart of this.charts) chart.drawCursor(position);
    if (position === null) this.readout.hidden = true;
  }

  showReadout(rows, { clientX, clientY }) {
    this.readout.replaceChildren(html("table", {}, rows.map((row) => tableRow(row))));
    this.readout.hidden = rows.length === 0;
    const { offsetWidth: width, offsetHeight: height } = this.readout;
    const left = clientX + width + 32 < innerWidth ? clientX + 16 : clientX - width - 16;
    this.readout.style.left = `${Math.max(0, left)}px`;
    this.readout.style.top = `${Math.max(0, Math.min(clientY + 16, innerHeight - height - 8))}px`;
  }
}

function lineSample({ style, dash, marked }) {
  const stroke = svg("path", { class: "line", d: "M1 5H19", "stroke-dasharray": dash ?? "none" });
  return svg("svg", { class: "sample", style }, stroke, marked && svg("circle", { class: "point", cx: 10, cy: 5, r: 3 }));
}

// The stretches between points that have no value.
function unbrokenParts(points) {
  const parts = [[]];
  for (const point of points) {
    if (point.mean === null) parts.push([]);
    else parts.at(-1).push(point);
  }
  return parts.filter((part) => part.length > 0);
}

function whereabouts({ first, last, nulls, low, high, lowStep, highStep }, format) {
  if (first === last) return `step ${whole(first)}`;
  const facts = [`mean of steps ${whole(first)}–${whole(last)}`];
  if (low !== high) facts.push(`low ${format(low)} at ${whole(lowStep)}`, `high ${format(high)} at ${whole(highStep)}`);
  if (nulls > 0) facts.push(`${whole(nulls)} null`);
  return facts.join(" · ");
}

class Chart {
  #dragStart = null;
  #traces = [];
  #overlay = svg("g");

  constructor(view, { title, subtitle, lines, legend, format = plain, log = false, fromZero = false }) {
    Object.assign(this, { view, lines, format, log, fromZero });
    this.plot = svg("svg", {
      class: "plot",
      role: "img",
      "aria-label": title,
      onpointerdown: (event) => this.#beginDrag(event),
      onpointermove: (event) => this.#hover(event),
      onpointerup: (event) => this.#endDrag(event),
      onpointerleave: () => this.#leave(),
      ondblclick: () => view.change({ zoom: null }),
    });
    const scales = choice(["linear", "log"], log ? "log" : "linear", (scale) => {
      this.log = scale === "log";
      this.draw();
    });
    const heading = html("h3", {}, title, subtitle && html("span", { class: "muted" }, ` · ${subtitle}`));
    const keys = legend.length > 1 && html("div", { class: "legend" }, legend.map((key) => keyed(lineSample(key), key.label)));
    this.card = html("section", { class: "card" }, html("header", {}, heading, scales), this.plot, keys);
    view.charts.push(this);
    // This also draws it for the first time, once it is in the page.
    new ResizeObserver(() => this.draw()).observe(this.plot);
  }

  draw() {
    const { width, height } = this.plot.getBoundingClientRect();
    if (width === 0) return;
    this.x = new Scale(...this.view.range(), MARGIN.left, width - MARGIN.right);
    this.#traces = this.lines.filter((line) => !this.view.hiddenRuns.has(line.run)).map((line) => this.#trace(line));
    this.y = new Scale(...this.#valueRange(), height - MARGIN.bottom, MARGIN.top, this.log).widen(this.fromZero && !this.log ? 0 : 0.04, 0.04);

    // An inner svg element clips what it holds; the slack lets marks at the edge stay whole.
    const box = { x: MARGIN.left - 5, y: 0, width: this.x.end - this.x.start + 10, height: this.y.start + 5 };
    const area = svg("svg", { ...box, viewBox: Object.values(box).join(" ") }, this.#resumptions(),
      this.#traces.flatMap((trace) => this.#shapes(trace)), this.#overlay);
    this.#overlay.replaceChildren();
    this.plot.replaceChildren(...this.#axes(), area);
  }

  drawCursor(position) {
    if (position === null || !this.x) return this.#overlay.replaceChildren();
    const pixel = this.x.pixel(position);
    const marks = this.#nearest(pixel).filter(({ point }) => point.mean !== null).map(({ line, point }) =>
      svg("circle", { class: "picked", style: line.style, cx: point.x, cy: this.y.pixel(point.mean), r: 4 }));
    this.#overlay.replaceChildren(this.#upright(pixel, { class: "cursor" }), ...marks);
  }

  #trace(line) {
    const pixel = (step) => this.x.pixel(this.view.position(line.run, step));
    const points = line.bins.map((bin) => Object.assign({ x: pixel((bin.first + bin.last) / 2) }, bin));
    return { line, points, visible: points.filter(({ x }) => x >= this.x.start - 1 && x <= this.x.end + 1) };
  }

  #valueRange() {
    let [least, most] = [this.fromZero && !this.log ? 0 : Infinity, -Infinity];
    for (const { low, mean, high } of this.#traces.flatMap((trace) => trace.visible)) {
      for (const value of [low, mean, high]) {
        if (value !== null && (value > 0 || !this.log)) [least, most] = [Math.min(least, value), Math.max(most, value)];
      }
    }
    return least <= most ? [least, most] : [1, 1];
  }

  #upright(pixel, attributes) {
    return svg("path", { ...attributes, d: `M${pixel} ${this.y.start}V${this.y.end}` });
  }

  #axes() {
    const { x, y } = this;
    const rows = y.ticks((y.start - y.end) / 32).flatMap((tick) => [
      svg("path", { class: "rule", d: `M${x.start} ${y.pixel(tick)}H${x.end}` }),
      svg("text", { x: x.start - 8, y: y.pixel(tick) + 4, "text-anchor": "end" }, this.format(tick, 6)),
    ]);
    const columns = x.ticks((x.end - x.start) / 80, 1).map((tick) =>
      svg("text", { x: x.pixel(tick), y: y.start + 18, "text-anchor": "middle" }, plain(tick, 9)));
    return [...rows, ...columns];
  }

  #resumptions() {
    const runs = new Set(this.#traces.map(({ line }) => line.run));
    return [...runs].flatMap((run) => run.resumedAt.map((step) =>
      this.#upright(this.x.pixel(this.view.position(run, step)), { class: "resumed", style: run.style })));
  }

  #shapes({ line, points, visible }) {
    const { style } = line;
    const through = (part, field) => part.map((point) => `${point.x} ${this.y.pixel(point[field])}`).join("L");
    const parts = unbrokenParts(points);
    const path = (piece) => parts.map(piece).join("");
    const isBinned = points.some(({ first, last }) => first !== last);
    // A point with no neighbour has no line to be seen by.
    const marks = line.marked && visible.length <= MOST_MARKS ? parts.flat() : parts.filter((part) => part.length === 1).flat();
    const nulls = visible.filter((point) => point.nulls > 0).map(({ x }) => `M${x} ${this.y.start + 4}v-7`);
    return [
      isBinned && svg("path", { class: "band", style, d: path((part) => `M${through(part, "high")}L${through([...part].reverse(), "low")}Z`) }),
      svg("path", { class: "line", style, "stroke-dasharray": line.dash ?? "none", d: path((part) => `M${through(part, "mean")}`) }),
      svg("path", { class: "null", style, d: nulls.join("") }),
      ...marks.map(({ x, mean }) => svg("circle", { class: "point", style, cx: x, cy: this.y.pixel(mean), r: 3 })),
    ];
  }

  #nearest(pixel) {
    const closer = (best, point) => (Math.abs(point.x - pixel) < Math.abs(best.x - pixel) ? point : best);
    return this.#traces.filter(({ visible }) => visible.length > 0).map(({ line, visible }) => ({ line, point: visible.reduce(closer) }));
  }

  #pixelOf(event) {
    return Math.min(Math.max(event.clientX - this.plot.getBoundingClientRect().left, this.x.start), this.x.end);
  }

  #hover(event) {
    const pixel = this.#pixelOf(event);
    this.view.pointAt(this.x.value(pixel));
    this.view.showReadout(this.#nearest(pixel).map(({ line, point }) => [
      keyed(lineSample(line), line.label),
      html("b", {}, point.mean === null ? "null" : this.format(point.mean)),
      html("span", { class: "muted" }, whereabouts(point, this.format)),
    ]), event);
    if (this.#dragStart === null) return;
    const [x, width] = [Math.min(pixel, this.#dragStart), Math.abs(pixel - this.#dragStart)];
    this.#overlay.append(svg("rect", { class: "selection", x, width, y: this.y.end, height: this.y.start - this.y.end }));
  }

  #beginDrag(event) {
    if (event.button !== 0) return;
    this.#dragStart = this.#pixelOf(event);
    this.plot.setPointerCapture(event.pointerId);
  }

  #endDrag(event) {
    const [start, end] = [this.#dragStart, this.#pixelOf(event)];
    this.#dragStart = null;
    if (start === null || Math.abs(end - start) < 8) return;
    this.view.change({ zoom: [Math.min(start, end), Math.max(start, end)].map((pixel) => this.x.value(pixel)) });
  }

  #leave() {
    this.#dragStart = null;
    this.view.pointAt(null);
  }
}

