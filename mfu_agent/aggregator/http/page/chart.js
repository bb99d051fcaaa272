// A line chart over time. Its axis starts at 0, and an unknown value is a gap.

import { addTip, el, fill, note } from "./dom.js";
import { timeOfDay } from "./format.js";

const MARGIN = { left: 46, right: 10, top: 8, bottom: 22 };
const TIME_STEPS = [
  2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14400, 21600, 43200,
];

/** Returns `draw(times, lines, whenEmpty)`, where a line is `{ name, label, values }`. */
export function makeChart(target, writeValue, writeTick) {
  let shown = null;
  addTip(target, (pointerX) => {
    if (!shown) return null;
    const { times, lines, x } = shown;
    const distances = times.map((time) => Math.abs(x(time) - pointerX));
    const index = distances.indexOf(Math.min(...distances));
    return [
      timeOfDay(times[index]),
      ...lines.map((l) => `${writeValue(l.values[index])} ${l.label}`),
    ];
  });

  return (times, lines, whenEmpty) => {
    const values = lines.flatMap((line) => line.values).filter((value) => value !== null);
    shown = null;
    if (!values.length) return fill(target, note(whenEmpty));

    const { clientWidth: width, clientHeight: height } = target;
    const [right, bottom] = [width - MARGIN.right, height - MARGIN.bottom];
    const highest = Math.max(...values) * 1.03 || 1;
    const step = roundUp(highest / 5);
    const levels = Array.from({ length: Math.ceil(highest / step) + 1 }, (_, i) => i * step);
    const end = times.at(-1);
    const start = Math.min(times[0], end - 10);
    const x = (time) => MARGIN.left + ((time - start) / (end - start)) * (right - MARGIN.left);
    const y = (value) => bottom - (value / levels.at(-1)) * (bottom - MARGIN.top);
    shown = { times, lines, x };

    fill(
      target,
      el(
        "svg",
        {
          width,
          height,
          role: "img",
          "aria-label": lines.map((l) => `${writeValue(l.values.at(-1))} ${l.label}`).join(", "),
        },
        levels.map((level) => [
          el("line", { x1: MARGIN.left, x2: right, y1: y(level), y2: y(level) }),
          el(
            "text",
            { x: MARGIN.left - 8, y: y(level) + 4, "text-anchor": "end" },
            writeTick(level),
          ),
        ]),
        timeTicks(start, end, width / 90)
          .filter(([time]) => x(time) < width - 28)
          .map(([time, text]) =>
            el("text", { x: x(time), y: height - 4, "text-anchor": "middle" }, text),
          ),
        [...lines]
          .reverse()
          .map(({ name, values }) => [
            el("path", { class: name, d: trace(times, values, x, y) }),
            values.at(-1) !== null &&
              el("circle", { class: name, cx: x(end), cy: y(values.at(-1)), r: 3 }),
          ]),
      ),
    );
  };
}

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= value * (1 - 1e-9));
}

function timeTicks(start, end, most) {
  const step = TIME_STEPS.find((seconds) => (end - start) / seconds <= most) ?? 86400;
  const zone = new Date().getTimezoneOffset() * 60;
  const ticks = [];
  for (let time = Math.ceil((start - zone) / step) * step + zone; time <= end; time += step) {
    ticks.push([time, timeOfDay(time, step < 60)]);
  }
  return ticks;
}

/** The line also breaks at a gap far longer than those beside it, as between two attempts. */
function trace(times, values, x, y) {
  const gap = (i) => times[i] - times[i - 1] || 0;
  const isBreak = (i) => gap(i) > Math.max(5 * gap(i - 1), 5 * gap(i + 1), 15);
  const points = values.map((value, i) => {
    if (value === null) return "";
    const point = `${x(times[i]).toFixed(1)},${y(value).toFixed(1)}`;
    const joined = i > 0 && values[i - 1] !== null && !isBreak(i);
    return joined ? `L${point}` : `M${point}h0`;
  });
  return points.join("");
}
