// The status line, which says what the current tool and selection allow.

import { settings } from "./settings.js";

const TOOL_HINTS = {
  select: "Click an object, or drag a box around it.",
  add: "Click what the selection should include.",
  subtract: "Click what the selection should exclude.",
  box: "Drag a box around an object.",
  brush: "Paint to add to the selection.",
  eraser: "Paint to subtract from the selection.",
  pan: "Drag to pan. Scroll or pinch to zoom.",
};

export function getStatusText(panel) {
  if (!panel?.state) return "";
  const { objects, hovered, gesture, state } = panel;
  if (panel.isComparing) return "This is the original image.";
  if (gesture && !panel.isPointerDown) return "Enter confirms. Esc cancels.";
  const index = objects.findIndex((slots) => slots.includes(hovered[0]));
  if (index >= 0) return `${settings.selectsParts ? "Part" : "Object"} ${index + 1} of ${objects.length}.`;
  if (state.selection?.refined === false) return "Refining the outline…";
  if (!state.selection || settings.tool !== "select") return TOOL_HINTS[settings.tool];
  const { candidate_index: candidateIndex, candidate_count: candidateCount } = state.selection;
  const prefix = candidateCount > 1 ? `Outline ${candidateIndex + 1} of ${candidateCount}.` : "Selected.";
  return `${prefix} Shift adds, Alt subtracts.`;
}
