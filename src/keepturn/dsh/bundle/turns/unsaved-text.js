// The text that the user has seen in a step. The host discards the text of a failed attempt, so it is saved
// however the step ends, unless an answer has replaced it.

/** @import { StepRecords } from "./records.js" */
/** @import { Plugin } from "./step.js" */
/** @import { Agent, RouteConfig } from "../types.js" */

export class UnsavedText {
  #plugin;
  #agent;
  #records;
  /** @type {{ text: string, config: RouteConfig } | undefined} */
  #pending;

  /**
   * @param {Plugin} plugin
   * @param {Agent} agent
   * @param {StepRecords} records
   */
  constructor(plugin, agent, records) {
    this.#plugin = plugin;
    this.#agent = agent;
    this.#records = records;
  }

  get exists() {
    return Boolean(this.#pending);
  }

  /**
   * @param {string} text All text of an attempt. That of a continuation includes the earlier text.
   * @param {RouteConfig} config
   */
  replaceText(text, config) {
    if (text.trim()) this.#pending = { text, config };
  }

  /** @param {{ content: { type: string, text?: string }[] }} message A message that the step has logged. */
  discardIfReplaced({ content }) {
    // Nothing may be logged between a call and its result.
    const isAnswer = content.some(({ type, text }) => type === "tool-call" || (type === "text" && text?.trim()));
    if (isAnswer) this.#pending = undefined;
  }

  saveText() {
    const pending = this.#pending;
    this.#pending = undefined;
    try {
      if (pending) this.#records.logInterruptedText(pending.text, pending.config);
    } catch (error) {
      this.#plugin.sidecar.reportError(error);
    }
  }

  /** Saves the text after the host has logged the step's last attempt. */
  saveAfterHost() {
    if (!this.#pending || this.#plugin.lifetime.aborted) return;
    const unsubscribe = this.#plugin.ctx.on("agent/assistant-stream", (/** @type {any} */ { agent, frame }) => {
      if (agent !== this.#agent || frame.type !== "end") return;
      unsubscribe();
      this.saveText();
    });
  }
}
