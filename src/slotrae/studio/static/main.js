// The page: it keeps the panels equal to the server's listing, and routes buttons and keys to the active one.

import { isActionEnabled, markClipboardFilled, runAction } from "./actions.js";
import * as api from "./api.js";
import { ImagePanel } from "./image-panel.js";
import { handleKeyDown, handleKeyUp } from "./keyboard.js";
import { showMessage } from "./messages.js";
import { addPointerListeners } from "./pointer.js";
import { settings } from "./settings.js";
import { getStatusText } from "./status.js";
import { pendingUploadCount, readDroppedFiles, uploadFiles } from "./uploads.js";

const VERSION_KEY = `version ${location.pathname}`; // so that a reload still shows the messages that it missed
const fileInput = document.getElementById("files");
const status = document.getElementById("status");
const panels = new Map();
let activePanel = null;
let listing = null;
let lastDisplay = Promise.resolve();
let isPolling = false;

const findPanelContaining = (element) => [...panels.values()].find((panel) => panel.element.contains(element));

function findPanelAt(event) {
  const panel = findPanelContaining(document.elementFromPoint(event.clientX, event.clientY));
  return panel?.state && panel.viewport.isOverImage(event) ? panel : null;
}

function setActivePanel(panel) {
  if (panel === activePanel) return;
  activePanel?.setGesture(null);
  activePanel?.element.classList.remove("active");
  activePanel = panel;
  activePanel?.element.classList.add("active");
  updateControls();
}

// `aria-disabled`, because a button that became `disabled` would drop the keyboard's focus.
function updateControls() {
  for (const panel of panels.values())
    for (const button of panel.element.querySelectorAll("[data-action]"))
      button.setAttribute("aria-disabled", !isActionEnabled(button.dataset.action, panel));
  const text = getStatusText(activePanel);
  if (status.textContent !== text) status.textContent = text;
}

function addPanel({ id, name }) {
  const panel = new ImagePanel(id, name);
  panels.set(id, panel);
  panel.addEventListener("change", updateControls);
  panel.addEventListener("response", refreshListing);
  for (const type of ["focusin", "pointerdown"])
    panel.element.addEventListener(type, () => setActivePanel(panel), true);
  panel
    .findElement("select")
    .addEventListener("change", ({ target }) => panel.submitChange({ kind: "split", slots: Number(target.value) || null }));
  addPointerListeners(panel, findPanelAt);
  document.getElementById("images").append(panel.element);
  if (!activePanel) setActivePanel(panel);
  return panel;
}

function removePanel(panel) {
  const hadFocus = panel.element.contains(document.activeElement);
  panels.delete(panel.id);
  panel.dispose();
  if (panel === activePanel) setActivePanel([...panels.values()].at(-1) ?? null);
  if (hadFocus) (activePanel?.stage ?? document.querySelector("[data-choose]")).focus();
}

async function displayListing(next) {
  if (listing && next.version <= listing.version) return;
  const displayedVersion = getDisplayedVersion();
  listing = next;
  sessionStorage.setItem(VERSION_KEY, next.version);
  for (const [version, text] of next.messages) if (version > displayedVersion) showMessage(text);
  if (next.clipboard) markClipboardFilled();
  const entries = next.images.map((entry) => [panels.get(entry.id) ?? addPanel(entry), entry]);
  for (const panel of panels.values()) if (!next.images.some(({ id }) => id === panel.id)) removePanel(panel);
  document.body.classList.remove("loading");
  const results = await Promise.allSettled(entries.map(([panel, entry]) => panel.displayEntry(entry)));
  // While the server is busy, a later change may have dropped the step; the next listing replaces it.
  const failure = results.find(({ reason }) => reason);
  if (failure && !next.busy) showMessage(`${failure.reason.message}; reload the page`);
}

const getDisplayedVersion = () => listing?.version ?? Number(sessionStorage.getItem(VERSION_KEY) ?? -1);

async function fetchAndDisplayListing(wait) {
  const next = await api.fetchListing(getDisplayedVersion(), wait);
  await (lastDisplay = lastDisplay.then(() => displayListing(next)));
  return next;
}

async function pollWhileBusy() {
  if (isPolling) return;
  isPolling = true;
  try {
    while (listing.busy) await fetchAndDisplayListing(true);
  } finally {
    isPolling = false;
  }
}

const reportError = (error) => showMessage(error.message);

async function refreshListing() {
  await fetchAndDisplayListing(false).then(() => void pollWhileBusy().catch(reportError), reportError);
}

async function getListing() {
  return listing ?? fetchAndDisplayListing(false);
}

function openFiles(files) {
  uploadFiles(files, getListing, async (id, index) => {
    await refreshListing();
    if (index === 0) panels.get(id)?.stage.focus();
  });
}

function applySettings() {
  document.body.dataset.tool = settings.tool;
  document.body.style.setProperty("--brush-size", `${2 * settings.brushRadius}px`);
  updateControls();
}

document.addEventListener("click", ({ target }) => {
  const button = target.closest("[data-action]");
  for (const menu of document.querySelectorAll("details[open]")) {
    if (button && menu.contains(button)) menu.firstElementChild.focus();
    if (button || !menu.contains(target)) menu.open = false;
  }
  if (button) runAction(button.dataset.action, findPanelContaining(button));
  if (target.closest("[data-choose]")) fileInput.click();
});
document.addEventListener("keydown", (event) => handleKeyDown(event, activePanel));
for (const type of ["keyup", "blur"]) addEventListener(type, handleKeyUp);

document.getElementById("tools").addEventListener("input", ({ target }) => {
  for (const panel of target.name === "tool" ? panels.values() : []) {
    panel.setGesture(null);
    if (settings.tool === "select" || !panel.cursor) panel.showCursor(null);
  }
  applySettings();
});
for (const toggle of document.querySelectorAll("#view [aria-pressed]")) {
  toggle.addEventListener("click", () => {
    toggle.ariaPressed = toggle.ariaPressed !== "true";
    for (const panel of panels.values()) panel.updateView();
  });
}

fileInput.addEventListener("change", () => {
  openFiles([...fileInput.files]);
  fileInput.value = ""; // so that the same file can be chosen again
});
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    event.preventDefault(); // the browser would leave the page to show the file
    document.body.classList.toggle("dropping", type === "dragover");
    if (type === "drop") openFiles(readDroppedFiles(event.dataTransfer, getListing));
  });
}

addEventListener("beforeunload", (event) => {
  if (pendingUploadCount || [...panels.values()].some((panel) => panel.hasUnsentChanges)) event.preventDefault();
});
// Another window may have changed the images.
addEventListener("focus", refreshListing);
document.addEventListener("visibilitychange", () => document.hidden || refreshListing());
// The footer grows with its messages, and focus must not end up under it.
new ResizeObserver(([{ target }]) => {
  document.body.style.setProperty("--footer-height", `${target.offsetHeight}px`);
}).observe(document.querySelector("footer"));

applySettings();
refreshListing();
