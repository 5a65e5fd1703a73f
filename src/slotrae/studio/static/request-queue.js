// An image's revision, and its requests that the server has not acknowledged yet. The server queues the rest.

import * as api from "./api.js";
import { showMessage } from "./messages.js";

// Shared by all images, so that the server receives a copy before the paste.
let lastRequest = Promise.resolve();

// Emits "change" when a request is added, and "response" when one is acknowledged or rejected.
export class RequestQueue extends EventTarget {
  revision = 0; // includes the requests that are not acknowledged
  unacknowledged = []; // {kind}, oldest first
  #imageId;
  #listedRevision = 0;

  constructor(imageId) {
    super();
    this.#imageId = imageId;
  }

  setListedRevision(revision) {
    this.#listedRevision = revision;
    this.revision = Math.max(this.revision, revision);
  }

  submitChange(change) {
    const revision = this.revision++;
    this.#enqueueRequest(change.kind, () => api.submitChange(this.#imageId, revision, change));
  }

  downloadFile(kind) {
    const { revision } = this;
    this.#enqueueRequest("download", () => api.downloadFile(this.#imageId, revision, kind));
  }

  #enqueueRequest(kind, send) {
    const request = { kind };
    this.unacknowledged.push(request);
    lastRequest = lastRequest.then(async () => {
      if (!this.unacknowledged.includes(request)) return;
      try {
        await send();
        this.unacknowledged.shift();
      } catch (error) {
        showMessage(error.message);
        this.unacknowledged = []; // the later requests name revisions that this one did not create
        this.revision = this.#listedRevision;
      }
      this.dispatchEvent(new Event("response"));
    });
    this.dispatchEvent(new Event("change"));
  }
}
