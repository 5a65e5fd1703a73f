// The zoom and pan of one image, and conversions from window coordinates to fractions of the image.

const MAX_ZOOM = 32;

export const clamp = (value, min, max) => Math.min(Math.max(value, min), max);

export class Viewport {
  zoom = 1;
  #center = { x: 0.5, y: 0.5 }; // the point of the image at the center of the stage
  #stage;
  #content;

  constructor(stage) {
    this.#stage = stage;
    this.#content = stage.querySelector(".content");
    new ResizeObserver(() => this.panBy(0, 0)).observe(stage);
  }

  // The whole image, including the parts that the stage clips.
  get imageRect() {
    return this.#content.getBoundingClientRect();
  }

  get center() {
    return { ...this.#center };
  }

  toImagePoint({ clientX, clientY }) {
    const { left, top, width, height } = this.imageRect;
    return { x: (clientX - left) / width, y: (clientY - top) / height };
  }

  isOverImage({ clientX, clientY }) {
    return [this.imageRect, this.#stage.getBoundingClientRect()].every(
      ({ left, top, right, bottom }) => clientX >= left && clientX < right && clientY >= top && clientY < bottom,
    );
  }

  // `anchor`, a point of the image, keeps its position in the window.
  zoomBy(factor, anchor = this.#center) {
    const zoom = clamp(this.zoom * factor, 1, MAX_ZOOM);
    const scaleOffset = (axis) => anchor[axis] + ((this.#center[axis] - anchor[axis]) * this.zoom) / zoom;
    const center = { x: scaleOffset("x"), y: scaleOffset("y") };
    this.zoom = zoom;
    this.#content.style.setProperty("--zoom", zoom);
    this.#setCenter(center);
  }

  // In CSS pixels.
  panBy(dx, dy) {
    const { width, height } = this.imageRect;
    if (width && height) this.#setCenter({ x: this.#center.x - dx / width, y: this.#center.y - dy / height });
  }

  // Pan as little as possible for `point` to be visible.
  revealPoint(point) {
    const { x, y } = this.#getVisibleHalfSize();
    this.#setCenter({
      x: clamp(this.#center.x, point.x - 0.9 * x, point.x + 0.9 * x),
      y: clamp(this.#center.y, point.y - 0.9 * y, point.y + 0.9 * y),
    });
  }

  #getVisibleHalfSize() {
    const [stage, image] = [this.#stage.getBoundingClientRect(), this.imageRect];
    return { x: Math.min(1, stage.width / image.width) / 2, y: Math.min(1, stage.height / image.height) / 2 };
  }

  #setCenter(center) {
    const { x, y } = this.#getVisibleHalfSize();
    this.#center = { x: clamp(center.x, x, 1 - x), y: clamp(center.y, y, 1 - y) };
    this.#content.style.translate = `${-100 * this.#center.x}% ${-100 * this.#center.y}%`;
    this.#stage.dispatchEvent(new Event("viewchange"));
  }
}
