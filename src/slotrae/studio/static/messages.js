// Errors and notices. They stay until dismissed, and are inserted as text, never as HTML.

const list = document.getElementById("messages");
const dismissAll = document.getElementById("dismiss-all");

export function showMessage(text) {
  if ([...list.children].some((other) => other.firstChild.data === text)) return;
  const message = document.createElement("p");
  const dismiss = Object.assign(document.createElement("button"), { className: "quiet", textContent: "×" });
  dismiss.setAttribute("aria-label", "Dismiss");
  dismiss.onclick = () => removeMessages(message);
  message.append(text, dismiss);
  list.append(message);
  list.scrollTop = list.scrollHeight;
}

function removeMessages(...messages) {
  const neighbor = messages.at(-1).nextElementSibling ?? messages[0].previousElementSibling;
  for (const message of messages) message.remove();
  const fallback = document.querySelector(".active .stage") ?? document.querySelector("[data-choose]");
  (neighbor?.lastElementChild ?? fallback).focus();
}

dismissAll.onclick = () => removeMessages(...list.children);
