// In place of app.js, in the file that `mfu-agent report --html` writes: shows the record in it.

import { byId, fill } from "./dom.js";
import { asRun } from "./records.js";
import { showRun } from "./run.js";

const run = asRun(JSON.parse(byId("record").textContent));
const draw = () => showRun(run);

document.title = `${run.run} · mfu-agent`;
fill(byId("version"), run.written_by);
byId("run").hidden = false;
addEventListener("resize", draw);
addEventListener("themechange", draw);
draw();
