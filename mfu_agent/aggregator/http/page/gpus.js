// The GPUs by host, coloured by clock against boost: tiles for a few, a canvas for thousands.

import { addTip, byId, el, fill, note, table } from "./dom.js";
import { UNKNOWN, count, isLive, percent, unit, whole } from "./format.js";

const MOST_TILES = 64;
const [SLOWEST_LISTED, SLOWEST_WITHOUT_MAP] = [6, 16];
const BLOCK = 8; // A host with more GPUs takes several blocks.
const MAP_HEIGHT = 480;
// Healthy GPUs under load sit at 75-95% of boost, so that range is calm. Blue against orange
// stays apart under colour blindness.
const SCALES = {
  light: [
    [0.5, [190, 24, 42]],
    [0.62, [232, 89, 40]],
    [0.7, [240, 184, 74]],
    [0.78, [200, 222, 234]],
    [0.9, [146, 190, 228]],
    [1, [96, 156, 216]],
  ],
  dark: [
    [0.5, [255, 72, 88]],
    [0.62, [255, 122, 60]],
    [0.7, [240, 190, 80]],
    [0.78, [88, 118, 138]],
    [0.9, [44, 88, 134]],
    [1, [28, 76, 150]],
  ],
};
const scale = () => SCALES[document.documentElement.dataset.theme];
const NO_READING = [150, 156, 166];
const LOST = [150, 40, 190];

const canvas = byId("gpu-map");
const byName = new Intl.Collator("en", { numeric: true }).compare;
let gpuAt = () => null;
addTip(canvas, (x, y) => {
  const gpu = gpuAt(x, y);
  return gpu && describe(gpu);
});

export function showGpus(run) {
  const gpus = readColumns(run);
  const hosts = groupByHost(gpus);
  const seen = gpus.some((gpu) => gpu.uuid || gpu.clock_mhz || gpu.state === "lost");
  const many = seen && gpus.length > MOST_TILES;
  // The record of a large run keeps only its worst GPUs, whose map would be full of holes.
  const isSelection = many && gpus.length < run.world_size - (run.ranks?.missing ?? 0);
  const flagged = gpus.filter((gpu) => gpu.flag).length;
  const summary = [
    isSelection
      ? `the record kept the worst ${whole(gpus.length)} of ${whole(run.world_size)}`
      : `${whole(gpus.length)} on ${count(hosts.length, "host")}`,
    !isSelection && gpus.length < run.world_size && `of ${count(run.world_size, "rank")}`,
    flagged && `${whole(flagged)} flagged`,
    !isLive(run) && "as they last were",
  ];
  fill(byId("gpu-note"), seen && summary.filter(Boolean).join(" · "));
  fill(byId("gpu-key"), seen && key(gpus));
  fill(
    byId("gpu-tiles"),
    !seen && note("No rank has found a GPU. ", el("code", {}, "mfu-agent doctor"), " says why."),
    seen && !many && hosts.map(hostTiles),
  );
  canvas.hidden = !many || isSelection;
  canvas.setAttribute(
    "aria-label",
    `A map of ${count(gpus.length, "GPU")}. The slowest are listed below.`,
  );
  if (!canvas.hidden) drawMap(hosts);
  fill(byId("gpu-slowest"), many && slowestTable(gpus, run.signals, !isSelection));
}

function readColumns({ gpus: columns, signals }) {
  const names = Object.keys(columns);
  return columns.rank.map((_, index) => {
    const gpu = {};
    for (const name of names) gpu[name] = columns[name][index];
    const current = gpu.state !== "silent" && gpu.state !== "lost";
    if (!current) gpu.clock_mhz = null;
    gpu.signals = signals.map((signal) => unit(current ? gpu[signal.name] : null, signal.unit));
    gpu.ratio = gpu.clock_mhz && gpu.boost_mhz ? gpu.clock_mhz / gpu.boost_mhz : null;
    gpu.flag = gpu.state === "lost" ? "lost" : gpu.throttled || gpu.flagged;
    return gpu;
  });
}

function groupByHost(gpus) {
  const hosts = new Map();
  for (const gpu of gpus) {
    if (!hosts.has(gpu.hostname)) hosts.set(gpu.hostname, []);
    hosts.get(gpu.hostname).push(gpu);
  }
  return [...hosts].sort(([a], [b]) => byName(a, b));
}

function colourOf({ state, ratio }) {
  if (state === "lost") return LOST;
  if (ratio === null) return NO_READING;
  const stops = scale();
  const above = stops.findIndex(([stop]) => stop >= ratio);
  if (above <= 0) return stops.at(above)[1];
  const [[low, from], [high, to]] = [stops[above - 1], stops[above]];
  return from.map((part, i) => Math.round(part + ((to[i] - part) * (ratio - low)) / (high - low)));
}

const css = (colour) => `rgb(${colour})`;

function key(gpus) {
  const stops = scale().map(([stop, colour]) => `${css(colour)} ${(stop - 0.5) * 200}%`);
  const swatch = (colour, text) =>
    el("span", { class: "marked", style: `--colour: ${css(colour)}` }, text);
  return [
    gpus.some((gpu) => gpu.state === "lost") && swatch(LOST, "lost"),
    gpus.some((gpu) => gpu.state !== "lost" && gpu.ratio === null) && swatch(NO_READING, "unknown"),
    el(
      "span",
      {},
      "clock at 50%",
      el("i", { class: "scale", style: `background: linear-gradient(90deg, ${stops})` }),
      "100% of boost",
    ),
  ];
}

function describe(gpu) {
  const against = gpu.ratio === null ? "" : `, ${percent(gpu.ratio, 0)} of boost`;
  return [
    `Rank ${gpu.rank} on ${gpu.hostname}`,
    gpu.clock_mhz ? `${gpu.clock_mhz} MHz${against}` : "No clock reading",
    signalsOf(gpu),
    statusOf(gpu),
    gpu.uuid && gpu.uuid + (gpu.provisional ? " (not confirmed by CUDA)" : ""),
  ].filter(Boolean);
}

const statusOf = (gpu) => gpu.flag || (gpu.state === "ok" ? "" : gpu.state);

const signalsOf = (gpu) => gpu.signals.filter((text) => text !== UNKNOWN).join(" · ");

function hostTiles([hostname, gpus]) {
  const tile = (gpu) => {
    const colour = colourOf(gpu);
    const dark = 0.3 * colour[0] + 0.59 * colour[1] + 0.11 * colour[2] < 120;
    return el(
      "div",
      {
        class: gpu.flag ? "tile flagged" : "tile",
        style: `background: ${css(colour)}; color: ${dark ? "#fff" : "#0b1420"}`,
        title: describe(gpu).join("\n"),
      },
      el("small", {}, `rank ${gpu.rank}`, statusOf(gpu) && ` · ${statusOf(gpu)}`),
      el("b", {}, unit(gpu.clock_mhz, "MHz")),
      el("small", {}, signalsOf(gpu) || UNKNOWN),
    );
  };
  const attributes = { class: "host", style: `--gpus: ${Math.min(gpus.length, BLOCK)}` };
  return el("div", attributes, el("h3", {}, hostname), el("div", {}, gpus.map(tile)));
}

/** Each host is a block of cells, as large as fits. A ring marks a host with a flagged GPU. */
function drawMap(hosts) {
  const blocks = hosts.flatMap(([, gpus]) =>
    Array.from({ length: Math.ceil(gpus.length / BLOCK) }, (_, i) =>
      gpus.slice(i * BLOCK, (i + 1) * BLOCK),
    ),
  );
  const largest = blocks.reduce((most, block) => Math.max(most, block.length), 1);
  const across = largest > 4 ? 4 : Math.min(largest, 2);
  const down = Math.ceil(largest / across);
  const [width, edge] = [canvas.clientWidth, 4];
  let cell = 23,
    gap,
    blockWidth,
    blockHeight,
    columns,
    height;
  do {
    cell -= 1;
    gap = Math.ceil(cell / 3);
    [blockWidth, blockHeight] = [across * cell + gap, down * cell + gap];
    columns = Math.max(Math.floor((width - 2 * edge + gap) / blockWidth), 1);
    height = Math.ceil(blocks.length / columns) * blockHeight + 2 * edge;
  } while (height > MAP_HEIGHT && cell > 3);

  const density = Math.min(devicePixelRatio, 3);
  [canvas.width, canvas.height] = [width * density, height * density];
  canvas.style.height = `${height}px`;
  const pen = canvas.getContext("2d");
  pen.scale(density, density);
  const corner = (i) => [
    edge + (i % columns) * blockWidth,
    edge + Math.floor(i / columns) * blockHeight,
  ];
  const side = cell > 7 ? cell - 1 : cell;
  blocks.forEach((block, index) => {
    const [left, top] = corner(index);
    block.forEach((gpu, i) => {
      pen.fillStyle = css(colourOf(gpu));
      pen.fillRect(left + (i % across) * cell, top + Math.floor(i / across) * cell, side, side);
    });
  });
  [pen.lineWidth, pen.strokeStyle] = [2, getComputedStyle(canvas).color];
  blocks.forEach((block, index) => {
    const [left, top] = corner(index);
    if (block.some((gpu) => gpu.flag))
      pen.strokeRect(left - 2, top - 2, across * cell + 4, down * cell + 4);
  });

  gpuAt = (pointerX, pointerY) => {
    const [x, y] = [pointerX - edge, pointerY - edge];
    if (x < 0 || y < 0 || x >= columns * blockWidth) return null;
    const block = blocks[Math.floor(y / blockHeight) * columns + Math.floor(x / blockWidth)];
    const column = Math.min(Math.floor((x % blockWidth) / cell), across - 1);
    const row = Math.min(Math.floor((y % blockHeight) / cell), down - 1);
    return block?.[row * across + column];
  };
}

function slowestTable(gpus, signals, hasMap) {
  const most = hasMap ? SLOWEST_LISTED : SLOWEST_WITHOUT_MAP;
  const ranked = gpus
    .filter((gpu) => gpu.flag || gpu.clock_mhz)
    .sort((a, b) => !a.flag - !b.flag || a.ratio - b.ratio || a.clock_mhz - b.clock_mhz);
  const slowest = ranked.slice(0, most);
  const unlisted = ranked.slice(most).filter((gpu) => gpu.flag).length;
  const headings = {
    "Slowest GPUs": "name",
    Rank: "number",
    Clock: "number wide",
    "Of boost": "number",
    ...Object.fromEntries(signals.map((signal) => [signal.title, "number wide"])),
    Flag: "",
    UUID: "rest wide",
  };
  const row = (gpu) => ({
    cells: [
      el("span", { class: "marked", style: `--colour: ${css(colourOf(gpu))}` }, gpu.hostname),
      String(gpu.rank),
      unit(gpu.clock_mhz, "MHz"),
      percent(gpu.ratio, 0),
      ...gpu.signals,
      statusOf(gpu),
      gpu.uuid,
    ],
  });
  return [
    slowest.length > 0 && table(headings, slowest.map(row)),
    unlisted && note(`${whole(unlisted)} more flagged${hasMap ? ": the map rings their hosts" : ""}.`),
  ];
}
