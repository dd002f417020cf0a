const KEYS = "1234567890qwertyuiop";
const COLOURS = "#1f5fa8 #b02a30 #2b7a2b #6a3d9a #b35c00 #0a7f86 #b5308a #6b4226 #767600 #14213d #d0443e #4c7fd0".split(" ");
const STORE = "dino-labels-" + data.id;
const NO_TAG = "none";
const earlier = new Map(data.earlier.map((row) => [row.path, row]));

// All the pages that save one table share this, so an old page never saves without a newer one's labels.
// A step has `changes` to rows, the time when it was `saved`, and perhaps the names of a `renamed` class.
let work = { steps: [], undone: [], classes: [], isSaved: true };
let rows = new Map();
let classes = [];
const cards = [];
const selected = new Set();
let current = 0;

// The classes or tags in a label. A typed number is neither.
function partsOf(label) {
  if (!label || data.entry === "typed") return [];
  return data.entry === "toggles" ? label.split("|").filter((name) => name !== NO_TAG) : [label];
}

function joined(names) {
  return [...new Set(names)].join("|") || NO_TAG;
}

function colour(label) {
  return COLOURS[Math.max(classes.indexOf(partsOf(label)[0]), 0) % COLOURS.length];
}

function guessOf(card) {
  return data.entry === "typed" ? card.guess : joined(partsOf(card.guess).map(nameNow));
}

// A step that was saved before this page's table was read is in that table, where it may have been corrected.
function isLive(step) {
  return !step.saved || step.saved > data.since;
}

function nameNow(name) {
  return work.steps.filter(isLive).reduce((now, { renamed }) => (renamed?.from === now ? renamed.to : now), name);
}

function isLeftOut(card) {
  const choice = rows.get(card.path)?.leave_out;
  return choice ? choice === "yes" : card.isLeftOut;
}

// A double click is one click, or it would label the next image too.
function onSingleClick(button, action) {
  button.onclick = (event) => event.detail < 2 && action();
  return button;
}

function classButtons(name, at, count) {
  const key = at < KEYS.length ? [element("kbd", "", KEYS[at].toUpperCase()), " "] : [];
  const button = element("button", "give", ...key, name, " ", element("small", "", count));
  button.style.setProperty("--colour", colour(name));
  const isNeeded = count || data.classes.map(nameNow).includes(name);
  const tool = element("button", "tool", isNeeded ? "✎" : "×");
  tool.title = isNeeded ? "Rename this class" : "Remove this class";
  const remove = () => {
    work.classes = classes.filter((each) => each !== name);
    changed();
  };
  return element(
    "span",
    "pair",
    onSingleClick(button, () => label(name)),
    onSingleClick(tool, isNeeded ? () => rename(name) : remove),
  );
}

function render() {
  rows = new Map(earlier);
  for (const change of work.steps.filter(isLive).flatMap((step) => step.changes)) {
    rows.set(change.path, { ...rows.get(change.path), ...change });
  }
  const counts = new Map();
  for (const name of [...rows.values()].flatMap((row) => partsOf(row.label))) counts.set(name, (counts.get(name) ?? 0) + 1);
  classes = [...new Set([...work.classes, ...data.classes.map(nameNow), ...counts.keys()])];
  $("classes").replaceChildren(...classes.map((name, at) => classButtons(name, at, counts.get(name) ?? 0)));
  cards.forEach((card, at) => {
    const label = rows.get(card.path)?.label;
    const states = { labelled: label, out: isLeftOut(card), selected: selected.has(at), current: at === current };
    card.figure.className = Object.keys(states).filter((name) => states[name]).join(" ");
    card.figure.style.setProperty("--colour", colour(label));
    const text = label || (card.guess ? guessOf(card) + "?" : card.own);
    card.figure.querySelector(".class").textContent = isLeftOut(card) ? "left out" : (text ?? "");
  });
  const shown = [...new Set(cards.map((card) => card.path))];
  $("status").textContent = [
    `${shown.filter((path) => rows.get(path)?.label).length} of ${shown.length} labelled`,
    selected.size && `${selected.size} selected`,
    !work.isSaved && (remembers ? "not saved yet" : "not saved, and this browser will not remember it"),
  ].filter(Boolean).join(" · ");
  $("undo").disabled = !work.steps.some(isLive);
  $("redo").disabled = !work.undone.length;
  if (!$("enlarged").hidden) {
    const large = cards[current].figure.cloneNode(true);
    large.querySelector(".name").textContent = cards[current].path;
    $("enlarged").style.setProperty("--header", document.querySelector("header").offsetHeight + "px");
    $("enlarged").replaceChildren(large);
  }
}

function changed() {
  withStorage(() => localStorage.setItem(STORE, JSON.stringify(work)));
  render();
}

function moveTo(at) {
  current = Math.max(0, Math.min(cards.length - 1, at));
  cards[current]?.figure.scrollIntoView({ block: "nearest" });
}

function apply(step) {
  const { from, to } = step.renamed ?? {};
  work.classes = [...new Set(classes.map((name) => (name === from ? to : name)))];
  work.steps.push(step);
  work.isSaved = false;
}

// Only what can be seen is changed: the enlarged image, or else the selection, or else the outlined image.
function chosen() {
  return selected.size && $("enlarged").hidden ? [...selected] : cards.length ? [current] : [];
}

function give(cellsOf, movesOn = true) {
  const places = chosen();
  const changes = places.flatMap((at) => {
    const { path, split, group } = earlier.get(cards[at].path) ?? cards[at];
    const cells = cellsOf(cards[at]);
    return cells ? [{ path, split, group, ...cells }] : [];
  });
  if (changes.length) {
    apply({ changes });
    work.undone = [];
  }
  if (movesOn) moveTo(Math.max(...places) + 1);
  if (movesOn && $("enlarged").hidden) selected.clear();
  changed();
}

// A label takes back a drop, since it would count for nothing otherwise.
function setLabel(labelOf, movesOn) {
  give((card) => ({ label: labelOf(card), ...(isLeftOut(card) && { leave_out: "no" }) }), movesOn);
}

// A tag changes what a card shows, which is its guess until a person labels it. The image may need more.
function label(name) {
  if (data.entry !== "toggles") return setLabel(() => name);
  const shown = (card) => partsOf(rows.get(card.path)?.label || (card.guess && guessOf(card)));
  const isOnAll = chosen().every((at) => shown(cards[at]).includes(name));
  setLabel((card) => joined(isOnAll ? shown(card).filter((each) => each !== name) : [...shown(card), name]), false);
}

function known(typed) {
  return classes.find((name) => name.toLowerCase() === typed.toLowerCase());
}

function rename(from) {
  const typed = prompt("The new name of this class, for all its images", from)?.trim();
  if (!typed || typed === from) return;
  const to = known(typed) === from ? typed : (known(typed) ?? typed);
  const changes = [...rows.values()]
    .filter((row) => partsOf(row.label).includes(from))
    .map((row) => ({ ...row, label: joined(partsOf(row.label).map((name) => (name === from ? to : name))) }));
  apply({ changes, renamed: { from, to, before: classes } });
  work.undone = [];
  changed();
}

function showStep(step) {
  const at = cards.findIndex((card) => card.path === step.changes[0]?.path);
  if (at >= 0) moveTo(at);
  changed();
}

function undo() {
  const at = work.steps.findLastIndex(isLive);
  if (at < 0) return;
  const [step] = work.steps.splice(at, 1);
  work.undone.push({ ...step, saved: undefined });
  work.classes = step.renamed?.before ?? work.classes;
  work.isSaved = false;
  showStep(step);
}

function redo() {
  const step = work.undone.pop();
  if (!step) return;
  apply(step);
  showStep(step);
}

function toggle(at) {
  if (!selected.delete(at)) selected.add(at);
}

function enlarge(isOpen) {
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
  // A row stays even if its label was taken back, so that each download has all the rows of the one before.
  const blank = (work.savedPaths ?? []).filter((path) => !rows.has(path) && work.savedAt > data.since);
  const place = (row) => (row.label ? classes.indexOf(partsOf(row.label)[0]) : classes.length);
  const sorted = [...rows.values(), ...blank.map((path) => ({ path }))].sort((one, other) => place(one) - place(other));
  const columns = ["path", "label", ...["split", "group", "leave_out"].filter((name) => sorted.some((row) => row[name]))];
  const lines = [columns, ...sorted.map((row) => columns.map((name) => cell(row[name] ?? "")))];
  const text = "\ufeff" + lines.map((cells) => cells.join(",") + "\r\n").join(""); // Excel needs the mark
  Object.assign(work, { savedAt: Date.now(), isSaved: true });
  work.savedPaths = sorted.map((row) => row.path).filter((path) => !earlier.has(path));
  for (const step of work.steps) step.saved ??= work.savedAt;
  download(data.table, text, "text/csv");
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
  const all = element("button", "", section.cards.some((card) => card.isOriginal) ? "Select the copies" : "Select all");
  all.onclick = () => {
    section.cards.forEach((card, at) => card.isOriginal || selected.add(first + at));
    render();
  };
  const heading = section.title ? [element("h2", "", section.title, all)] : [];
  $("sections").append(element("section", "", ...heading, element("div", "cards", ...figures)));
}

const actions = {
  drop: () => give(() => ({ leave_out: "yes" })),
  keep: () => give(() => ({ leave_out: "no" })),
  // Never over a person's label, or on an image that was left out.
  accept: () => give((card) => card.guess && !rows.get(card.path)?.label && !isLeftOut(card) && { label: guessOf(card) }),
  clear: () => give((card) => rows.get(card.path)?.label && { label: "" }),
  untagged: () => data.entry === "toggles" && setLabel(() => NO_TAG),
  undo,
  redo,
  save,
};
for (const [id, action] of Object.entries(actions)) {
  if (action === undo || action === redo) $(id).onclick = action;
  else onSingleClick($(id), action);
}
$("accept").hidden = !cards.some((card) => card.guess);
$("enlarged").onclick = () => enlarge(false);
$("size").oninput = () => document.documentElement.style.setProperty("--side", $("size").value + "px");
$("size").onpointerup = () => setTimeout(() => $("size").blur());
// The box keeps the focus, or the next name would run as shortcuts.
$("add").onsubmit = (event) => {
  event.preventDefault();
  const typed = $("name").value.trim();
  if (!typed) return $("name").blur();
  if (data.entry === "typed") {
    $("name").setCustomValidity(Number.isFinite(Number(typed.replace(",", "."))) ? "" : "Type a number, such as 12.5.");
    if (!$("name").reportValidity()) return;
    $("name").value = "";
    return label(typed.replace(",", "."));
  }
  const name = known(typed) ?? typed;
  work.classes = classes = [...new Set([...classes, name])];
  $("name").value = "";
  if (selected.size) label(name);
  else changed();
};

$("name").oninput = () => $("name").setCustomValidity("");

const keys = {
  n: actions.untagged,
  j: actions.drop,
  k: actions.keep,
  a: actions.accept,
  delete: actions.clear,
  backspace: actions.clear,
  arrowleft: () => moveTo(current - 1),
  arrowright: () => moveTo(current + 1),
  arrowup: () => moveTo(nearestInRow(-1)),
  arrowdown: () => moveTo(nearestInRow(1)),
  " ": () => $("enlarged").hidden && toggle(current),
  enter: () => enlarge($("enlarged").hidden),
  escape: () => ($("enlarged").hidden ? selected.clear() : enlarge(false)),
};
function actionFor(event, key) {
  if (key === "z") return event.shiftKey ? redo : undo;
  if (event.ctrlKey || event.metaKey) return { y: redo, s: save }[key];
  const name = key.length === 1 && classes[KEYS.indexOf(key)];
  return name ? () => label(name) : keys[key];
}

function onKey(event) {
  const key = event.key.toLowerCase();
  if (event.target === $("name")) return void (key === "escape" && $("name").blur());
  if (data.entry === "typed" && /^[-.\d]$/.test(key) && !event.ctrlKey && !event.metaKey) return $("name").focus();
  const isArrow = key.startsWith("arrow");
  const isForTheControl = event.target === $("size") ? isArrow : event.target.matches("button") && ["enter", " "].includes(key);
  const action = actionFor(event, key);
  if (!action || !cards.length || event.altKey || isForTheControl) return;
  event.preventDefault();
  if (event.repeat && !isArrow) return; // a key that is held down would label image after image
  action();
  render();
}
window.onbeforeunload = (event) => void (!remembers && !work.isSaved && event.preventDefault());

function restore() {
  withStorage(() => (work = JSON.parse(localStorage.getItem(STORE)) ?? work));
  render();
}

begin(restore, onKey);
