// Uploads of chosen and dropped files. The server lists each image as soon as it has received the file.

import * as api from "./api.js";
import { showMessage } from "./messages.js";

let lastUpload = Promise.resolve();
export let pendingUploadCount = 0;

// `getListing` resolves to the server's current listing, which holds the limits.
// `onUpload` is called with each new image's id and its index in `files`.
export function uploadFiles(files, getListing, onUpload) {
  pendingUploadCount++;
  lastUpload = lastUpload.then(async () => {
    try {
      await uploadInOrder(await files, getListing, onUpload);
    } catch (error) {
      showMessage(error.message);
    }
    pendingUploadCount--;
  });
}

async function uploadInOrder(files, getListing, onUpload) {
  let uploadedCount = 0;
  for (const [index, file] of files.entries()) {
    const { images, image_limit: imageLimit, upload_limit: uploadLimit } = await getListing();
    if (images.length >= imageLimit) {
      const others = index < files.length - 1 ? ` and ${files.length - index - 1} more` : "";
      throw new Error(`${file.name}${others} would exceed the limit of ${imageLimit} open images; close some`);
    }
    try {
      if (file.size > uploadLimit)
        throw new Error(`${file.name} is larger than ${uploadLimit / 2 ** 20} MiB; save it as a smaller file`);
      await onUpload((await api.uploadImage(file)).id, uploadedCount++);
    } catch (error) {
      showMessage(error.message);
    }
  }
}

// Resolves to the dropped files, and the images in dropped directories. Call it during the event.
export async function readDroppedFiles({ items }, getListing) {
  const dropped = [...items]
    .filter(({ kind }) => kind === "file")
    .map((item) => ({ entry: item.webkitGetAsEntry(), file: item.getAsFile() }));
  const { suffixes } = await getListing();
  const files = [];
  for (const { entry, file } of dropped) {
    const found = entry?.isDirectory ? await readDirectory(entry, suffixes) : [file];
    if (!found.length) showMessage(`The directory ${entry.name} contains no images or scene files`);
    files.push(...found);
  }
  return files;
}

async function readDirectory(directory, suffixes) {
  const [reader, entries, files] = [directory.createReader(), [], []];
  const readBatch = () => new Promise((resolve, reject) => reader.readEntries(resolve, reject));
  for (let batch; (batch = await readBatch()).length; ) entries.push(...batch);
  for (const entry of entries.sort((a, b) => a.name.localeCompare(b.name))) {
    if (entry.name.startsWith(".")) continue;
    if (entry.isDirectory) files.push(...(await readDirectory(entry, suffixes)));
    else if (suffixes.some((suffix) => entry.name.toLowerCase().endsWith(suffix)))
      files.push(await new Promise((resolve, reject) => entry.file(resolve, reject)));
  }
  return files;
}
