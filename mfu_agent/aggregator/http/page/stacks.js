// The groups of stacks of a run whose steps have stopped.

import { byId, el, fill } from "./dom.js";

const FRAMES_OF_OTHERS = 6;

function lines(frames, most = Infinity) {
  const shown = frames.slice(0, most).map(({ file, line, function: name }) => `${file}:${line} in ${name}`);
  return [...shown, ...(frames.length > most ? [`and ${frames.length - most} more`] : [])].join("\n");
}

export function showStacks({ stacks = [] }) {
  byId("stacks").hidden = !stacks.length;
  const staged = stacks.some((group) => group.stage > 0);
  const row = (group) =>
    el(
      "div",
      { class: group.blamed ? "stack blamed" : "stack" },
      el("b", {}, group.title),
      el(
        "span",
        { class: "quiet" },
        staged && ` · stage ${group.stage}`,
        group.blamed ? " · blamed" : group.waiting && " · waiting",
      ),
      el("p", {}, group.place || `No stack: ${group.problem}`),
      group.frames.length && el("pre", {}, lines(group.frames, group.blamed ? Infinity : FRAMES_OF_OTHERS)),
      group.worker_frames.length && [
        el("p", {}, "A loader worker:"),
        el("pre", {}, lines(group.worker_frames)),
      ],
    );
  fill(byId("stack-groups"), stacks.map(row));
}
