// The status line and the rows of truncated tool calls. The host removes a call's row when its attempt fails, and
// receives nothing of a continued call until it is verified, so the progress is polled instead of logged.

window.__ModuleLoader__.load({
  id: "keepturn",
  chunk: "client.partial-calls.js",
  factory(require) {
    const { createElement: h, useEffect, useState } = require("react");

    const POLL_INTERVAL_MS = 400;
    const MAX_RECEIVING_IDLE_MS = 3000;
    const PATH_ARGUMENT = /"(?:file_?path|file_?name|path)"\s*:\s*("(?:[^"\\]|\\.)*")/i;

    /** @param {string} partialArguments */
    function findFileName(partialArguments) {
      try {
        return JSON.parse(PATH_ARGUMENT.exec(partialArguments)?.[1] ?? '""').split(/[\\/]/).at(-1);
      } catch {
        return ""; // the model wrote an invalid escape
      }
    }

    /** @type {StepViewBuilder} */
    function buildView({ partialCalls }, { turn, step }) {
      if (!partialCalls || turn?.status === "closed" || step?.status === "closed") return undefined;
      return { anchorSeq: partialCalls.anchorSeq, groupTree: "process", data: partialCalls };
    }

    /** @param {ClientApi} api */
    function apply({ ctx, callRoute, mountComponent, defineStepNode }) {
      /**
       * Polls the running attempt. The last known sizes remain until `attemptSeq` changes.
       * @param {string} sessionId
       * @param {number} attemptSeq
       * @returns {AttemptProgress}
       */
      function useProgress(sessionId, attemptSeq) {
        const [polled, setPolled] = useState({ attemptSeq, progress: {} });
        useEffect(() => {
          let isActive = true;
          void (async () => {
            for (let progress = {}; ; await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS))) {
              const update = isActive && (await callRoute("progress", { sessionId }).catch(() => undefined));
              if (!isActive) return;
              progress = { ...progress, idleMs: undefined, ...update };
              setPolled({ attemptSeq, progress });
            }
          })();
          return () => void (isActive = false);
        }, [sessionId, attemptSeq]);
        return polled.attemptSeq === attemptSeq ? polled.progress : {};
      }

      /** @param {{ node: { data: PartialCalls }, sessionId: string, t: Translate }} props */
      function PartialCallRows({ node: { data }, sessionId, t }) {
        const { idleMs = Infinity, addedLength = 0, newCalls = [] } = useProgress(sessionId, data.attemptSeq);
        const activity = idleMs < MAX_RECEIVING_IDLE_MS ? "receiving" : "waiting";
        const status = `${t(data.isKept ? "chat.call.resume" : "chat.call.restart")} · ${t(`chat.call.${activity}`)}`;
        const calls = [
          ...data.calls.map((call, index) => ({
            ...call,
            length: call.arguments.length + (index === data.calls.length - 1 ? addedLength : 0),
          })),
          ...newCalls,
        ];
        const rows = (data.isShownByHost ? [] : calls).map((call, key) => {
          const size = t("chat.call.size", { size: call.length.toLocaleString("en") });
          const label = [call.name, findFileName(call.arguments), size].filter(Boolean).join(" · ");
          return h("div", { key, className: "keepturn-call" }, label);
        });
        const attributes = { className: "keepturn-row keepturn-pending", "data-activity": activity };
        return h("div", attributes, h("div", { role: "status" }, status), ...rows);
      }

      ctx.inject(["uiConversation"], (/** @type {any} */ scope) => {
        scope.effect(() => scope.uiConversation.events.register(defineStepNode("keepturn-calls", buildView)));
      });
      mountComponent("conversation.chat.node", { key: "keepturn-calls" }, PartialCallRows);
    }

    return { apply };
  },
});
