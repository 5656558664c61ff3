// The whole state in the address's fragment. A file's text goes in deflated, as base64url.

import { boxesOf, valueOf } from "./form.js";

const FILES = ["config", "results"];
const LONGEST_FILE = 100_000; // letters, once packed

const through = (bytes, stream) => new Response(new Blob([bytes]).stream().pipeThrough(stream));

async function pack(text) {
  const bytes = await through(text, new CompressionStream("deflate")).arrayBuffer();
  const letters = Array.from(new Uint8Array(bytes), (byte) => String.fromCharCode(byte));
  return btoa(letters.join("")).replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "");
}

async function unpack(packed) {
  try {
    const letters = atob(packed.slice(0, LONGEST_FILE).replaceAll("-", "+").replaceAll("_", "/"));
    const bytes = Uint8Array.from(letters, (letter) => letter.charCodeAt(0));
    return await through(bytes, new DecompressionStream("deflate")).text();
  } catch {
    return "The link doesn't hold this file: it was too large, or the link was cut.";
  }
}

export async function readAddress() {
  const values = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  for (const name of FILES) if (values[name]) values[name] = await unpack(values[name]);
  return values;
}

let writes = 0;

export async function writeAddress(form, gap) {
  const mine = ++writes;
  const values = new URLSearchParams({ view: form.name });
  for (const box of boxesOf(form)) {
    const value = valueOf(box);
    if (FILES.includes(box.name) && value) {
      const packed = await pack(value);
      values.set(box.name, packed.length > LONGEST_FILE ? "too-large" : packed);
    } else if (value || box.defaultValue) values.set(box.name, value);
  }
  if (gap && form.name === "compare") values.set("gap", gap);
  const fragment = `#${values}`.replaceAll("%2C", ",");
  if (mine === writes) history.replaceState(null, "", fragment);
}
