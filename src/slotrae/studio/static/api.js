// Requests to the server. An error response is thrown as an Error with the response's text.

async function sendRequest(path, options) {
  const response = await fetch(`api/${path}`, options).catch(() => {
    throw new Error("The studio does not respond; see the terminal in which it was started");
  });
  if (!response.ok) throw new Error(await response.text());
  return response;
}

const parseJson = (response) => response.json();

// With `wait`, a busy server responds once its listing is newer than `version`.
export const fetchListing = (version, wait) => sendRequest(`images?version=${version}&wait=${wait}`).then(parseJson);

export const uploadImage = (file) =>
  sendRequest(`images?${new URLSearchParams({ name: file.name })}`, { method: "POST", body: file }).then(parseJson);

// Resolves once the change is queued.
export const submitChange = (id, revision, change) =>
  sendRequest(`images/${id}`, { method: "POST", body: JSON.stringify({ revision, change }) });

export const getOriginalUrl = (id) => `api/images/${id}/before`;

export const getPreviewUrl = ({ step }) => `api/steps/${step}/preview`;

export async function fetchLabels({ step }) {
  return new Int16Array(await (await sendRequest(`steps/${step}/labels`)).arrayBuffer());
}

// Fetched, not linked to, so that the page can show progress and errors.
export async function downloadFile(id, revision, kind) {
  const response = await sendRequest(`images/${id}/download/${kind}?revision=${revision}`);
  const link = document.createElement("a");
  link.download = decodeURIComponent(response.headers.get("content-disposition").split("UTF-8''")[1]);
  link.href = URL.createObjectURL(await response.blob());
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}
