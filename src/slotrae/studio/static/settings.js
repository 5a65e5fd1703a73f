// The settings that all images share: the tool, the brush size and the view toggles.

const brushInput = document.getElementById("brush-size");
const isPressed = (id) => document.getElementById(id).ariaPressed === "true";

export const settings = {
  isSpaceDown: false, // while it is held, a drag pans
  get tool() {
    return document.querySelector("[name=tool]:checked").value;
  },
  get isPainting() {
    return this.tool === "brush" || this.tool === "eraser";
  },
  // In CSS pixels, so that zooming in gives finer strokes.
  get brushRadius() {
    return brushInput.valueAsNumber / 2;
  },
  get isTinted() {
    return isPressed("tinted");
  },
  get selectsParts() {
    return isPressed("parts");
  },
  get usesOwnPixels() {
    return document.getElementById("own-pixels").checked;
  },
};

export function setTool(name) {
  const input = document.querySelector(`[name=tool][value=${name}]`);
  input.checked = true;
  input.dispatchEvent(new Event("input", { bubbles: true }));
}

export function scaleBrush(factor) {
  const size = brushInput.valueAsNumber;
  brushInput.value = factor > 1 ? Math.ceil(size * factor) : Math.floor(size * factor);
  brushInput.dispatchEvent(new Event("input", { bubbles: true }));
}
