// Removes Keepturn's stale messages from a session after a crash. It works while the sidecar is unavailable.

import { retractMessage } from "../turns/records.js";
import { isKeepturnMessage } from "./outline.js";

/** @import { Plugin } from "../turns/step.js" */
/** @import { Agent, Session } from "../types.js" */

/** @param {Plugin} plugin */
export function removeStaleMessages({ ctx, sidecar }) {
  /** @type {WeakSet<Session>} */
  const cleanedSessions = new WeakSet();

  ctx.on("agent/created", (/** @type {{ agent: Agent }} */ { agent }) => {
    try {
      for (const seq of findKeepturnMessages(agent.session, ["resume"])) retractMessage(agent.session, seq);
      // Drop a queued prompt whose turn never started. The next analysis rebuilds it, so it is not sent twice.
      for (const { id } of getQueuedMessages(agent).filter(isKeepturnMessage)) agent.inbox.remove(id);
    } catch (error) {
      sidecar.reportError(error); // an exception would prevent the session from opening
    }
  });

  // Outside a step, a retraction must be an empty user message, which pi-ai would send to the provider.
  // So it is itself retracted in the first step.
  ctx.on("agent/request", (/** @type {any} */ { agent: { session }, turn, step }, /** @type {Function} */ next) => {
    try {
      const staleSeqs = cleanedSessions.has(session) ? [] : findKeepturnMessages(session, ["resume", "retraction"]);
      cleanedSessions.add(session);
      for (const seq of staleSeqs) retractMessage(session, seq, { turn, step });
    } catch (error) {
      sidecar.reportError(error);
    }
    return next();
  });
  ctx.on("session/event", (/** @type {Session} */ session, /** @type {any} */ { type, data }) => {
    if (type === "user/message" && isKeepturnMessage(data) && data.source.note === "retraction")
      cleanedSessions.delete(session);
  });
}

/**
 * @param {Agent} agent
 * @returns {{ id: string, source: { kind: string } }[]}
 */
export const getQueuedMessages = ({ inbox }) => [...inbox.nextStep, ...inbox.nextTurn];

/**
 * Returns the `seq` of each Keepturn user message in the model's history whose `source.note` is in `types`.
 * @param {Session} session
 * @param {string[]} types
 * @returns {number[]}
 */
function findKeepturnMessages(session, types) {
  return [...session.surface.nodes].filter((seq) => {
    const { type, data } = session.eventAt(seq);
    return type === "user/message" && isKeepturnMessage(data) && types.includes(data.source.note);
  });
}
