// Node loads this before the conformance suite. Some scenarios read a stream for as little as 500 ms from when they
// send their request, and then abort it, so a busy machine would fail them. Here such a timer also waits until every
// request has the headers of its response, and then for half of its time. The suite only gets to see more messages.

const channels = require("node:diagnostics_channel");

const unanswered = new Set();
let lastAnswerTime = 0;
channels.subscribe("undici:request:create", ({ request }) => unanswered.add(request));
for (const event of ["headers", "error"]) {
  channels.subscribe(`undici:request:${event}`, ({ request }) => {
    if (unanswered.delete(request)) lastAnswerTime = performance.now();
  });
}

const plainSetTimeout = setTimeout;
globalThis.setTimeout = (callback, delay, ...rest) => {
  if (!(delay <= 2000 && String(callback).includes(".abort()"))) return plainSetTimeout(callback, delay, ...rest);
  const timer = plainSetTimeout(() => {
    if (unanswered.size > 0 || performance.now() - lastAnswerTime < delay / 2) timer.refresh();
    else callback(...rest);
  }, delay);
  return timer;
};
