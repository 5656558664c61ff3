// Files that are chosen or dropped become the text of their box.

import { commit, showError } from "./form.js";

const LARGEST_MIB = 16; // the server's limit, checked here before the file fills the memory

async function read(file, box) {
  if (!file) return;
  if (file.size > LARGEST_MIB * 2 ** 20) {
    const error = `${file.name} is over the limit of ${LARGEST_MIB} MiB; use the command line for it.`;
    return showError(box.form, { error, field: box.name });
  }
  const bytes = new Uint8Array(await file.arrayBuffer());
  // PowerShell's > writes UTF-16.
  const marked = { 0xff: "utf-16le", 0xfe: "utf-16be", 0: "utf-16be" }[bytes[0]];
  const encoding = marked ?? (bytes[1] === 0 ? "utf-16le" : "utf-8");
  commit(box, new TextDecoder(encoding).decode(bytes));
}

export function takeFiles(currentForm) {
  for (const field of document.querySelectorAll("details.file")) {
    const [box, chooser] = field.querySelectorAll("textarea, input");
    field.querySelector("[data-choose]").onclick = () => chooser.click();
    field.querySelector("[data-clear]").onclick = () => commit(box, "");
    chooser.onchange = () => read(chooser.files[0], box).then(() => (chooser.value = ""));
  }
  addEventListener("dragover", (event) => event.preventDefault());
  addEventListener("drop", (event) => {
    const [file] = event.dataTransfer.files;
    if (!file) return;
    event.preventDefault();
    const { config, results } = currentForm().elements;
    const under = event.target.closest("details.file")?.querySelector("textarea");
    read(file, under ?? (/config/i.test(file.name) ? config : (results ?? config)));
  });
}
