"use strict";

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
let current = null;
let lastIteration = 0;

// All text goes in through `append`, so that it stays text.
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}
const make = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const shape = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const inFolder = (folder, view) =>
  data.pictures.filter((picture) => picture.folder === folder && (!view || picture.view === view));

function nearest(pictures, iteration) {
  const distance = (picture) => Math.abs(picture.iteration - iteration);
  return pictures.reduce((best, picture) => (distance(picture) < distance(best) ? picture : best));
}

function show(picture) {
  current = picture;
  const siblings = inFolder(picture.folder, picture.view);
  if (siblings.length > 1) lastIteration = picture.iteration;
  byId("picture").innerHTML = picture.svg;
  byId("picture").firstChild.setAttribute("preserveAspectRatio", "xMinYMin");
  byId("folder").value = picture.folder;
  byId("stepper").hidden = siblings.length < 2;
  byId("slider").max = siblings.length - 1;
  byId("slider").value = siblings.indexOf(picture);
  byId("iteration").value = picture.iteration ?? "";
  showViews();
  showTimeline();
  const line = picture.lines.find(([, , faulty]) => faulty) ?? picture.lines[0];
  const file = line?.[0] ?? Object.keys(data.sources)[0];
  if (file) showSource(file, line?.[1]);
}

function showViews() {
  const views = new Set(inFolder(current.folder).map((picture) => picture.view));
  const buttons = [...views].map((view) => {
    const button = make("button", { "aria-pressed": view === current.view }, view);
    button.onclick = () => show(nearest(inFolder(current.folder, view), lastIteration));
    return button;
  });
  byId("views").replaceChildren(...buttons);
}

function showSource(file, chosen, marked = false) {
  const drawn = new Map();
  for (const [name, number, faulty] of current?.lines ?? []) {
    if (name === file) drawn.set(number, faulty ? "faulty" : "drawn");
  }
  const rows = data.sources[file] ?? [];
  const lines = rows.map(([first, last, text]) => text === null
    ? make("li", { class: "left-out" }, first === last ? `line ${first} left out` : `lines ${first}–${last} left out`)
    : make("li", { class: drawn.get(first) ?? "", "data-line": first }, text));
  byId("file").textContent = file;
  byId("source").replaceChildren(...lines);
  const line = lines[rows.findIndex(([first, last]) => first <= chosen && chosen <= last)];
  if (!line) return;
  line.classList.toggle("chosen", marked);
  byId("source").scrollTop = line.offsetTop - byId("source").clientHeight / 3;
}

function showTimeline() {
  const series = data.timelines[current.loop] ?? [];
  const holder = byId("timeline");
  holder.hidden = series.length === 0;
  if (holder.hidden) return;
  const [left, top, bottom, zero] = [52, 22, 66, 76];
  const pitch = (holder.clientWidth - 32 - left) / series[0].trips;
  const norms = series.flatMap((one) => one.points.map(([, norm]) => norm));
  const logs = norms.filter((norm) => norm > 0).map(Math.log10);
  const low = logs.length ? Math.floor(Math.min(...logs)) : 0;
  const high = Math.max(low + 1, Math.ceil(Math.max(...logs)));
  const x = (iteration) => left + pitch * (iteration + 0.5);
  const y = (norm) => (norm ? bottom - ((bottom - top) * (Math.log10(norm) - low)) / (high - low) : zero);

  const chart = shape("svg", { role: "img", "aria-label": "timeline" });
  if (current.iteration !== null) {
    const width = Math.max(Math.min(pitch, 40), 3);
    chart.append(shape("rect", { class: "here", x: x(current.iteration) - width / 2, y: 1, width, height: 80 }));
  }
  for (const [level, log] of [[top, high], [bottom, low]]) {
    chart.append(shape("path", { d: `M${left} ${level}h${pitch * series[0].trips}`, stroke: "var(--rule)" }));
    chart.append(shape("text", { x: 0, y: level + 4 }, Math.abs(log) < 3 ? `${10 ** log}` : `1e${log}`));
  }
  for (const iteration of [0, series[0].trips - 1]) {
    chart.append(shape("text", { x: x(iteration), y: 94, "text-anchor": iteration ? "end" : "start" }, `${iteration}`));
  }
  const names = series.map((one, index) => {
    const color = `var(--series-${index % 4})`;
    const dashes = ["none", "6 3", "2 3", "8 3 2 3"][index % 4];
    let [path, pen] = ["", "M"];
    for (const [iteration, norm] of one.points) {
      const isFault = typeof norm === "string";
      const tip = shape("title", {}, `${one.name} at ${iteration}: ${isFault ? norm : norm.toPrecision(3)}`);
      chart.append(isFault
        ? shape("text", { class: "fault", x: x(iteration), y: 14 }, "✗", tip)
        : shape("circle", { cx: x(iteration), cy: y(norm), r: pitch > 8 ? 3 : 1, fill: color }, tip));
      if (!isFault) path += `${pen}${x(iteration)} ${y(norm)}`;
      pen = isFault ? "M" : "L";
    }
    chart.append(shape("path", { d: path, fill: "none", stroke: color, "stroke-width": 1.6, "stroke-dasharray": dashes }));
    return make("span", { style: `color: ${color}` }, `${["——", "– –", "···", "–·–"][index % 4]} ${one.name}`);
  });
  chart.onclick = (event) => {
    const backwards = inFolder(current.folder, "backward");
    const iteration = (event.clientX - chart.getBoundingClientRect().left - left) / pitch - 0.5;
    if (backwards.length) show(nearest(backwards, iteration));
  };
  holder.replaceChildren("By iteration, on a log scale:", ...names, chart);
}

function goToFinding(finding) {
  if (finding.picture !== null) show(data.pictures[finding.picture]);
  if (finding.site) showSource(...finding.site, true);
}

function listFindings() {
  const items = data.findings.map((finding) => {
    const button = make("button", {}, "show");
    button.hidden = finding.picture === null && !finding.site;
    button.onclick = () => goToFinding(finding);
    const lesser = [finding.place, ...finding.evidence.map((row) => row.join(": "))];
    return make("div", { class: `finding ${finding.severity}` },
      button,
      make("b", {}, `${finding.severity}: ${finding.kind}`),
      make("p", {}, finding.message),
      ...lesser.map((text) => make("div", { class: "lesser" }, text)),
      make("p", {}, finding.remedy));
  });
  byId("findings").append(...(items.length ? items : ["None."]));
  byId("notes").append(...data.notes.map((note) => make("li", {}, note)));
}

function start() {
  byId("summary").textContent = data.summary;
  listFindings();
  if (data.pictures.length === 0) return;
  const folders = new Set(data.pictures.map((picture) => picture.folder));
  byId("folder").append(...[...folders].map((folder) => make("option", {}, folder)));
  const open = (folder) => show(inFolder(folder, "backward")[0] ?? inFolder(folder)[0]);
  const slide = (place) => show(inFolder(current.folder, current.view)[place] ?? current);
  const fit = () => byId("picture").classList.toggle("fitted", byId("fit").checked);
  byId("folder").onchange = (event) => open(event.target.value);
  byId("slider").oninput = (event) => slide(event.target.valueAsNumber);
  byId("fit").onchange = fit;
  byId("picture").onclick = (event) => {
    const card = event.target.closest('[class*="line-"]');
    const line = card && current.lines.find(([, number]) => card.classList.contains(`line-${number}`));
    if (line) showSource(line[0], line[1], true);
  };
  document.onkeydown = (event) => {
    const move = { "[": -1, "]": 1 }[event.key];
    if (move) slide(byId("slider").valueAsNumber + move);
  };
  window.onresize = showTimeline;
  fit();
  const inLoop = (picture) => picture.view === "backward" && picture.iteration !== null;
  open((data.pictures.find(inLoop) ?? data.pictures[0]).folder);
  if (data.findings.length && data.findings[0].picture !== null) goToFinding(data.findings[0]);
}

start();
