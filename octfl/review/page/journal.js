// This tab's choices. They outlast a reload and a restart of the server, and belong to the person who made them.
// A choice is {run, scan, version, what, where}: `what` is the deed, and `where` the scan's name as it was shown.

import { reviewer } from "./reviewer.js";

const MOST_KEPT = 100;

const key = () => `journal ${reviewer.name}`;
const read = () => ({ made: [], unanswered: null, ...JSON.parse(sessionStorage.getItem(key())) });
const write = (changes) => sessionStorage.setItem(key(), JSON.stringify({ ...read(), ...changes }));

/** The choice that has had no answer, with its `request` and `typed` reason. No other is taken until its fate is known. */
export const unanswered = () => read().unanswered;
export const setUnanswered = (choice) => write({ unanswered: choice });

/** The latest saved choice that can be undone. */
export const lastMade = (run) => read().made.findLast((choice) => choice.run === run);

export const forgetMade = (scan) => write({ made: read().made.filter((choice) => choice.scan !== scan) });

export function addMade({ run, scan, version, what, where }) {
  forgetMade(scan);
  write({ made: [...read().made, { run, scan, version, what, where }].slice(-MOST_KEPT) });
}
