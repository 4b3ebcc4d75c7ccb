// Who is at this tab. It lasts as long as the tab, so the next person at a shared computer is asked again.

import { byId, make } from "./dom.js";

export const reviewer = {
  tab: crypto.randomUUID(),
  name: "",
  blind: false,
  ...JSON.parse(sessionStorage.getItem("reviewer")),
};

export function remember(changes) {
  sessionStorage.setItem("reviewer", JSON.stringify(Object.assign(reviewer, changes)));
  byId("reviewer").textContent = reviewer.name || "Give your name";
  byId("blind").setAttribute("aria-checked", reviewer.blind);
}

/** Ask for the name and for blindness. The promise settles when the dialog closes, answered or not. */
export function askName() {
  const dialog = byId("naming");
  byId("name").value = reviewer.name;
  byId("start-blind").checked = reviewer.blind;
  byId("just-look").onclick = () => dialog.close();
  dialog.querySelector("form").onsubmit = (event) => {
    event.preventDefault();
    remember({ name: byId("name").value.trim(), blind: byId("start-blind").checked });
    dialog.close();
  };
  dialog.showModal();
  byId("name").select();
  return new Promise((resolve) => (dialog.onclose = resolve));
}

export const typedReason = () => byId("reason").value.trim();

/** Empty the reason's field, and offer its text again for later scans. */
export function clearReason() {
  const value = typedReason();
  if (value && ![...byId("reasons").options].some((option) => option.value === value)) {
    byId("reasons").prepend(make("option", { value }));
  }
  byId("reason").value = "";
}

remember({});
