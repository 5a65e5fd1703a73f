// Clicking, dragging, zooming and panning, by mouse, pen or finger.

import { runAction } from "./actions.js";
import { DragPreview, clampToImage } from "./drag-preview.js";
import { settings } from "./settings.js";
import { clickPoint, getMode, startBox, startStroke } from "./tools.js";
import { clamp } from "./viewport.js";

const DRAG_THRESHOLDS = { mouse: 5, pen: 8, touch: 12 }; // CSS pixels of movement that turn a click into a drag
const WHEEL_PIXELS_PER_DOUBLING = 300;
const MIDDLE_BUTTON = 1;

// `findPanelAt` returns the panel whose image is under a pointer event.
export function addPointerListeners(panel, findPanelAt) {
  const { stage, viewport } = panel;
  let stopTracking = null;

  stage.addEventListener("pointermove", (event) => {
    if (!panel.state || panel.isComparing || event.pointerType === "touch") return;
    const point = viewport.toImagePoint(event);
    panel.showCursor(settings.isPainting ? point : null);
    if (event.buttons) return;
    const slot = settings.selectsParts && !settings.isPainting ? panel.labelMap.getSlotAt(point) : -1;
    panel.setHovered(slot < 0 ? [] : [slot]);
    stage.classList.toggle("over-selection", chooseDrag(panel, event) === "move");
  });
  stage.addEventListener("pointerleave", () => {
    if (!panel.state) return;
    panel.setHovered([]);
    panel.showCursor(null);
  });

  stage.addEventListener("pointerdown", (event) => {
    if (!panel.state || !event.isPrimary || event.button > MIDDLE_BUTTON) return;
    if (event.button === MIDDLE_BUTTON) event.preventDefault(); // the browser's autoscroll
    else stage.focus({ preventScroll: true });
    stopTracking = trackPointer(panel, event, findPanelAt);
  });

  // A finger scrolls the page unless the tool needs the drag. `touch-action` cannot depend on the position.
  let previousTouches = [];
  const readTouches = ({ touches }) => [...touches].filter(({ target }) => stage.contains(target)).slice(0, 2);
  const handleTouchStart = (event) => {
    if (!panel.state) return;
    previousTouches = readTouches(event);
    const [{ clientX, clientY, target }, secondTouch] = previousTouches;
    if (secondTouch) stopTracking?.();
    const isHandled = secondTouch || chooseDrag(panel, { clientX, clientY, target, pointerType: "touch" });
    if (isHandled && event.cancelable) event.preventDefault();
  };
  const handleTouchMove = (event) => {
    const touches = readTouches(event);
    if (touches.length === 2 && previousTouches.length === 2) applyPinch(viewport, previousTouches, touches);
    previousTouches = touches;
  };
  stage.addEventListener("touchstart", handleTouchStart, { passive: false });
  stage.addEventListener("touchmove", handleTouchMove, { passive: true });

  stage.addEventListener("wheel", (event) => handleWheel(panel, event), { passive: false });
}

// A trackpad's pinch arrives as a wheel event with `ctrlKey`. The plain wheel scrolls the page if it needs scrolling.
function handleWheel({ state, viewport }, event) {
  const isPageScrollable = document.documentElement.scrollHeight > innerHeight;
  if (!state || !(event.ctrlKey || event.metaKey || viewport.zoom > 1 || !isPageScrollable)) return;
  event.preventDefault();
  const pixels = event.deltaY * (event.deltaMode ? 30 : 1) * (event.ctrlKey ? 4 : 1);
  viewport.zoomBy(2 ** (-clamp(pixels, -150, 150) / WHEEL_PIXELS_PER_DOUBLING), viewport.toImagePoint(event));
}

function applyPinch(viewport, previousTouches, touches) {
  const [before, after] = [previousTouches, touches].map(([first, second]) => ({
    clientX: (first.clientX + second.clientX) / 2,
    clientY: (first.clientY + second.clientY) / 2,
    distance: Math.max(1, Math.hypot(first.clientX - second.clientX, first.clientY - second.clientY)),
  }));
  viewport.zoomBy(after.distance / before.distance, viewport.toImagePoint(before));
  viewport.panBy(after.clientX - before.clientX, after.clientY - before.clientY);
}

// What a drag from this event does; null if it scrolls the page.
function chooseDrag(panel, event) {
  const { tool, isSpaceDown, isPainting } = settings;
  const { viewport } = panel;
  if (tool === "pan" || isSpaceDown || event.button === MIDDLE_BUTTON) return "pan";
  if (!panel.isComparing) {
    if (isPainting) return "stroke";
    if (tool === "box") return "box";
    if (getMode(event) === "replace" && !panel.hasPendingChanges && panel.mask?.extent) {
      if (event.target.matches(".handle")) return "resize";
      if (panel.isOverSelection(viewport.toImagePoint(event))) return "move";
    }
    if (event.pointerType !== "touch") return "box";
  }
  return viewport.zoom > 1 ? "pan" : null;
}

// Returns a function that cancels the click or the drag.
function trackPointer(panel, downEvent, findPanelAt) {
  const { stage, viewport } = panel;
  const [drag, start] = [chooseDrag(panel, downEvent), viewport.toImagePoint(downEvent)];
  const canClick = settings.tool !== "pan" && !settings.isSpaceDown && !downEvent.button && drag !== "resize";
  const listeners = new AbortController();
  let hasStarted = false;
  const startDrag = () => {
    hasStarted = true;
    if (drag) panel.setGesture(createGesture(drag, panel, downEvent, start, findPanelAt));
  };
  const stopTracking = () => {
    if (listeners.signal.aborted) return;
    listeners.abort();
    panel.isPointerDown = false;
    panel.setGesture(null);
  };
  const addListener = (type, listener) =>
    stage.addEventListener(type, (event) => event.pointerId === downEvent.pointerId && listener(event), {
      signal: listeners.signal,
    });

  panel.isPointerDown = true;
  panel.setGesture(null);
  stage.setPointerCapture(downEvent.pointerId);
  if (drag === "stroke") startDrag();
  addListener("pointermove", (event) => {
    const distance = Math.hypot(event.x - downEvent.x, event.y - downEvent.y);
    if (!hasStarted && distance > (DRAG_THRESHOLDS[event.pointerType] ?? DRAG_THRESHOLDS.mouse)) startDrag();
    panel.gesture?.move(viewport.toImagePoint(event), event);
  });
  addListener("pointerup", () => {
    if (hasStarted) panel.finishGesture();
    else if (canClick) handleClick(panel, downEvent, start);
    stopTracking();
  });
  for (const type of ["pointercancel", "lostpointercapture"]) addListener(type, stopTracking);
  return stopTracking;
}

function handleClick(panel, event, point) {
  if (panel.isComparing) panel.setComparing(false);
  else if (panel.viewport.isOverImage(event)) clickPoint(panel, point, getMode(event));
  else if (getMode(event) === "replace") runAction("deselect", panel);
}

function createGesture(drag, panel, downEvent, start, findPanelAt) {
  if (drag === "stroke") return startStroke(panel, start, downEvent);
  if (drag === "box") return startBox(panel, start, getMode(downEvent));
  if (drag === "pan") return startPan(panel.viewport, downEvent);
  if (!panel.mask?.extent) return null; // the selection changed after the button was pressed
  return drag === "move" ? startMove(panel, start, findPanelAt) : startResize(panel, start);
}

function startPan(viewport, downEvent) {
  let previous = downEvent;
  return {
    move(point, event) {
      viewport.panBy(event.x - previous.x, event.y - previous.y);
      previous = event;
    },
    finish() {},
    cancel() {},
  };
}

function startMove(panel, start, findPanelAt) {
  const preview = new DragPreview(panel);
  const { extent } = preview;
  let target = null;
  const setTarget = (next) => {
    target?.element.classList.remove("target");
    target = next;
    if (target !== panel) target?.element.classList.add("target");
  };
  return {
    extent,
    move(point, event) {
      setTarget(findPanelAt(event));
      const hoveredPanel = target ?? panel;
      const pointer = hoveredPanel.viewport.toImagePoint(event);
      // The dragged point stays under the pointer at any aspect ratio of the target.
      const [sourceAspect, targetAspect] = [panel, hoveredPanel].map(({ state: { size } }) => size[0] / size[1]);
      const aspectScale = Math.sqrt(sourceAspect / targetAspect);
      const center = {
        x: pointer.x + (extent.x - start.x) * aspectScale,
        y: pointer.y + (extent.y - start.y) / aspectScale,
      };
      preview.setPosition(hoveredPanel, target ? clampToImage(center) : center);
    },
    finish() {
      if (target) preview.finish();
      else preview.cancel();
      target?.stage.focus({ preventScroll: true });
      setTarget(null);
    },
    cancel() {
      preview.cancel();
      setTarget(null);
    },
  };
}

function startResize(panel, start) {
  const preview = new DragPreview(panel);
  const { extent } = preview;
  const getDistance = ({ x, y }) => Math.hypot(...panel.toPixels({ x: x - extent.x, y: y - extent.y }));
  return {
    extent,
    move: (point) => preview.setPosition(panel, extent, clamp(getDistance(point) / (getDistance(start) || 1), 0.2, 5)),
    finish: () => preview.finish(),
    cancel: () => preview.cancel(),
  };
}
