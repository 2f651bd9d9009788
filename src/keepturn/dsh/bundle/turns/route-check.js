// The minimal request that shows whether a route can answer at all. It is not logged in the session.

import { randomUUID } from "node:crypto";
import { SOURCE_KIND } from "../types.js";

/** @import { Plugin } from "./step.js" */
/** @import { RouteConfig } from "../types.js" */

const TIMEOUT_MS = 30_000;
const MAX_TOKENS = 16; // the minimum of the Responses API

/**
 * @param {Plugin} plugin
 * @param {RouteConfig} config
 * @param {AbortSignal} stepSignal
 * @returns {Promise<boolean>} Whether the model answered.
 */
export async function checkRoute({ ctx, lifetime }, { provider, model }, stepSignal) {
  const signal = AbortSignal.any([stepSignal, lifetime, AbortSignal.timeout(TIMEOUT_MS)]);
  const message = { id: randomUUID(), role: "user", content: [{ type: "text", text: "Hi" }], source: { kind: SOURCE_KIND } };
  const options = Object.freeze({ provider, model, messages: [message], maxTokens: MAX_TOKENS, signal });
  try {
    for await (const chunk of ctx.llm.stream(options)) {
      if (chunk.type === "finish") return ["stop", "max-tokens"].includes(chunk.reason.kind);
    }
  } catch {
    // The check is inconclusive, and the retries continue.
  }
  return false;
}
