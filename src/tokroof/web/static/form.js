// A form's values, and the errors beside them.

export const boxesOf = (form) => [...form.elements].filter((box) => box.name);

export function valueOf(box) {
  return box.type === "checkbox" ? (box.checked ? "yes" : "") : box.value;
}

export function valuesOf(form) {
  return Object.fromEntries(boxesOf(form).map((box) => [box.name, valueOf(box)]));
}

export function fill(form, values) {
  for (const box of boxesOf(form).filter((box) => box.name in values)) {
    box[box.type === "checkbox" ? "checked" : "value"] = values[box.name];
    if (valueOf(box)) box.closest("details")?.toggleAttribute("open", true);
  }
}

// Set a value as if the user had.
export function commit(box, value) {
  fill(box.form, { [box.name]: value });
  box.dispatchEvent(new Event("input", { bubbles: true }));
}

export function showError(form, { error, field }) {
  const fields = [...form.querySelectorAll(".field")];
  // Messages name flags; here their fields have labels.
  const label = (flag) => form.querySelector(`[for="${form.name}-${flag.slice(2).replaceAll("-", "_")}"]`);
  error = error?.replace(/--[a-z0-9-]+/g, (flag) => (label(flag) ? `“${label(flag).textContent}”` : flag));
  const blamed = error && fields.find((each) => each.dataset.field === field);
  for (const each of fields) {
    each.querySelector(".error").textContent = each === blamed ? error : "";
    each.querySelector("[aria-describedby]").ariaInvalid = each === blamed;
  }
  form.querySelector(".general").textContent = error && !blamed ? error : "";
  blamed?.closest("details")?.toggleAttribute("open", true);
  form.elements.model.disabled = Boolean(form.elements.config.value.trim());
}
