// The actions on an image, shared by buttons and keys.

import { settings } from "./settings.js";

const SCALE_STEP = 1.25;
const ZOOM_STEP = 1.5;

let isClipboardFilled = false;

export function markClipboardFilled() {
  isClipboardFilled = true;
}

// While changes are pending, their result is unknown, so the server decides whether an action applies.
const whenPendingOr = (predicate) => (panel) => panel.hasPendingChanges || predicate(panel);
const hasSelection = (panel) => !panel.isComparing && (panel.hasPendingChanges || panel.mask !== null);
const isZoomed = (panel) => panel.viewport.zoom > 1;
const isAlwaysEnabled = () => true;

const createChangeAction = (isEnabled, change) => ({ isEnabled, run: (panel) => panel.submitChange(change) });
const createDownloadAction = (isEnabled, kind) => ({ isEnabled, run: (panel) => panel.downloadFile(kind) });
const createCycleAction = (offset) =>
  createChangeAction(
    whenPendingOr(({ state: { selection } }) => selection && (selection.candidate_count > 1 || !selection.refined)),
    { kind: "cycle", offset },
  );
const createPlacementAction = (isEnabled, change) => ({
  isEnabled,
  run: (panel) => panel.submitChange({ ...change, own_pixels: settings.usesOwnPixels }),
});
const createZoomAction = (isEnabled, factor) => ({
  isEnabled,
  run: (panel) => panel.viewport.zoomBy(factor, panel.cursor ?? undefined),
});

function copySelection(panel) {
  markClipboardFilled();
  panel.submitChange({ kind: "copy" });
}

function closePanel(panel) {
  const hasEdits = panel.state.changed || panel.state.undone || panel.hasPendingEdits;
  if (!hasEdits || confirm(`Close ${panel.name} and discard its edits?`)) panel.submitChange({ kind: "close" });
}

const ACTIONS = {
  remove: createChangeAction(hasSelection, { kind: "remove" }),
  deselect: createChangeAction(hasSelection, { kind: "deselect" }),
  next: createCycleAction(1),
  previous: createCycleAction(-1),
  smaller: createPlacementAction(hasSelection, { kind: "resize", factor: 1 / SCALE_STEP }),
  larger: createPlacementAction(hasSelection, { kind: "resize", factor: SCALE_STEP }),
  copy: { isEnabled: hasSelection, run: copySelection },
  paste: createPlacementAction(() => isClipboardFilled, { kind: "paste" }),
  undo: createChangeAction(
    whenPendingOr(({ state }) => state.undo),
    { kind: "undo" },
  ),
  redo: createChangeAction(
    whenPendingOr(({ state }) => state.redo),
    { kind: "redo" },
  ),
  reseed: createChangeAction(({ state, hasPendingEdits }) => state.edited || hasPendingEdits, { kind: "reseed" }),
  compare: { isEnabled: (panel) => panel.state.changed, run: (panel) => panel.setComparing(!panel.isComparing) },
  "zoom-in": createZoomAction(isAlwaysEnabled, ZOOM_STEP),
  "zoom-out": createZoomAction(isZoomed, 1 / ZOOM_STEP),
  fit: createZoomAction(isZoomed, 0),
  cutout: createDownloadAction(hasSelection, "cutout"),
  image: createDownloadAction(isAlwaysEnabled, "image"),
  masks: createDownloadAction(isAlwaysEnabled, "masks"),
  scene: createDownloadAction(isAlwaysEnabled, "scene"),
  close: { isEnabled: isAlwaysEnabled, run: closePanel },
};

export const isActionEnabled = (name, panel) => Boolean(panel?.state && ACTIONS[name].isEnabled(panel));

export function runAction(name, panel) {
  if (!isActionEnabled(name, panel)) return;
  if (!/zoom|fit/.test(name)) panel.setGesture(null);
  ACTIONS[name].run(panel);
}
