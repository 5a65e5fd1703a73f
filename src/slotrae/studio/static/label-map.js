// The slot number of each pixel, for the tint and for highlighting slots without a request.
// Points are fractions of the image's width and height.

export class LabelMap {
  #statistics = new Map(); // by slot: its area, the sum of its x coordinates, and the middle of its longest run

  constructor(labels, [width, height]) {
    Object.assign(this, { labels, width, height });
    for (let y = 0; y < height; y++) {
      for (let x = 0; x < width; ) {
        const [slot, start] = [labels[y * width + x], x];
        while (x < width && labels[y * width + x] === slot) x++;
        if (!this.#statistics.has(slot)) this.#statistics.set(slot, { area: 0, sumX: 0, runLength: 0 });
        const [entry, runLength] = [this.#statistics.get(slot), x - start];
        entry.area += runLength;
        entry.sumX += (runLength * (start + x)) / 2;
        if (runLength > entry.runLength) Object.assign(entry, { runLength, x: (start + x) / 2, y: y + 0.5 });
      }
    }
  }

  // Negative outside the image, and where a slot was removed.
  getSlotAt({ x, y }) {
    if (!(x >= 0 && x < 1 && y >= 0 && y < 1)) return -1;
    return this.labels[Math.floor(y * this.height) * this.width + Math.floor(x * this.width)];
  }

  // Whether any of these slots is visible. One may be occluded by another.
  hasAnySlot(slots) {
    return slots.some((slot) => this.#statistics.has(slot));
  }

  getCenterX(slots) {
    const entries = slots.flatMap((slot) => this.#statistics.get(slot) ?? []);
    const sum = (name) => entries.reduce((total, entry) => total + entry[name], 0);
    return sum("sumX") / sum("area") / this.width;
  }

  // A point that lies in one of `slots`, which their centroid may not.
  findInteriorPoint(slots) {
    const { x, y } = slots.flatMap((slot) => this.#statistics.get(slot) ?? []).sort((a, b) => b.area - a.area)[0];
    return { x: x / this.width, y: y / this.height };
  }

  // `styles[slot]` is a {fill, edge} of RGBA bytes. Slots that share a style are outlined as one.
  drawSlots(canvas, styles, thickness = 0) {
    const { labels, width, height } = this;
    Object.assign(canvas, { width, height });
    if (!styles.length) return;
    const imageData = new ImageData(width, height);
    const { data } = imageData;
    const rowOffset = thickness * width;
    const getStyle = (index) => (labels[index] < 0 ? undefined : styles[labels[index]]);
    for (let y = 0, index = 0; y < height; y++) {
      for (let x = 0; x < width; x++, index++) {
        const style = getStyle(index);
        if (!style) continue;
        const isEdge =
          (x >= thickness && getStyle(index - thickness) !== style) ||
          (x < width - thickness && getStyle(index + thickness) !== style) ||
          (y >= thickness && getStyle(index - rowOffset) !== style) ||
          (y < height - thickness && getStyle(index + rowOffset) !== style);
        const color = isEdge ? style.edge : style.fill;
        for (let channel = 0; channel < 4; channel++) data[4 * index + channel] = color[channel];
      }
    }
    canvas.getContext("2d").putImageData(imageData, 0, 0);
  }
}
