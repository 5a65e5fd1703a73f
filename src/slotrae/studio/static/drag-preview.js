// A floating copy of the selection, which previews a move, a resize or a copy to another image.

import { settings } from "./settings.js";
import { clamp } from "./viewport.js";

const overlay = document.getElementById("floating");

export class DragPreview {
  #canvas = document.createElement("canvas");
  #source;
  #target;
  #scale = 1;

  constructor(panel) {
    const { width, height, fillPath, extent } = panel.mask;
    this.#source = panel;
    this.extent = extent;
    const context = Object.assign(this.#canvas, { width, height }).getContext("2d");
    context.fill(new Path2D(fillPath));
    context.globalCompositeOperation = "source-in";
    context.drawImage(panel.findElement(".after"), 0, 0, width, height);
    overlay.append(this.#canvas);
    this.setPosition(panel, extent);
  }

  // Put the selection's centroid on a point of `panel`, given in fractions of the image.
  setPosition(panel, { x, y }, scale = 1) {
    [this.#target, this.point, this.#scale] = [panel, { x, y }, scale];
    const [sourceRect, targetRect] = [this.#source, panel].map(({ viewport }) => viewport.imageRect);
    const pageRect = overlay.getBoundingClientRect();
    // In another image, an object keeps its aspect ratio and its fraction of the area.
    const zoom = scale * Math.sqrt((targetRect.width * targetRect.height) / (sourceRect.width * sourceRect.height));
    const [width, height] = [sourceRect.width * zoom, sourceRect.height * zoom];
    Object.assign(this.#canvas.style, {
      left: `${targetRect.left - pageRect.left + x * targetRect.width - this.extent.x * width}px`,
      top: `${targetRect.top - pageRect.top + y * targetRect.height - this.extent.y * height}px`,
      width: `${width}px`,
      height: `${height}px`,
    });
  }

  // Request the edit that is previewed. The preview stays until the result replaces it.
  finish() {
    const [source, target] = [this.#source, this.#target];
    const [anchor, at] = [source.toPixels(this.extent), target.toPixels(this.point)];
    let change = { kind: "move", by: [at[0] - anchor[0], at[1] - anchor[1]] };
    if (target !== source) change = { kind: "add", source: source.id, source_revision: source.revision, anchor, at };
    else if (this.#scale !== 1) change = { kind: "resize", factor: this.#scale, anchor };
    target.submitChange({ ...change, own_pixels: settings.usesOwnPixels }, this.#canvas);
  }

  cancel() {
    this.#canvas.remove();
  }
}

export const clampToImage = ({ x, y }) => ({ x: clamp(x, 0.01, 0.99), y: clamp(y, 0.01, 0.99) });
