// One image on the page: it displays the state that the server lists, and the requests that are pending.

import * as api from "./api.js";
import { LabelMap } from "./label-map.js";
import { RequestQueue } from "./request-queue.js";
import { SelectionMask } from "./selection-mask.js";
import { settings } from "./settings.js";
import { Viewport } from "./viewport.js";

const SLOT_COUNTS = [2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 16, 24, 32];
const HOVERED = { fill: [255, 220, 140, 48], edge: [255, 200, 87, 255] };
const EDIT_LABELS = {
  remove: "Removing",
  move: "Moving",
  resize: "Resizing",
  add: "Adding",
  paste: "Adding",
  reseed: "Rendering",
  split: "Finding objects",
};
const PROGRESS_LABELS = { ...EDIT_LABELS, download: "Preparing", close: "Closing" };

async function loadImage(className, src) {
  const image = Object.assign(new Image(), { className, src, alt: "", draggable: false });
  await image.decode();
  return image;
}

// Emits "change" whenever its enabled actions may have changed, and "response" after each request.
export class ImagePanel extends EventTarget {
  state = null; // as the server last listed it; null until the image is encoded
  mask = null; // the selection
  objects = []; // the slots of each object, from left to right
  hovered = [];
  cursor = null; // the position of the keyboard's cursor, while it is shown
  gesture = null; // the box, stroke or drag in progress
  isPointerDown = false;
  isComparing = false;
  #requests;
  #listed = { revision: 0, pending: [] };
  #placeholders = []; // {element, revision}: previews that stay until that revision is displayed

  constructor(id, name) {
    super();
    Object.assign(this, { id, name });
    this.element = document.getElementById("panel").content.firstElementChild.cloneNode(true);
    this.stage = this.findElement(".stage");
    this.viewport = new Viewport(this.stage);
    Object.assign(this.findElement("h2"), { textContent: name, title: name });
    this.element.setAttribute("aria-label", name);
    this.stage.setAttribute("aria-label", `Objects in ${name}`);
    this.stage.addEventListener("viewchange", () => this.#updateStatus());
    this.#requests = new RequestQueue(id);
    this.#requests.addEventListener("change", () => this.#updateStatus());
    this.#requests.addEventListener("response", () => {
      this.#updateStatus();
      this.dispatchEvent(new Event("response"));
    });
    this.#updateStatus();
  }

  get revision() {
    return this.#requests.revision;
  }

  get hasUnsentChanges() {
    return this.#requests.unacknowledged.some(({ kind }) => kind !== "download");
  }

  get hasPendingChanges() {
    return this.#displayedRevision < this.revision;
  }

  // An acknowledged change that is not listed yet may be an edit.
  get hasPendingEdits() {
    const isUnlisted = this.#listed.revision + this.#requests.unacknowledged.length < this.revision;
    return isUnlisted || this.#pendingKinds.some((kind) => kind in EDIT_LABELS);
  }

  get #displayedRevision() {
    return this.#listed.revision - this.#listed.pending.length;
  }

  get #pendingKinds() {
    return [...this.#listed.pending, ...this.#requests.unacknowledged.map(({ kind }) => kind)];
  }

  findElement(selector) {
    return this.element.querySelector(selector);
  }

  dispose() {
    this.setGesture(null);
    for (const { element } of [this, ...this.#placeholders]) element.remove();
  }

  submitChange(change, placeholder) {
    this.setComparing(false);
    this.#requests.submitChange(change);
    if (placeholder) this.#placeholders.push({ element: placeholder, revision: this.revision });
  }

  downloadFile(kind) {
    this.setComparing(false);
    this.#requests.downloadFile(kind);
  }

  // Display an entry of the server's listing. The preview, labels and selection are swapped together.
  async displayEntry({ state, revision, pending }) {
    const isNewStep = state && state.step !== this.state?.step;
    if (isNewStep) await this.#loadStep(state);
    const isNewSelection = isNewStep || JSON.stringify(state?.selection) !== JSON.stringify(this.state?.selection);
    [this.state, this.#listed] = [state, { revision, pending }];
    this.#requests.setListedRevision(revision);
    if (isNewStep) {
      if (this.gesture?.extent) this.setGesture(null); // it drags the previous step's pixels
      this.setComparing(false);
      this.updateView();
    }
    if (state && isNewSelection) this.#drawSelection();
    if (state && !this.hasPendingChanges) this.#updateSlotCountMenu();
    this.#updateStatus();
  }

  toPixels({ x, y }) {
    return [x * this.state.size[0], y * this.state.size[1]];
  }

  // False while changes are pending, since the server's selection may no longer be the displayed one.
  isOverSelection(point) {
    return !this.hasPendingChanges && Boolean(this.mask?.containsPoint(point));
  }

  // Cancel the gesture in progress, and replace it.
  setGesture(gesture) {
    this.gesture?.cancel();
    this.gesture = gesture;
    this.#updateStatus();
  }

  finishGesture() {
    const { gesture } = this;
    this.gesture = null;
    gesture?.finish();
    this.#updateStatus();
  }

  // Append an SVG element, in pixels of the image, to the overlay.
  createShape(tag, className, attributes = {}) {
    const shape = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries({ class: className, ...attributes })) shape.setAttribute(name, value);
    return this.findElement(".prompts").appendChild(shape);
  }

  createMarker([x, y], isPositive) {
    return this.createShape("path", `marker ${isPositive ? "add" : "subtract"}`, { d: `M${x} ${y}h0` });
  }

  // Show the brush's outline or a crosshair at `point`; null hides it.
  showCursor(point, isKeyboard = false) {
    this.cursor = isKeyboard ? point : null;
    const element = this.findElement(".cursor");
    element.hidden = !point;
    if (point) Object.assign(element.style, { left: `${100 * point.x}%`, top: `${100 * point.y}%` });
  }

  setHovered(slots) {
    if (String(slots) === String(this.hovered)) return;
    this.hovered = slots;
    this.#drawHighlights();
  }

  setComparing(on) {
    this.isComparing = on;
    this.element.classList.toggle("comparing", on);
    this.findElement("[data-action=compare]").setAttribute("aria-pressed", on);
    this.dispatchEvent(new Event("change"));
  }

  updateView() {
    if (!this.state) return;
    const groups = settings.selectsParts ? this.state.objects.flat().map((slot) => [slot]) : this.state.objects;
    const getCenterX = (slots) => this.labelMap.getCenterX(slots);
    this.objects = groups
      .filter((slots) => this.labelMap.hasAnySlot(slots))
      .sort((a, b) => getCenterX(a) - getCenterX(b));
    this.hovered = [];
    this.#drawHighlights();
  }

  async #loadStep(state) {
    const [labels, ...images] = await Promise.all([
      api.fetchLabels(state),
      loadImage("after", api.getPreviewUrl(state)),
      ...(this.state ? [] : [loadImage("before", api.getOriginalUrl(this.id))]),
    ]);
    for (const image of images) this.findElement(`.${image.className}`).replaceWith(image);
    this.labelMap = new LabelMap(labels, state.label_map_size);
    this.element.dataset.step = state.step;
    this.stage.style.setProperty("--aspect", state.size[0] / state.size[1]);
    this.findElement(".prompts").setAttribute("viewBox", `0 0 ${state.size.join(" ")}`);
    this.findElement(".size").textContent = state.size.join(" × ");
  }

  #drawSelection() {
    const { selection } = this.state;
    const mask = (this.mask = selection ? new SelectionMask(selection) : null);
    if (mask) this.findElement(".selection").setAttribute("viewBox", `0 0 ${mask.width} ${mask.height}`);
    this.findElement(".fill").setAttribute("d", mask?.fillPath ?? "");
    this.findElement(".outline").setAttribute("d", mask?.outlinePath ?? "");
    for (const marker of this.element.querySelectorAll(".marker.applied")) marker.remove();
    for (const [name, isPositive] of Object.entries({ points: true, negative_points: false }))
      for (const [x, y] of selection?.[name] ?? []) this.createMarker([x + 0.5, y + 0.5], isPositive).classList.add("applied");
    const box = this.findElement(".box");
    box.hidden = !mask?.extent;
    if (mask?.extent) {
      const { top, right, bottom, left } = mask.extent;
      box.style.inset = [top, 1 - right, 1 - bottom, left].map((side) => `${100 * side}%`).join(" ");
    }
    this.element.dataset.selection = selection ? (selection.refined ? "refined" : "fast") : "none";
  }

  #drawHighlights() {
    const styles = [];
    for (const slots of settings.isTinted ? this.objects : []) {
      const color = this.state.colors[slots[0]];
      const style = { fill: [...color, 84], edge: [...color, 255] };
      for (const slot of slots) styles[slot] = style;
    }
    for (const slot of this.hovered) styles[slot] = HOVERED;
    const thickness = Math.max(1, Math.round((2 * this.labelMap.width) / (this.viewport.imageRect.width || Infinity)));
    this.labelMap.drawSlots(this.findElement("canvas"), styles, thickness);
    this.dispatchEvent(new Event("change"));
  }

  #updateStatus() {
    // A placeholder beyond `revision` belongs to a request that was rejected.
    const isPending = ({ revision }) => revision > this.#displayedRevision && revision <= this.revision;
    for (const placeholder of this.#placeholders) if (!isPending(placeholder)) placeholder.element.remove();
    this.#placeholders = this.#placeholders.filter(isPending);
    const kinds = this.#pendingKinds;
    const isBusy = !this.state || this.hasPendingChanges || kinds.length > 0 || this.state.selection?.refined === false;
    this.element.setAttribute("aria-busy", isBusy);
    const label = this.state ? PROGRESS_LABELS[kinds.find((kind) => kind in PROGRESS_LABELS)] : "Finding objects";
    this.findElement(".progress").hidden = !label;
    this.findElement(".progress span").textContent = label ? `${label}…` : "";
    this.findElement("[data-action=fit]").textContent = `${Math.round(100 * this.viewport.zoom)}%`;
    this.dispatchEvent(new Event("change"));
  }

  #updateSlotCountMenu() {
    const { slots, encoded_slot_count: encodedSlotCount } = this.state;
    const counts = [...new Set([...SLOT_COUNTS, slots ?? SLOT_COUNTS[0]])].sort((a, b) => a - b);
    const menu = this.findElement("select");
    const auto = new Option(slots ? "Auto" : `Auto: ${encodedSlotCount}`, "");
    // Replacing the options would close the menu while the user is choosing.
    if (menu.options[0]?.text !== auto.text || menu.length !== counts.length + 1)
      menu.replaceChildren(auto, ...counts.map((count) => new Option(count)));
    menu.value = slots ?? "";
  }
}
