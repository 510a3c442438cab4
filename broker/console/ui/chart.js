// A line chart over time, drawn as SVG. The broker keeps no history, so a chart starts when its page is opened.

import { h, patch, svg } from "../lib/dom.js";
import { clock } from "../lib/format.js";

const HEIGHT = 152;
const MARGIN = { top: 10, right: 8, bottom: 22 };
const LABEL_CHARACTER_WIDTH = 7;
const SHORTEST_SPAN_MS = 60_000;
const LONGEST_SPAN_MS = 600_000;
/** Samples that are further apart, as around a time when the tab was hidden, are not joined. */
const LONGEST_GAP_MS = 20_000;

/**
 * `series` names the lines, and `write` formats a value. The axis reaches `least` at least, and its steps are round in
 * multiples of `unit`: 1000, or 1024 for bytes. `add` takes a value for each line, or null where there is none.
 */
export function chart({ series, write, least = 2, unit = 1000, idle = "Waiting for data" }) {
  const legend = h("div.legend");
  const plot = svg("svg", { height: HEIGHT, role: "img", onpointermove: point, onpointerleave: point });
  let [samples, pointerX] = [[], null];

  function point(event) {
    pointerX = event.type === "pointerleave" ? null : event.clientX - plot.getBoundingClientRect().left;
    draw();
  }

  function draw() {
    const values = samples.flatMap((sample) => sample.values).filter((value) => value !== null);
    const top = roundUp(Math.max(least, ...values), unit);
    const left = 8 + LABEL_CHARACTER_WIDTH * Math.max(write(top).length, write(top / 2).length);
    const scale = scaleFor(samples, top, left, plot.clientWidth - MARGIN.right);
    const distance = (sample) => Math.abs(scale.x(sample.time) - pointerX);
    const pointed = pointerX === null ? null : samples.toSorted((a, b) => distance(a) - distance(b))[0];
    const readings = series.map((name, index) => [name, write((pointed ?? samples.at(-1))?.values[index])]);
    plot.ariaLabel = readings.flat().join(" ");
    patch(
      legend,
      readings.map(([name, text], index) => h("span", { class: `series-${index}` }, name, h("strong", text))),
      pointed && h("time", clock(pointed.time)),
    );
    if (scale.right <= left) return;
    patch(
      plot,
      axes(scale, write),
      series.map((_, index) => line(runsOf(samples, index, scale), index, scale)),
      pointed && svg("path.cursor", { d: `M${scale.x(pointed.time)} ${MARGIN.top}V${scale.y(0)}` }),
      values.length === 0 && svg("text.idle", { x: (left + scale.right) / 2, y: scale.y(scale.top * 0.7) }, idle),
    );
  }

  new ResizeObserver(draw).observe(plot);
  return {
    element: h("div.chart", legend, plot),
    add(values) {
      const now = Date.now();
      samples = [...samples.filter(({ time }) => now - time <= LONGEST_SPAN_MS), { time: now, values }];
      draw();
    },
  };
}

/** The next number whose half is round too. */
function roundUp(value, unit) {
  const multiple = unit ** Math.floor(Math.log(value) / Math.log(unit));
  const decade = multiple * 10 ** Math.floor(Math.log10(value / multiple));
  return Math.min(decade * ([1, 2, 4, 6, 8].find((step) => step * decade >= value) ?? 10), multiple * unit);
}

function scaleFor(samples, top, left, right) {
  const end = samples.at(-1)?.time ?? Date.now();
  const start = Math.min(samples[0]?.time ?? end, end - SHORTEST_SPAN_MS);
  const bottom = HEIGHT - MARGIN.bottom;
  const x = (time) => left + ((right - left) * (time - start)) / (end - start);
  const y = (value) => bottom - ((bottom - MARGIN.top) * value) / top;
  return { start, end, top, left, right, x, y };
}

function axes({ start, end, top, left, right, x, y }, write) {
  const level = (value) => [
    svg("path", { d: `M${left} ${Math.round(y(value)) + 0.5}H${right}` }),
    svg("text", { x: left - 8, y: y(value) + 4, "text-anchor": "end" }, value === 0 ? "0" : write(value)),
  ];
  const moment = (time, anchor) => svg("text", { x: x(time), y: HEIGHT - 4, "text-anchor": anchor }, clock(time));
  return svg("g.axes", [0, top / 2, top].map(level), moment(start, "start"), moment(end, "end"));
}

/** The points of one line, split where it has a gap. */
function runsOf(samples, index, { x, y }) {
  const runs = [];
  let previous = null;
  for (const { time, values } of samples) {
    if (values[index] === null) {
      previous = null;
      continue;
    }
    if (previous === null || time - previous > LONGEST_GAP_MS) runs.push([]);
    runs.at(-1).push([x(time).toFixed(1), y(values[index]).toFixed(1)]);
    previous = time;
  }
  return runs;
}

function line(runs, index, { y }) {
  // A step of no length makes a lone point show as a dot.
  const stroke = (run) => `M${run.join("L")}h0`;
  const area = (run) => `${stroke(run)}V${y(0)}H${run[0][0]}Z`;
  return svg(
    "g",
    { class: `series-${index}` },
    index === 0 && svg("path.area", { d: runs.map(area).join("") }),
    svg("path.line", { d: runs.map(stroke).join("") }),
  );
}
