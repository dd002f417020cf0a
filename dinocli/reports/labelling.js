"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const $ = (id) => document.getElementById(id);
const KEYS = "1234567890qwertyuiop";
const COLOURS = "#1f5fa8 #b02a30 #2b7a2b #6a3d9a #b35c00 #0a7f86 #b5308a #6b4226 #767600 #14213d #d0443e #4c7fd0".split(" ");
const STORE = "dino-labels-" + data.id;
const earlier = new Map(data.earlier.map((row) => [row.path, row]));

// Each step is a list of [path, label]. The labels are the earlier ones with every step replayed, so undo drops a step.
let work = { steps: [], added: [], saved: "[]" };
let remembers = true;
let labels = new Map();
let classes = [];
const cards = [];
const selected = new Set();
let current = 0;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children); // a string becomes text, never markup
  return made;
}

function withStorage(action) {
  try {
    action();
  } catch {
    remembers = false; // some browsers give local files no storage
  }
}

function colour(name) {
  return name === data.junk ? "#666" : COLOURS[classes.indexOf(name) % COLOURS.length];
}

function render() {
  labels = new Map([...data.earlier.map((row) => [row.path, row.label]), ...work.steps.flat()]);
  const used = [...labels.values()].filter((label) => label && label !== data.junk); // undo can bring one back
  classes = [...new Set([...data.classes, ...work.added, ...used])];
  const counts = new Map();
  for (const label of labels.values()) counts.set(label, (counts.get(label) ?? 0) + 1);
  $("classes").replaceChildren(
    ...classes.flatMap((name, at) => {
      const key = at < KEYS.length ? [element("kbd", "", KEYS[at].toUpperCase()), " "] : [];
      const button = element("button", "", ...key, name, " ", element("small", "", counts.get(name) ?? 0));
      button.style.setProperty("--colour", colour(name));
      button.onclick = () => give(() => name);
      if (counts.get(name) || !work.added.includes(name)) return [button];
      const remove = Object.assign(element("button", "", "×"), { title: "Remove this class" });
      remove.onclick = () => {
        work.added = work.added.filter((each) => each !== name);
        changed();
      };
      return [button, remove];
    }),
  );
  $("junk").querySelector("small").textContent = counts.get(data.junk) ?? "";
  cards.forEach((card, at) => {
    const label = labels.get(card.path);
    const states = { labelled: label, junk: label === data.junk, selected: selected.has(at), current: at === current };
    card.figure.className = Object.keys(states).filter((name) => states[name]).join(" ");
    card.figure.style.setProperty("--colour", colour(label));
    card.figure.querySelector(".class").textContent = label || (card.guess ? card.guess + "?" : "");
  });
  const shown = [...new Set(cards.map((card) => card.path))];
  $("status").textContent = [
    `${shown.filter((path) => labels.get(path)).length} of ${shown.length} labelled`,
    selected.size && `${selected.size} selected`,
    isUnsaved() && (remembers ? "not saved yet" : "not saved, and this browser will not remember it"),
  ].filter(Boolean).join(" · ");
  $("undo").disabled = !work.steps.length;
  if (!$("enlarged").hidden) {
    const large = cards[current].figure.cloneNode(true);
    large.querySelector(".name").textContent = cards[current].path;
    $("enlarged").style.setProperty("--header", document.querySelector("header").offsetHeight + "px");
    $("enlarged").replaceChildren(large);
  }
}

function isUnsaved() {
  return JSON.stringify(work.steps) !== work.saved;
}

function changed() {
  withStorage(() => localStorage.setItem(STORE, JSON.stringify(work)));
  render();
}

function moveTo(at) {
  current = Math.max(0, Math.min(cards.length - 1, at));
  cards[current]?.figure.scrollIntoView({ block: "nearest" });
}

function give(labelOf) {
  const places = selected.size ? [...selected] : cards.length ? [current] : [];
  const step = places.map((at) => [cards[at].path, labelOf(cards[at])]).filter(([, label]) => label !== null);
  if (step.length) work.steps.push(step);
  moveTo(Math.max(...places) + 1);
  selected.clear();
  changed();
}

function undo() {
  const step = work.steps.pop();
  if (step) moveTo(cards.findIndex((card) => card.path === step[0][0]));
  changed();
}

function toggle(at) {
  if (!selected.delete(at)) selected.add(at);
}

function enlarge(isOpen) {
  selected.clear(); // or a key would label images that cannot be seen
  $("enlarged").hidden = !isOpen || !cards.length;
  render();
}

function nearestInRow(direction) {
  const from = cards[current].figure.getBoundingClientRect();
  const distances = cards.map((card) => {
    const box = card.figure.getBoundingClientRect();
    const ahead = direction * (box.top - from.top);
    return ahead > 1 ? 1e4 * ahead + Math.abs(box.left - from.left) : Infinity;
  });
  const least = Math.min(...distances);
  return least < Infinity ? distances.indexOf(least) : current;
}

// The apostrophe keeps a spreadsheet from running text as a formula, and dino takes it off again.
function cell(text) {
  const guarded = /^'*[=+\-@\t\r]/.test(text) && !/^[-+]?[0-9.]+$/.test(text) ? "'" + text : text;
  return /[",;|\t\r\n]/.test(guarded) ? `"${guarded.replaceAll('"', '""')}"` : guarded;
}

function save() {
  const known = new Map([...cards.map((card) => [card.path, card]), ...earlier]);
  const rows = [...labels]
    .filter(([path, label]) => label || earlier.has(path))
    .map(([path, label]) => ({ ...known.get(path), label }));
  const columns = ["path", "label", ...["split", "group"].filter((name) => rows.some((row) => row[name]))];
  const lines = [columns, ...rows.map((row) => columns.map((name) => cell(row[name] ?? "")))];
  const text = "\ufeff" + lines.map((cells) => cells.join(",") + "\r\n").join(""); // Excel needs the mark
  const link = element("a", "");
  link.href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
  link.download = data.table;
  link.click();
  work.saved = JSON.stringify(work.steps);
  changed();
}

function addCard(card) {
  const at = cards.length;
  const pictures = card.pictures.map((place) =>
    Object.assign(new Image(), { src: data.pictures[place], alt: card.path, decoding: "async", draggable: false }),
  );
  const lines = { class: "", note: card.note, name: card.path.split(/[\\/]/).pop() };
  const caption = element("figcaption", "", ...Object.entries(lines).map(([kind, text]) => element("div", kind, text)));
  const figure = element("figure", "", ...pictures, caption);
  figure.title = card.path;
  figure.style.setProperty("--across", pictures.length);
  figure.onclick = (event) => {
    if (event.shiftKey) for (let each = Math.min(at, current); each <= Math.max(at, current); each++) selected.add(each);
    else toggle(at);
    current = at;
    render();
  };
  figure.ondblclick = () => enlarge(true);
  cards.push({ ...card, figure });
  return figure;
}

for (const section of data.sections) {
  const first = cards.length;
  const figures = section.cards.map(addCard);
  const all = element("button", "", "Select all");
  all.onclick = () => {
    figures.forEach((_, at) => selected.add(first + at));
    render();
  };
  const heading = section.title ? [element("h2", "", section.title, all)] : [];
  $("sections").append(element("section", "", ...heading, element("div", "cards", ...figures)));
}

const actions = {
  junk: () => give(() => data.junk),
  accept: () => give((card) => (labels.get(card.path) ? null : card.guess)), // never over a person's label
  clear: () => give(() => ""),
  undo,
  save,
};
for (const [id, action] of Object.entries(actions)) $(id).onclick = action;
$("accept").hidden = !cards.some((card) => card.guess);
$("enlarged").onclick = () => enlarge(false);
$("size").oninput = () => document.documentElement.style.setProperty("--side", $("size").value + "px");
$("size").onchange = () => $("size").blur();
$("add").onsubmit = (event) => {
  event.preventDefault();
  const typed = $("name").value.trim();
  if (!typed) return;
  const known = [...classes, data.junk].find((name) => name.toLowerCase() === typed.toLowerCase());
  if (!known) work.added.push(typed);
  $("name").value = "";
  $("name").blur();
  if (selected.size) give(() => known ?? typed);
  else changed();
};

const keys = {
  j: actions.junk,
  a: actions.accept,
  z: undo,
  delete: actions.clear,
  backspace: actions.clear,
  arrowleft: () => moveTo(current - 1),
  arrowright: () => moveTo(current + 1),
  arrowup: () => moveTo(nearestInRow(-1)),
  arrowdown: () => moveTo(nearestInRow(1)),
  " ": () => $("enlarged").hidden && toggle(current),
  enter: () => enlarge($("enlarged").hidden),
  escape: () => enlarge(false),
};
function onKey(event) {
  const key = event.key.toLowerCase();
  const name = key.length === 1 && classes[KEYS.indexOf(key)];
  const isPressingButton = event.target.matches("button") && ["enter", " "].includes(key);
  const action = event.ctrlKey || event.metaKey ? { z: undo, s: save }[key] : name ? () => give(() => name) : keys[key];
  if (!action || !cards.length || event.altKey || event.target.matches("input") || isPressingButton) return;
  event.preventDefault();
  action();
  render();
}
// A clicked button would keep the focus, and take Enter and Space for itself.
document.onmousedown = (event) => event.target.closest("button") && event.preventDefault();
window.onbeforeunload = (event) => void (!remembers && isUnsaved() && event.preventDefault());

function restore() {
  withStorage(() => (work = JSON.parse(localStorage.getItem(STORE)) ?? work));
  render();
}

function start() {
  restore();
  window.onstorage = restore; // the page is open twice
  document.onkeydown = onKey;
  document.body.inert = false;
}

// If a local file uses localStorage before Chromium has registered the page, it gets an empty one that is
// never saved. Any answer from the browser shows that it has.
Promise.resolve(navigator.locks?.query()).then(start, start);
