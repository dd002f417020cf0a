"use strict";
// What the pages for labelling and for marking share.
const data = JSON.parse(document.getElementById("data").textContent);
const $ = (id) => document.getElementById(id);
let remembers = true;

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

function download(name, text, type) {
  const link = element("a", "");
  link.href = URL.createObjectURL(new Blob([text], { type }));
  link.download = name;
  link.click();
}

function begin(restore, onKey) {
  const start = () => {
    restore();
    window.onstorage = restore; // the page is open twice
    document.onkeydown = onKey;
    document.body.inert = false;
  };
  // If a local file uses localStorage before Chromium has registered the page, it gets an empty one that is
  // never saved. Any answer from the browser shows that it has.
  Promise.resolve(navigator.locks?.query()).then(start, start);
}

// A clicked button would keep the focus, and take Enter and Space for itself.
document.onmousedown = (event) => {
  if (!event.target.closest("button")) return;
  event.preventDefault();
  if (!event.target.closest("form")) $("name").blur();
};
