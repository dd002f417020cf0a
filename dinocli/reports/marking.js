const KEYS = "1234567890";
const COLOURS = "#ff2020 #00d860 #b030ff #ffc800 #00b4ff #ff40b0 #80e000 #4050ff #ff8020 #00e0d0".split(" ");
const STORE = "dino-marks-" + data.id;
const NO_CLASSES = ["Region*", "ignore"];
const DRAG = 4; // pixels on the screen, under which a drag is a click
const keyOf = (image) => JSON.stringify([image.path, image.box]);

// All the pages that save one file share this, so an old page never saves without a newer one's marks.
// An edit is an image with its `marks`, whether it `isUsed`, and the time when it was `saved`.
let work = { edits: {}, classes: [] };
const history = { undo: [], redo: [] };
const tools = [...document.querySelectorAll("[data-key]")];
const earlier = new Map(data.earlier.map((image) => [keyOf(image), { ...image, marks: image.marks ?? [], isUsed: !!image.marks }]));
const kindSoFar = [...data.fields, ...earlier.values()].flatMap((image) => image.marks)[0]?.kind;
let tool = kindSoFar ?? data.tool;
let current = 0;
let chosenClass;
let selected = -1;
let view; // left, top, width and height, in the file's pixels
let drag;

// An edit that was saved before this page's file was read is in that file, where it may have been corrected.
function images() {
  const live = Object.entries(work.edits).filter(([, edit]) => !edit.saved || edit.saved > data.since);
  return new Map([...earlier, ...live]);
}

function stateOf(at) {
  const { picture, figure, ...image } = data.fields[at];
  return images().get(keyOf(image)) ?? { ...image, isUsed: false };
}

function classNames() {
  const used = [...images().values(), ...data.fields].flatMap((image) => image.marks.map((mark) => mark.label));
  const names = [...new Set([...data.classes, ...work.classes, ...used])].filter((name) => !NO_CLASSES.includes(name));
  return names.length ? names : ["object"];
}

function labelNow() {
  return classNames().includes(chosenClass) ? chosenClass : classNames()[0];
}

function pixelsOnScreen() {
  return $("canvas").getScreenCTM().a;
}

function shapeOf(mark, names) {
  const tag = { point: "circle", stroke: "polyline" }[mark.kind] ?? "polygon";
  const shape = document.createElementNS($("canvas").namespaceURI, tag);
  const [[x, y], [right, bottom] = [x, y]] = mark.points;
  const points = { box: [x, y, right, y, right, bottom, x, bottom], stroke: [x, y, ...mark.points.flat()] }[mark.kind];
  const attributes = tag === "circle" ? { cx: x, cy: y, r: 5 / pixelsOnScreen() } : { points: points ?? mark.points };
  for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
  shape.style.setProperty("--colour", COLOURS[names.indexOf(mark.label) % COLOURS.length] ?? "#888");
  shape.style.setProperty("--width", mark.width + "px");
  return shape;
}

function area({ points }) {
  const [width, height] = [0, 1].map((axis) => points.map((point) => point[axis])).map((all) => Math.max(...all) - Math.min(...all));
  return width * height;
}

// Small marks lie on top, so that each can be clicked.
function draw(marks = stateOf(current).marks) {
  $("canvas").setAttribute("viewBox", view.join(" "));
  const names = classNames();
  const shapes = marks.map((mark, at) => {
    const shape = shapeOf(mark, names);
    shape.dataset.at = at;
    shape.classList.toggle("selected", at === selected);
    return [mark.kind === "stroke" ? Number.MAX_VALUE : area(mark), shape];
  });
  $("marks").replaceChildren(...shapes.sort(([one], [other]) => other - one).map(([, shape]) => shape));
}

function classButton(name, at) {
  const count = stateOf(current).marks.filter((mark) => mark.label === name).length;
  const key = at < KEYS.length ? [element("kbd", "", KEYS[at]), " "] : [];
  const button = element("button", "give", ...key, name, " ", element("small", "", count));
  button.style.setProperty("--colour", COLOURS[at % COLOURS.length]);
  button.ariaPressed = name === labelNow();
  button.onclick = () => chooseClass(name);
  return button;
}

function isSaved() {
  return Object.values(work.edits).every((edit) => edit.saved);
}

function render() {
  $("classes").replaceChildren(...classNames().map(classButton));
  for (const button of tools) button.ariaPressed = button.id === tool;
  $("canvas").setAttribute("class", tool);
  $("brush").hidden = tool !== "stroke";
  $("used").ariaPressed = stateOf(current).isUsed;
  $("hide").ariaPressed = $("marks").hasAttribute("hidden");
  data.fields.forEach(({ figure }, at) => {
    const { marks, isUsed } = stateOf(at);
    figure.className = [isUsed && "labelled", at === current && "current"].filter(Boolean).join(" ");
    figure.querySelector(".class").textContent = isUsed ? `✓ ${marks.length}` : marks.length ? `${marks.length}?` : "";
  });
  const used = data.fields.filter((_, at) => stateOf(at).isUsed).length;
  const unsaved = remembers ? "not saved yet" : "not saved, and this browser will not remember it";
  const others = [...images().values()].filter((image) => image.isUsed).length - used;
  $("status").textContent = [`${used} of ${data.fields.length} used`, others && `${others} more from before`, !isSaved() && unsaved].filter(Boolean).join(" · ");
  $("undo").disabled = !history.undo.length;
  $("redo").disabled = !history.redo.length;
  draw();
}

function changed() {
  withStorage(() => localStorage.setItem(STORE, JSON.stringify(work)));
  render();
}

function store(state) {
  work.edits[keyOf(state)] = { ...state, saved: undefined };
  changed();
}

// Any change to an image's marks makes it an example.
function edit(changes) {
  const before = stateOf(current);
  history.undo.push([current, before]);
  history.redo = [];
  store({ ...before, isUsed: true, ...changes });
}

function travel(from, to) {
  if (!from.length) return;
  const [at, state] = from.pop();
  to.push([at, stateOf(at)]);
  if (at !== current) show(at);
  selected = -1;
  store(state);
}

function erase(at) {
  selected = -1;
  if (at >= 0) edit({ marks: stateOf(current).marks.toSpliced(at, 1) });
}

function chooseClass(name) {
  chosenClass = name;
  const { marks } = stateOf(current);
  if (marks[selected]) edit({ marks: marks.with(selected, { ...marks[selected], label: name }) });
  selected = -1;
  render();
}

function fit() {
  const [left, top, right, bottom] = data.fields[current].box;
  const margin = 0.02 * Math.max(right - left, bottom - top); // so that a mark on the edge can be clicked
  view = [left - margin, top - margin, right - left + 2 * margin, bottom - top + 2 * margin];
  render();
}

function show(at) {
  current = Math.max(0, Math.min(data.fields.length - 1, at));
  const { picture, figure, box: [x, y, right, bottom] } = data.fields[current];
  const attributes = { href: picture, x, y, width: right - x, height: bottom - y };
  for (const [name, value] of Object.entries(attributes)) $("picture").setAttribute(name, value);
  figure.scrollIntoView({ block: "nearest" });
  selected = -1;
  drag = undefined;
  fit();
}

function zoom(factor, [x, y] = [view[0] + view[2] / 2, view[1] + view[3] / 2]) {
  const [left, , right] = data.fields[current].box;
  const share = Math.min(Math.max(view[2] / factor, 16), right - left) / view[2];
  view = [x + (view[0] - x) * share, y + (view[1] - y) * share, view[2] * share, view[3] * share];
  if (view[2] > right - left - 0.01) fit();
  else draw();
}

function placeOf(event) {
  const { x, y } = new DOMPoint(event.clientX, event.clientY).matrixTransform($("canvas").getScreenCTM().inverse());
  return [x, y];
}

function inside(point) {
  const { box } = data.fields[current];
  return point.map((value, axis) => Math.round(100 * Math.min(Math.max(value, box[axis]), box[axis + 2])) / 100);
}

// A box that is taken by a corner is resized, and any other mark is moved.
function moved(mark, from, to) {
  const isNear = (value, axis) => Math.abs(value - from[axis]) * pixelsOnScreen() < 2 * DRAG;
  const nearer = [0, 1].map((axis) => mark.points.findIndex((point) => isNear(point[axis], axis)));
  const isCorner = mark.kind === "box" && !nearer.includes(-1);
  const shifted = (point, at) => point.map((value, axis) => (isCorner && nearer[axis] !== at ? value : value + to[axis] - from[axis]));
  return { ...mark, points: mark.points.map(shifted).map(inside) };
}

// The image's marks as the drag so far would leave them.
function marksAfter({ tool, path, at, isFar }) {
  const { marks } = stateOf(current);
  const ends = [path[0], path.at(-1)];
  if (tool === "move") return marks.with(at, moved(marks[at], ...ends));
  const points = ({ point: [ends[1]], box: ends }[tool] ?? path).map(inside);
  const mark = { label: labelNow(), kind: tool, points };
  if (tool === "stroke") mark.width = Math.round((100 * $("width").value) / pixelsOnScreen()) / 100;
  // A click is a point with the tools for boxes and outlines too.
  return [...marks, tool === "stroke" || (isFar && area(mark)) ? mark : { ...mark, kind: "point", points: [points[0]] }];
}

$("canvas").onpointerdown = (event) => {
  $("name").blur();
  const at = Number(event.target.dataset.at ?? -1);
  const start = placeOf(event);
  const isOff = inside(start).some((value, axis) => Math.abs(value - start[axis]) > 0.01);
  const pans = event.button > 0 || tool === "erase" || (tool === "move" ? at < 0 : isOff);
  drag = { tool: pans ? "pan" : tool, erases: event.button === 2 || tool === "erase", path: [start], at, origin: event };
  selected = drag.tool === "move" ? at : -1;
  if (!pans) $("marks").removeAttribute("hidden");
  $("canvas").setPointerCapture(event.pointerId);
};

$("canvas").onpointermove = (event) => {
  if (!drag) return;
  drag.isFar ||= Math.hypot(event.clientX - drag.origin.clientX, event.clientY - drag.origin.clientY) > DRAG;
  if (!drag.isFar) return;
  const place = placeOf(event);
  if (drag.tool === "pan") for (const axis of [0, 1]) view[axis] += drag.path[0][axis] - place[axis];
  else drag.path.push(place);
  draw(drag.tool === "pan" ? undefined : marksAfter(drag));
};

$("canvas").onpointerup = () => {
  const ended = drag;
  drag = undefined;
  if (!ended) return;
  if (ended.tool === "pan" && ended.erases && !ended.isFar) erase(ended.at);
  else if (ended.tool !== "pan" && (ended.tool !== "move" || ended.isFar)) edit({ marks: marksAfter(ended) });
  render();
};

$("canvas").onpointercancel = () => (drag = undefined);
$("canvas").oncontextmenu = (event) => event.preventDefault();
$("canvas").onwheel = (event) => {
  event.preventDefault();
  zoom(Math.exp(-Math.max(-100, Math.min(100, event.deltaY * (event.deltaMode ? 30 : 1))) / 400), placeOf(event));
};

// An image that is no longer used stays in the file without its marks, so each download lists all of the one before.
function save() {
  const listed = [...images().values()].map(({ path, size, box, marks, isUsed }) => ({ path, size, box, marks: isUsed ? marks : null }));
  for (const each of Object.values(work.edits)) each.saved ??= Date.now();
  download(data.file, JSON.stringify({ dino_marks: data.version, images: listed }), "application/json");
  changed();
}

data.fields.forEach((field, at) => {
  const picture = Object.assign(new Image(), { src: field.picture, alt: field.path, draggable: false });
  const caption = element("figcaption", "", element("div", "class"), element("div", "name", field.path.split("/").pop()));
  field.figure = Object.assign(element("figure", "", picture, caption), { title: field.path, onclick: () => show(at) });
  $("fields").append(field.figure);
});

const actions = {
  undo: () => travel(history.undo, history.redo),
  redo: () => travel(history.redo, history.undo),
  used: () => edit({ isUsed: !stateOf(current).isUsed }),
  hide: () => $("marks").toggleAttribute("hidden"),
  closer: () => zoom(1.5),
  fit,
  save,
};
for (const { id } of tools) {
  actions[id] = () => {
    tool = id;
    selected = -1;
  };
}
for (const [id, action] of Object.entries(actions)) {
  $(id).onclick = () => {
    action();
    render();
  };
}
$("width").onpointerup = () => setTimeout(() => $("width").blur());
$("add").onsubmit = (event) => {
  event.preventDefault();
  const typed = $("name").value.trim();
  if (!typed) return $("name").blur();
  const name = classNames().find((each) => each.toLowerCase() === typed.toLowerCase()) ?? typed;
  work.classes = [...new Set([...work.classes, name])];
  $("name").value = "";
  chooseClass(name);
  changed();
};

const keys = {
  ...Object.fromEntries(tools.map((button) => [button.dataset.key, actions[button.id]])),
  a: actions.used,
  h: actions.hide,
  f: fit,
  "+": actions.closer,
  "=": actions.closer,
  "-": () => zoom(1 / 1.5),
  delete: () => erase(selected),
  backspace: () => erase(selected),
  escape: () => (selected = -1),
  arrowleft: () => show(current - 1),
  arrowup: () => show(current - 1),
  arrowright: () => show(current + 1),
  arrowdown: () => show(current + 1),
};
function actionFor(event, key) {
  if (key === "z") return event.shiftKey ? actions.redo : actions.undo;
  if (event.ctrlKey || event.metaKey) return { y: actions.redo, s: save }[key];
  const name = key.length === 1 && classNames()[KEYS.indexOf(key)];
  return name ? () => chooseClass(name) : keys[key];
}

function onKey(event) {
  const key = event.key.toLowerCase();
  if (event.target === $("name")) return void (key === "escape" && $("name").blur());
  const action = actionFor(event, key);
  if (!action || event.altKey || drag || event.target === $("width")) return;
  event.preventDefault();
  action();
  render();
}
window.onbeforeunload = (event) => void (!remembers && !isSaved() && event.preventDefault());
window.onresize = () => view && draw();

begin(() => {
  withStorage(() => (work = JSON.parse(localStorage.getItem(STORE)) ?? work));
  if (view) render();
  else show(0);
}, onKey);
