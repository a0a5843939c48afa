/* The simulated verdict in words. sim/verdict/ finds the savings and names the cause; this only explains them. */

/* Each cause has the change that shows it. The functions take that change's saving and the wave's summary. */
const CAUSES = {
  work: {
    label: "the amount of work",
    change: "more_replicas",
    title: "Twice the replicas",
    phrase: "With twice the replicas",
    note: (_, s) => `${whole(2 * s.replicas)} instead of ${whole(s.replicas)}`,
    evidence: (_, s) => `Replicas were busy for ${percent(1 - idleShare(s))} of their time.`,
    advice: "Add replicas. If requests wait while KV memory is free, raise the engines' batch limit and TAILGATE_MAX_INFLIGHT first.",
  },
  kv: {
    label: "KV memory",
    change: "more_kv",
    title: "Twice the KV memory",
    phrase: "With twice the KV memory",
    note: () => "on each replica",
    evidence: (_, s) => s.preemptions > 0 ? `The engines preempted requests ${counted(s.preemptions, "time")}.` : "",
    advice: "Give the engines more KV memory, with a larger share of the GPU or an FP8 cache. More replicas bring more of it too.",
  },
  slow_replica: {
    label: "a slow replica",
    change: "no_slow_replica",
    title: "No slow replica",
    phrase: "With no slow replica",
    note: () => "none slower than the median",
    evidence: ({replica, slowdown}) =>
      `${replica || "One replica"} took ${times(slowdown)} as long as the median replica for the same batch.`,
    advice: "Check that replica for a throttled or shared GPU, or for settings that differ from the others.",
  },
  long_request: {
    label: "its longest requests",
    change: "no_long_requests",
    title: "No long requests",
    phrase: "With its tokens spread more evenly",
    note: saving => `the same tokens, at most ${whole(saving.shortened_tokens)} each`,
    evidence: (saving, s) => `The longest ${hasEpisodes(s) ? "episode made" : "output was"} ` +
      `${counted(saving.longest_tokens, "token")}, and nine in ten had no more than ${whole(saving.shortened_tokens)}.`,
    advice: "Submit the next wave before this one ends, if training allows it, or lower max_tokens if the longest outputs are runaways.",
  },
  tools: {
    label: "its tools",
    change: "instant_tools",
    title: "Instant tools",
    phrase: "With instant tools",
    note: () => "no time between turns",
    evidence: (_, s) => `An episode spent ${duration(s.tool_seconds / s.episodes)} in tools on average, and replicas ` +
      `were busy for ${percent(1 - idleShare(s))} of their time.`,
    advice: "Make the tools faster, or run more episodes at once, so that the replicas have work meanwhile.",
  },
  arrivals: {
    label: "the pace at which it was sent",
    change: "sent_at_once",
    title: "Sent at once",
    phrase: "With every request sent at the start",
    note: saving => `not over ${duration(saving.arrival_seconds)}`,
    evidence: saving => `The last one arrived after ${duration(saving.arrival_seconds)}.`,
    advice: "Raise the trainer's limit on concurrent requests or connections. tailgate queues what the engines cannot take.",
  },
  decoding: {
    label: "the speed of decoding",
    change: "speculation",
    title: "Speculation",
    phrase: "With speculation",
    note: saving => `drafts of ${counted(saving.depth, "token")}; an upper estimate`,
    evidence: () => "No other change stands out.",
    advice: "Switch on the engines' own speculation.",
  },
};

const DOUBTS = {
  errors: s => `${whole(s.unfinished)} of its ${counted(s.requests, "request")} failed or got aborted.`,
  few_requests: () => "Fewer than 8 of its requests generated anything.",
  missing_records: () => "Some of its records are missing, so it cannot be simulated. A filter may have left them out.",
  shared_fleet: s => `Other waves had ${percent(s.shared_load)} of the batches that it ran in, so it cannot be simulated alone.`,
  too_large: () => "It is too large to simulate.",
  not_reproduced: (s, verdict) => "The simulator does not reproduce it: " +
    (known(verdict.simulated_seconds) ? `it gives ${duration(verdict.simulated_seconds)}` : "it gives a far longer time") +
    `, and is off by ${percent(verdict.call_error)} on a typical call. ` +
    "A sync, a stall, a change in the fleet or other load on the engines can cause that.",
  no_clear_saving: (s, verdict) => "In the simulator no single change clearly saves more than " +
    `${duration(verdict.noise_seconds)}, which is within its error and the luck of placement.`,
};

const savingOf = (verdict, change) => verdict?.savings.find(saving => saving.change === change);

function explainVerdict({verdict, summary: s, cause: key, name}) {
  const cause = CAUSES[key];
  if (!verdict)
    return {
      ending: "",
      reason: `A report simulates only the slowest wave and the latest ones. For this one's verdict, filter by the wave “${name}”.`,
    };
  if (!cause) return {ending: ": too little to judge", reason: DOUBTS[verdict.too_little_to_judge](s, verdict)};
  const saving = savingOf(verdict, cause.change), more = savingOf(verdict, "more_replicas");
  const against = more?.stands_out && more.saved_seconds > saving.saved_seconds ? ", over half of what twice the replicas would" : "";
  return {
    ending: `, bound by ${cause.label}`,
    reason: `${cause.phrase} it would have taken ${duration(saving.seconds)} in the simulator, which saves ` +
      `${share(s, saving.saved_seconds)}${against}. ${cause.evidence(saving, s)}`,
    advice: cause.advice + (key === "long_request" && s.straggler.queued_seconds > 0.1 * s.wall_seconds ?
      " The straggler also started late: send X-Tailgate-Predicted-Tokens, or keep the length history between runs, so that long requests go first." : ""),
  };
}

/* A bar for each saving that stands out, and one line for the rest. */
function drawSavings(wave) {
  const {verdict, summary: s} = wave ?? {}, savings = verdict?.savings ?? [];
  const keyOf = saving => Object.keys(CAUSES).find(key => CAUSES[key].change === saving.change);
  const rows = savings.filter(saving => saving.stands_out).map(saving => {
    const cause = CAUSES[keyOf(saving)], bar = element("i", {});
    bar.style.cssText = `width: ${100 * saving.saved_seconds / s.wall_seconds}%; background: var(--${keyOf(saving)})`;
    return element(
      "div", {className: keyOf(saving) === wave.cause ? "cause" : ""},
      element("span", {}, cause.title, " ", element("small", {}, cause.note(saving, s))), element("u", {}, bar),
      element("span", {}, `saves ${duration(saving.saved_seconds)} (${share(s, saving.saved_seconds)})`));
  });
  const rest = savings.filter(saving => !saving.stands_out).map(saving => {
    const {title} = CAUSES[keyOf(saving)];
    return `${title[0].toLowerCase()}${title.slice(1)} ${share(s, Math.max(saving.saved_seconds, 0))}`;
  });
  byId("savings").replaceChildren(...rows, ...!savings.length ? [] : [element(
    "p", {},
    "Simulated, one change at a time, and scaled to the measured time. " +
      `Unchanged, the simulated wave takes ${duration(verdict.simulated_seconds)}.` +
      (rest.length ? ` Within the noise: ${rest.join(", ")}.` : ""))]);
}
