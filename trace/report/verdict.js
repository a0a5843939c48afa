/* The top of the page in words: a wave's headline, details and figures. savings.js explains what bound it. */
const share = (summary, seconds) => percent(seconds / summary.wall_seconds);
const idleShare = s => s.idle_replica_seconds / (s.replicas * s.wall_seconds);

function describeStraggler(last, request) {
  return `Request ${whole(last.serial)} of group “${last.group}” ended last` +
    (last.replica ? `, on ${last.replica}. ` : ", and never ran. ") +
    `It made ${request?.estimated ? "an estimated " : ""}${counted(last.output_tokens, "token")}` +
    (known(last.predicted_tokens) ? ` (${whole(last.predicted_tokens)} predicted)` : "") +
    ` in ${duration(last.run_seconds)}` +
    (last.queued_seconds >= 0.05 ? `, after waiting ${duration(last.queued_seconds)}.` : ", without waiting.") +
    (request?.truncated ? " It stopped at its length limit." : "");
}

function describeWhole(reasons) {
  const part = share => share < 0.005 ? "under 1%" : percent(share);
  const each = reasons.map(({because, share, remedy}) =>
    ` For ${part(share)}, the reason is: ${because ?? UNKNOWN}.${remedy ? ` To change that, ${remedy}.` : ""}`);
  return `tailgate could neither park nor move ${part(total(reasons, reason => reason.share))} of the requests.` +
    each.join("");
}

function describeBound(s) {
  if (s.lower_bound_basis === "wall") return "no lower bound known";
  const figure = duration(s.lower_bound_seconds).replaceAll(" ", "\u00a0");
  return s.lower_bound_basis === "pace" ? `≈ ${figure} at its best pace` : `lower bound ≈ ${figure}`;
}

function judgeFinished(wave, detail) {
  const s = wave.summary, {ending, reason, advice} = explainVerdict(wave);
  return {
    headline: `This wave took ${duration(wave.seconds)}${ending}`,
    reason,
    details: [
      advice && ["What to try", advice],
      speculationDetail(wave),
      known(s.straggler.serial) && ["Straggler", describeStraggler(s.straggler, detail.straggler)],
      ...episodeDetails(s),
      s.whole.length > 0 && ["Not cut", describeWhole(s.whole)],
      s.unfinished > 0 && ["Unfinished", `${counted(s.unfinished, "request")} failed or got aborted.`],
    ],
    figures: [
      ["Wall time", duration(wave.seconds), describeBound(s)],
      ["Requests", whole(s.requests), `${counted(s.groups, "group")}, ${whole(s.truncations)} truncated`],
      ...episodeFigures(s),
      outputFigure(wave, s.output_tokens),
      ["Last 10%", duration(s.tail_seconds), `${share(s, s.tail_seconds)} of the wave`],
      ["Idle", percent(idleShare(s)), `${duration(s.idle_replica_seconds)} over all replicas`],
      ["Imbalance", times(s.imbalance), "busiest replica to mean"],
      ["Prediction error", times(s.prediction_error), "typical, either way"],
    ],
  };
}

function outputFigure(wave, tokens) {
  const estimated = wave.estimated_requests;
  return ["Output tokens", `${estimated ? "≈ " : ""}${brief(tokens)}`,
          estimated ? `${counted(estimated, "count")} estimated` : `${brief(tokens / wave.seconds || 0)} a second`];
}

function judgeOpen(report, wave, detail) {
  const latest = detail.lanes.filter(lane => lane.points.length)
    .map(lane => ({lane, ...lane.points.findLast(point => !point.exact) ?? lane.points.at(-1)}));
  const busy = latest.filter(point => point.running > 0), fullest = best(busy, point => -point.running);
  const longest = best(detail.requests, request => -request.tokens);
  const before = report.waves.findLast(other =>
    CAUSES[other.cause] && other.evaluation === wave.evaluation && other.began <= wave.began);
  const why = wave.running ? "The verdict comes when the wave ends."
    : report.filtered ? "The filter may have left out the wave record, which the verdict needs."
    : "The daemon stopped before the wave ended, or the record was dropped.";
  return {
    headline: wave.running ? `This wave is still running, ${duration(wave.seconds)} in` : "This wave has no verdict",
    reason: `${counted(wave.requests, "request")} had ended by ${moment(wave.ended)}. ${why}`,
    details: [
      fullest &&
        [
          "At the last step",
          `${counted(total(busy, point => point.running), "request")} ran on ` +
            `${whole(busy.length)} of ${counted(latest.length, "replica")}, with the largest batch (${
              whole(fullest.running)}) on ` +
            `${fullest.lane.name}. ${whole(best(latest, point => -point.time)?.held)} waited in tailgate, and ` +
            `${whole(total(latest, point => point.waiting))} in the engines.`
        ],
      longest &&
        [
          "Longest so far",
          `Request ${whole(longest.serial)} of group “${longest.group}”, with ` +
            `${counted(longest.tokens, "token")}.`
        ],
      before &&
        [
          "Last finished",
          `Wave ${before.name} took ${duration(before.seconds)}, bound by ${CAUSES[before.cause].label}.`
        ],
    ],
    figures: [
      ["Time so far", duration(wave.seconds), "to its last record"],
      ["Requests ended", whole(wave.requests), `on ${counted(detail.lanes.length, "replica")}`],
      outputFigure(wave, wave.output_tokens),
    ],
  };
}

function judgeNothing(report) {
  return {
    headline: "No waves yet",
    reason: report.records ? `None of the ${counted(report.records, "record")} here belongs to a wave.`
      : "There are no records here. Send generation requests through tailgate, or check the store and the filters.",
    details: [],
    figures: [],
  };
}
