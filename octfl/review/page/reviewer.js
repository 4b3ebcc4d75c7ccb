// Who is at this tab. It lasts as long as the tab, so the next person at a shared computer is asked again.

import { byId, make } from "./dom.js";
import { say } from "./footer.js";
import { ask, caller, listeners } from "./server.js";

/**
 * `role` is null without accounts. One of two graders is `masked`: blind, with no choice in the matter.
 * Others start `blind` too, since a label that was once shown cannot be unseen.
 * Someone who is `quick` has said that keys in close succession are their grades, even if they could begin a patient's id.
 */
export const reviewer = {
  tab: crypto.randomUUID(),
  name: "",
  role: null,
  blind: true,
  masked: false,
  adjudicates: false,
  quick: false,
  notice: "",
  ...JSON.parse(sessionStorage.getItem("reviewer")),
};

/** A reader decides nothing, and an adjudicator must see the grades. */
export const mayBeBlind = () => reviewer.role !== "reader" && !reviewer.adjudicates;
export const isBlind = () => reviewer.masked || (reviewer.blind && mayBeBlind());

export function remember(changes) {
  sessionStorage.setItem("reviewer", JSON.stringify(Object.assign(reviewer, changes)));
  Object.assign(caller, { by: reviewer.name, tab: reviewer.tab });
  byId("reviewer").textContent = [reviewer.name || "Give your name", reviewer.role].filter(Boolean).join(" · ");
  byId("reviewer").title = reviewer.role ? "Change your password" : "Change the reviewer";
  byId("sign-out").hidden = !reviewer.role;
  byId("blind").hidden = !mayBeBlind();
  byId("blind").setAttribute("aria-checked", isBlind());
  byId("blind").ariaDisabled = reviewer.masked ? "true" : null;
}

export function rememberProtocol(twoGraders) {
  remember({ masked: twoGraders && reviewer.role === "grader", adjudicates: twoGraders && reviewer.role === "adjudicator" });
}

function rememberAccount({ name, role, two_graders: twoGraders }) {
  remember({ name, role, blind: reviewer.blind || name !== reviewer.name, notice: "" });
  rememberProtocol(twoGraders);
}

/** Ask for the name, and if `signIn` for the password. The promise settles when the dialog closes. */
export function askName(signIn = false) {
  const dialog = byId("naming");
  let answered = !signIn;
  byId("naming-title").textContent = signIn ? "Sign in" : "Who is reviewing?";
  byId("name").value = reviewer.name;
  byId("start-blind").checked = true;
  byId("start-blind").parentElement.hidden = signIn;
  byId("password").disabled = byId("password").parentElement.hidden = !signIn;
  byId("just-look").hidden = signIn || Boolean(reviewer.name);
  byId("just-look").onclick = () => {
    remember({ blind: false });
    dialog.close();
  };
  byId("refusal").textContent = reviewer.notice;
  dialog.querySelector("form").onsubmit = async (event) => {
    event.preventDefault();
    const name = byId("name").value.trim();
    const password = byId("password").value;
    byId("password").value = byId("refusal").textContent = "";
    try {
      if (name !== reviewer.name) remember({ quick: false });
      if (signIn) rememberAccount(await ask("sign-in", { name, password }));
      else remember({ name, blind: byId("start-blind").checked });
    } catch (error) {
      byId("refusal").textContent = error.message;
      return byId("password").focus();
    }
    answered = true;
    dialog.close();
  };
  dialog.showModal();
  byId("name").select();
  return new Promise((resolve) => (dialog.onclose = () => (answered ? resolve() : dialog.showModal())));
}

export function changePassword() {
  const dialog = byId("passwords");
  const form = dialog.querySelector("form");
  const refuse = (why) => (byId("password-refusal").textContent = why);
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (byId("new-password").value !== byId("new-again").value) return refuse("The two new passwords differ.");
    try {
      await ask("password", { old: byId("old-password").value, new: byId("new-password").value });
    } catch (error) {
      return refuse(error.message);
    }
    dialog.close();
    say("saved", make("b", "Your password is changed."));
  };
  byId("keep-password").onclick = () => dialog.close();
  dialog.onclose = () => form.reset();
  refuse("");
  dialog.showModal();
}

/** Find out who is here before anything is shown, so that a blind reviewer never glimpses a label. */
export async function identify() {
  const account = await ask("account");
  const someoneElse = reviewer.role && reviewer.name !== account.name; // tabs share the browser's sign-in
  if (account.name && !someoneElse) return rememberAccount(account);
  if (!account.accounts) remember({ role: null, notice: "" });
  if (account.accounts || !reviewer.name) await askName(account.accounts);
}

// Loading the page again takes every scan off the screen, and the address brings the reviewer back to their place.
listeners.signedOut = () => {
  if (byId("passwords").open) return; // a poll can cross the change of password
  remember({ notice: "You have been signed out." });
  location.reload();
};

export async function signOut() {
  await ask("sign-out");
  listeners.signedOut = () => {};
  sessionStorage.clear();
  history.replaceState(null, "", location.search);
  location.reload();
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
