// Light, dark, or as the system has it.

import { select } from "./form.js";

const KEY = "tidelog.theme";

export function applyTheme() {
  document.documentElement.dataset.theme = localStorage.getItem(KEY) ?? "system";
}

export function themePicker() {
  const picker = select({ system: "System theme", light: "Light", dark: "Dark" }, { "aria-label": "Theme" });
  picker.value = document.documentElement.dataset.theme;
  picker.onchange = () => {
    localStorage.setItem(KEY, picker.value);
    applyTheme();
  };
  return picker;
}
