// The selection tools, shared by the pointer and the keyboard. Points are fractions of the image.
// A gesture has `move(point)`, `finish()` and `cancel()`.

import { settings } from "./settings.js";
import { clamp } from "./viewport.js";

const MAX_STROKE_POINTS = 4096; // the server's limit
const MIN_STROKE_STEP = 2; // CSS pixels

// Whether a click or a box replaces the selection, adds to it or subtracts from it.
export function getMode({ shiftKey, altKey }) {
  if (altKey || settings.tool === "subtract") return "subtract";
  return shiftKey || settings.tool === "add" ? "add" : "replace";
}

export function clickPoint(panel, point, mode, unit = settings.selectsParts ? "part" : "prompt") {
  const pixel = panel.toPixels(point).map((value, axis) => clamp(value, 0, panel.state.size[axis] - 0.5));
  const marker = panel.createMarker(pixel, mode !== "subtract");
  // As in a list, Shift-click deselects what is already selected.
  const isToggle = mode === "add" && settings.tool !== "add" && panel.isOverSelection(point);
  if (isToggle && unit === "prompt") panel.submitChange({ kind: "deselect", point: pixel }, marker);
  else panel.submitChange({ kind: "click", point: pixel, mode: isToggle ? "subtract" : mode, unit }, marker);
}

export function startBox(panel, start, mode) {
  const shape = panel.createShape("path", `prompt-box ${mode}`);
  let box = [0, 0, 0, 0];
  return {
    move(point) {
      const [first, second] = [start, point].map(({ x, y }) => panel.toPixels({ x: clamp(x, 0, 1), y: clamp(y, 0, 1) }));
      box = [Math.min, Math.max].flatMap((choose) => [0, 1].map((axis) => choose(first[axis], second[axis])));
      shape.setAttribute("d", `M${box[0]} ${box[1]}H${box[2]}V${box[3]}H${box[0]}z`);
    },
    finish() {
      if (box[2] - box[0] >= 1 && box[3] - box[1] >= 1) panel.submitChange({ kind: "box", box, mode }, shape);
      else shape.remove();
    },
    cancel: () => shape.remove(),
  };
}

// Alt swaps the brush and the eraser.
export function startStroke(panel, start, { altKey }) {
  const mode = (settings.tool === "eraser") === altKey ? "add" : "subtract";
  const scale = panel.state.size[0] / panel.viewport.imageRect.width; // image pixels per CSS pixel
  const radius = settings.brushRadius * scale;
  const shape = panel.createShape("polyline", `stroke ${mode}`, { "stroke-width": 2 * radius });
  const toRoundedPixels = (point) => panel.toPixels(point).map((value) => Math.round(10 * value) / 10);
  let points = [toRoundedPixels(start)];
  const drawStroke = () => shape.setAttribute("points", [points[0], ...points].join(" "));
  drawStroke();
  return {
    move(point) {
      const [[x, y], [lastX, lastY]] = [toRoundedPixels(point), points.at(-1)];
      if (Math.hypot(x - lastX, y - lastY) < MIN_STROKE_STEP * scale) return;
      if (points.length === MAX_STROKE_POINTS) points = points.filter((_, index) => index % 2 === 0);
      points.push([x, y]);
      drawStroke();
    },
    finish: () => panel.submitChange({ kind: "stroke", points, radius, mode }, shape),
    cancel: () => shape.remove(),
  };
}
