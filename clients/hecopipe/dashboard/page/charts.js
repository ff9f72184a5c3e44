// Two small charts, as SVG.

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

// The first point is doubled, so that a single one shows as a dot.
const curve = (points) => shape("polyline", { points: [points[0], ...points].join(" ") });

// Round values that cover the range, in about `count` intervals.
function ticks(low, high, count, finest) {
  const rough = Math.max((high - low) / count, finest);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((each) => each * power >= rough);
  const first = Math.floor(low / step);
  const length = Math.max(2, Math.ceil(high / step) - first + 1);
  return Array.from({ length }, (_, index) => Number(((first + index) * step).toPrecision(10)));
}

const scale = (marks, from, to) => (value) =>
  from + ((value - marks[0]) / (marks.at(-1) - marks[0])) * (to - from);

export function lossChart(points, evaluations, width) {
  const height = 208;
  const every = [...evaluations, ...points];
  const losses = every.map(([, loss]) => loss);
  const steps = ticks(0, Math.max(...every.map(([step]) => step)), Math.max(2, width / 90), 1);
  const levels = ticks(Math.min(...losses), Math.max(...losses), 5, 0.001);
  const x = scale(steps, 42, width - 24);
  const y = scale(levels, height - 22, 8);
  return shape(
    "svg",
    { width, height, role: "img", "aria-label": `Training loss, now ${losses.at(-1).toFixed(3)}` },
    ...levels.flatMap((level) => [
      shape("line", { x1: 42, x2: width - 24, y1: y(level), y2: y(level) }),
      shape("text", { x: 36, y: y(level) + 4, "text-anchor": "end" }, level),
    ]),
    ...steps.map((step) =>
      shape("text", { x: x(step), y: height - 4, "text-anchor": "middle" }, step.toLocaleString("en")),
    ),
    curve(points.map(([step, loss]) => [x(step), y(loss)])),
    ...evaluations.map(([step, loss]) =>
      shape("circle", { cx: x(step), cy: y(loss), r: 4 }, shape("title", {}, `Step ${step}: ${loss.toFixed(4)}`)),
    ),
  );
}

// One pixel a value, the newest at the right, from zero to the largest.
export function sparkline(values) {
  const y = scale([0, Math.max(...values, 0.001)], 19, 1);
  const points = values.map((value, index) => [90 - values.length + index, y(value)]);
  return shape("svg", { width: 90, height: 20, "aria-hidden": true }, curve(points));
}
