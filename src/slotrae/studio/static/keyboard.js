// Keyboard shortcuts. Arrows, Space and Enter need the image to have focus; the rest are global.

import { isActionEnabled, runAction } from "./actions.js";
import { DragPreview, clampToImage } from "./drag-preview.js";
import { scaleBrush, setTool, settings } from "./settings.js";
import { clickPoint, getMode, startBox, startStroke } from "./tools.js";
import { clamp } from "./viewport.js";

const MOVE_STEP = 0.02; // as a fraction of the image's side, at 100%
const FINE_STEP = 0.004;
const PAN_STEP = 60; // CSS pixels
const ARROWS = { arrowleft: [-1, 0], arrowright: [1, 0], arrowup: [0, -1], arrowdown: [0, 1] };
const KEY_ACTIONS = {
  delete: "remove",
  backspace: "remove",
  "-": "smaller",
  "+": "larger",
  "=": "larger",
  b: "compare",
  s: "reseed",
  c: "next",
  z: "zoom-in",
  0: "fit",
};
const SHIFT_KEY_ACTIONS = { c: "previous", z: "zoom-out" };
const CONTROL_KEY_ACTIONS = { z: "undo", y: "redo", c: "copy", v: "paste" };
const TOOL_KEYS = { v: "select", a: "add", x: "subtract", r: "box", d: "brush", e: "eraser", h: "pan" };
const BRUSH_FACTORS = { "[": 0.8, "]": 1.25 };
const VIEW_TOGGLES = { t: "tinted", p: "parts" };

export function handleKeyDown(event, panel) {
  if (!panel?.state || document.querySelector(":popover-open")) return;
  const key = event.key.toLowerCase();
  if (key in BRUSH_FACTORS && !event.metaKey) scaleBrush(BRUSH_FACTORS[key]); // many layouts need Alt for brackets
  else if (event.altKey) return;
  else if (!(event.ctrlKey || event.metaKey ? handleControlKey : handlePlainKey)(key, event, panel)) return;
  event.preventDefault();
}

export function handleKeyUp(event) {
  if (event.key === " " || event.type === "blur") settings.isSpaceDown = false;
}

// Each of these handlers returns whether it handled the key.
function handleControlKey(key, { shiftKey, repeat }, panel) {
  const action = key === "z" && shiftKey ? "redo" : CONTROL_KEY_ACTIONS[key];
  if (!action || (action === "copy" && !isActionEnabled(action, panel))) return false; // the page may have text to copy
  if (!repeat) runAction(action, panel);
  return true;
}

function handlePlainKey(key, event, panel) {
  const action = (event.shiftKey && SHIFT_KEY_ACTIONS[key]) || KEY_ACTIONS[key];
  if (event.target.matches("select") && /^\d$/.test(key)) return false;
  if (action) {
    if (!event.repeat) runAction(action, panel);
  } else if (TOOL_KEYS[key]) setTool(TOOL_KEYS[key]);
  else if (VIEW_TOGGLES[key]) document.getElementById(VIEW_TOGGLES[key]).click();
  else if (key === "escape") handleEscape(panel);
  else return event.target === panel.stage && handleStageKey(key, event, panel);
  return true;
}

function handleEscape(panel) {
  const menu = panel.findElement("details");
  if (menu.open) {
    menu.open = false;
    menu.firstElementChild.focus();
  } else if (panel.gesture) panel.setGesture(null);
  else runAction("deselect", panel);
}

function handleStageKey(key, event, panel) {
  const arrow = ARROWS[key];
  if (!arrow && key !== " " && key !== "enter") return false;
  if (key === " ") settings.isSpaceDown = true;
  if (arrow && (settings.tool === "pan" || panel.isComparing))
    panel.viewport.panBy(-arrow[0] * PAN_STEP, -arrow[1] * PAN_STEP);
  else if (panel.isComparing || (!arrow && event.repeat) || panel.isPointerDown) return true;
  else if (settings.tool === "select") handleObjectKey(arrow, event, panel);
  else if (arrow) moveCursor(panel, arrow, event.shiftKey ? FINE_STEP : MOVE_STEP);
  else if (panel.gesture) panel.finishGesture();
  else if (panel.cursor) applyToolAtCursor(panel, event);
  return true;
}

// The Select tool steps through the scene's objects, and moves the selection.
function handleObjectKey(arrow, event, panel) {
  const isMoving = panel.gesture?.extent || (event.shiftKey && panel.mask?.extent);
  if (arrow && isMoving) moveSelection(panel, arrow);
  else if (arrow) hoverNextObject(panel, arrow[0] + arrow[1]);
  else if (panel.gesture) panel.finishGesture();
  else if (panel.hovered.length) {
    const unit = settings.selectsParts ? "part" : "object";
    clickPoint(panel, panel.labelMap.findInteriorPoint(panel.hovered), getMode(event), unit);
  }
}

function moveSelection(panel, [dx, dy]) {
  if (!(panel.gesture instanceof DragPreview)) panel.setGesture(new DragPreview(panel));
  const [{ point }, step] = [panel.gesture, MOVE_STEP / panel.viewport.zoom];
  panel.gesture.setPosition(panel, clampToImage({ x: point.x + dx * step, y: point.y + dy * step }));
}

function hoverNextObject(panel, direction) {
  const { objects } = panel;
  const index = objects.findIndex((slots) => slots.includes(panel.hovered[0]));
  const next = index < 0 ? Math.min(direction, 0) : (index + direction) % objects.length;
  panel.setHovered(objects.at(next) ?? []);
}

function moveCursor(panel, [dx, dy], step) {
  const { viewport } = panel;
  const { x, y } = panel.cursor ?? viewport.center;
  const point = { x: clamp(x + (dx * step) / viewport.zoom, 0, 1), y: clamp(y + (dy * step) / viewport.zoom, 0, 1) };
  panel.showCursor(point, true);
  viewport.revealPoint(point);
  panel.gesture?.move(point);
}

function applyToolAtCursor(panel, event) {
  if (settings.isPainting) panel.setGesture(startStroke(panel, panel.cursor, event));
  else if (settings.tool === "box") panel.setGesture(startBox(panel, panel.cursor, getMode(event)));
  else if (settings.tool !== "pan") clickPoint(panel, panel.cursor, getMode(event));
}
