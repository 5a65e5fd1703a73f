// The selection's mask, decoded from runs. Points and boxes are fractions of the image's width and height.

export class SelectionMask {
  #pixels;
  #segments = []; // [y, left, right] of each horizontal run

  constructor({ runs, size: [width, height] }) {
    Object.assign(this, { width, height });
    this.#pixels = new Uint8Array(width * height);
    for (let index = 0; index < runs.length; index += 2) {
      const end = runs[index + 1];
      this.#pixels.fill(1, runs[index], end);
      for (let start = runs[index]; start < end; ) {
        const [y, left] = [Math.floor(start / width), start % width];
        const right = Math.min(width, left + end - start);
        this.#segments.push([y, left, right]);
        start += right - left;
      }
    }
    this.extent = this.#computeExtent();
    this.fillPath = this.#segments.map(([y, left, right]) => `M${left} ${y}H${right}v1H${left}z`).join("");
    this.outlinePath = this.#segments.map((segment) => this.#traceSegment(segment)).join("");
  }

  containsPoint({ x, y }) {
    if (!(x >= 0 && x < 1 && y >= 0 && y < 1)) return false;
    return this.#pixels[Math.floor(y * this.height) * this.width + Math.floor(x * this.width)] === 1;
  }

  // The centroid and the bounding box; null if the selection is smaller than a pixel of the preview.
  #computeExtent() {
    if (!this.#segments.length) return null;
    let [area, sumX, sumY, minLeft, maxRight] = [0, 0, 0, Infinity, 0];
    for (const [y, left, right] of this.#segments) {
      area += right - left;
      sumX += ((right - left) * (left + right)) / 2;
      sumY += (right - left) * (y + 0.5);
      [minLeft, maxRight] = [Math.min(minLeft, left), Math.max(maxRight, right)];
    }
    return {
      x: sumX / area / this.width,
      y: sumY / area / this.height,
      left: minLeft / this.width,
      right: maxRight / this.width,
      top: this.#segments[0][0] / this.height,
      bottom: (this.#segments.at(-1)[0] + 1) / this.height,
    };
  }

  // The run's two ends, and the parts of its top and bottom edges that border unselected pixels.
  #traceSegment([y, left, right]) {
    let path = `M${left} ${y}v1M${right} ${y}v1`;
    for (const [row, edgeY] of [
      [y - 1, y],
      [y + 1, y + 1],
    ]) {
      const isSelected = (x) => this.#pixels[row * this.width + x];
      for (let x = left; x < right; x++) {
        const start = x;
        while (x < right && !isSelected(x)) x++;
        if (x > start) path += `M${start} ${edgeY}H${x}`;
      }
    }
    return path;
  }
}
