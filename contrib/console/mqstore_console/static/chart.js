// A line chart in plain SVG, over the time that the page has been open.

const MAX_SAMPLES = 600;
const MAX_LINES = 6;
const MIN_SPAN_SECONDS = 30;
const MARGIN = { left: 48, right: 4, top: 8, bottom: 20 };

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });

function timeUnit(seconds) {
  return [[86400, "d"], [3600, "h"], [60, "min"]].find(([length]) => seconds >= 2 * length) ?? [1, "s"];
}

function duration(seconds) {
  const [length, unit] = timeUnit(seconds);
  return `${whole.format(seconds / length)} ${unit}`;
}

// The next number whose half is round too.
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return Math.max(2, [1, 2, 4, 6, 8, 10].find((step) => step * power >= value) * power);
}

function shape(name, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [attribute, value] of Object.entries(attributes)) element.setAttribute(attribute, value);
  element.textContent = text;
  return element;
}

export class Chart {
  constructor(figure) {
    this.figure = figure;
    this.name = figure.dataset.chart;
    this.unit = figure.dataset.unit;
    this.svg = figure.querySelector("svg");
    this.samples = [];
    this.counters = null;
    new ResizeObserver(() => this.draw()).observe(this.svg);
  }

  // Takes pairs of a line's name and its value. A rate comes as a counter, which a restart sets back.
  add(at, pairs) {
    let values = new Map(pairs);
    if (this.unit === "rate") {
      const last = this.counters;
      this.counters = { at, values };
      if (!last || at <= last.at) return;
      values = new Map(pairs.filter(([name, value]) => value >= last.values.get(name))
        .map(([name, value]) => [name, (value - last.values.get(name)) / (at - last.at)]));
    }
    if (!values.size) return;
    this.samples.push({ at, values });
    if (this.samples.length > MAX_SAMPLES) this.thin();
    this.draw();
  }

  // Merges the samples into half as many equal stretches of time, and keeps the peaks.
  thin() {
    const start = this.samples[0].at;
    const stretch = (this.samples.at(-1).at - start) / (MAX_SAMPLES / 2);
    const merged = new Map();
    for (const sample of this.samples) {
      const slot = Math.floor((sample.at - start) / stretch);
      const kept = merged.get(slot) ?? sample;
      for (const [name, value] of sample.values) kept.values.set(name, Math.max(value, kept.values.get(name) ?? 0));
      merged.set(slot, kept);
    }
    this.samples = [...merged.values()];
  }

  format(value) {
    if (this.unit === "seconds") return duration(value);
    if (this.unit === "count") return whole.format(value);
    return `${(value < 10 ? compact : whole).format(Math.round(value * 10) / 10)}/s`;
  }

  draw() {
    const latest = this.samples.at(-1);
    const names = [...(latest?.values.keys() ?? [])];
    const peaks = new Map(names.map((name) => [name, Math.max(...this.samples.map((s) => s.values.get(name) ?? 0))]));
    const shown = names.toSorted((a, b) => peaks.get(b) - peaks.get(a)).slice(0, MAX_LINES).sort();
    const peak = Math.max(0, ...peaks.values());
    const [scale, suffix] = this.unit === "seconds" ? timeUnit(peak) : [1, ""];
    const top = roundUp(peak / scale) * scale;
    const span = Math.max(latest ? latest.at - this.samples[0].at : 0, MIN_SPAN_SECONDS);

    const { width, height } = this.svg.getBoundingClientRect();
    const right = width - MARGIN.right;
    const bottom = height - MARGIN.bottom;
    const x = (at) => right - ((latest.at - at) / span) * (right - MARGIN.left);
    const y = (value) => bottom - (value / top) * (bottom - MARGIN.top);

    const shapes = [0, top / 2, top].flatMap((value) => [
      shape("line", { x1: MARGIN.left, x2: right, y1: y(value), y2: y(value) }),
      shape("text", { x: MARGIN.left - 6, y: y(value) + 4, "text-anchor": "end" },
        `${compact.format(value / scale)} ${value ? suffix : ""}`),
    ]);
    shapes.push(shape("text", { x: MARGIN.left, y: height - 3 }, `${duration(span)} ago`),
      shape("text", { x: right, y: height - 3, "text-anchor": "end" }, "now"));
    shown.forEach((name, index) => {
      const samples = this.samples.filter((sample) => sample.values.has(name));
      const points = samples.map((sample) => `${x(sample.at)},${y(sample.values.get(name))}`).join(" ");
      const line = shape("g", { class: `line${index}` });
      if (shown.length === 1) {
        line.append(shape("polygon", { points: `${x(samples[0].at)},${bottom} ${points} ${right},${bottom}` }));
      }
      line.append(shape("polyline", { points }), shape("circle", { cx: right, cy: y(latest.values.get(name)), r: 2.5 }));
      shapes.push(line);
    });
    this.svg.replaceChildren(...shapes);

    this.figure.querySelector("output").textContent = latest ? this.format(Math.max(...latest.values.values())) : "–";
    this.figure.querySelector(".legend").replaceChildren(...(shown.length > 1 ? shown : []).map((name, index) =>
      Object.assign(document.createElement("li"), { className: `line${index}`, textContent: name })));
  }
}
