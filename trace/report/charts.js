/* The charts of one wave, and the trend across waves. */
function describeRequest(request) {
  return `Request ${whole(request.serial)}, group ${request.group}\n` +
    `${counted(request.tokens, "token")}${request.estimated ? " (estimated)" : ""}, ${
           whole(request.predicted)} predicted` +
    (known(request.episode) ? `\n${describeTurn(request)}` : "") +
    (request.truncated ? "\nStopped at its length limit" : "") +
    (request.placements > 1 ? `\nPlaced ${request.placements} times` : "");
}

function describeSync(sync) {
  return `Sync to version ${sync.version}: ${sync.outcome}, admission closed for ${duration(sync.closed_seconds)}`;
}

function sampleNote(wave) {
  return wave.rows.length < wave.requests ?
    `Sampled: ${whole(wave.rows.length)} of ${
      counted(wave.requests, "request")}, with the longest and the last to end always among them. ` :
    "";
}

/* Within its replica's band each call has a line of its own, ordered by when it ended, so the tail stands out. */
function drawTimeline(report, wave, detail) {
  const {lanes, straggler} = detail;
  if (!detail.requests.some(request => request.lane))
    return resetFigure("timeline", [], wave.running ? "No request has ended yet." : "No placements were recorded.");
  const syncs = report.syncs.filter(sync => sync.began < wave.ended && sync.ended > wave.began);
  const figure = resetFigure(
    "timeline", [["a request", "data"], straggler && ["the straggler", "straggler"], syncs.length && ["sync", "sync"]],
    sampleNote(wave) + (wave.running ? "A request appears when it ends." : ""));
  const band = Math.max(Math.min(Math.floor(400 / lanes.length), 64), lanes.length > 48 ? 3 : 14);
  const labelled = band >= 14, gap = labelled ? Math.ceil(band / 9) : 0, inner = band - gap;
  const roomy = figure.clientWidth > 700, left = roomy ? 150 : 90;
  const plot = new Plot(
    figure, {height: band * lanes.length, x: timeScale(wave.seconds), left, right: roomy && labelled ? 90 : 20});
  const marked = lanes.indexOf(detail.stragglerLane), stride = labelled ? 1 : Math.ceil(24 / band);
  lanes.forEach((lane, row) => {
    const middle = row * band + inner / 2, crowds = !labelled && marked >= 0 && Math.abs(row - marked) * band < 12;
    if (row === marked || (row % stride === 0 && !crowds))
      plot.text(
        lane.name.replace(/^https?:\/\//, ""), -8, middle, "right", row === marked ? "straggler" : "ink", left - 10);
    if (roomy && labelled && known(lane.tokens))
      plot.text(`${brief(lane.tokens)} tokens`, plot.width + 88, middle, "right");
  });
  plot.clip();
  for (const sync of syncs)
    plot.box(
      plot.x(sync.began - wave.began), 0, Math.max(plot.x(sync.ended - sync.began), 1), plot.height, "sync", 0.2);
  const onTop = [];
  lanes.forEach((lane, row) => {
    plot.box(0, row * band, plot.width, inner, "soft", 0.06);
    plot.box(
      0, row * band, plot.x(lane.done), inner, "data", 0.12); /* exact, even if the sample misses the last call */
    const pitch = inner / lane.bars.length, thickness = pitch > 3 ? Math.min(pitch - 1, 8) : Math.max(pitch, 1);
    lane.bars.sort((a, b) => b.to - a.to).forEach((bar, i) => {
      bar.y = row * band + Math.min(i * pitch, inner - thickness);
      plot.box(
        plot.x(bar.from), bar.y, Math.max(plot.x(bar.to - bar.from), 1), thickness, "data",
        Math.max(Math.min(pitch * 1.5, 0.85), 0.4));
      if (bar.request === straggler) onTop.push([bar, Math.max(thickness, 2.5)]);
    });
  });
  for (const [bar, thickness] of onTop)
    plot.box(plot.x(bar.from), bar.y, Math.max(plot.x(bar.to - bar.from), 2), thickness, "straggler");
  plot.hover((x, y) => {
    const lane = lanes[Math.floor(y / band)];
    if (!lane) return;
    const bar =
      best(lane.bars, bar => x >= plot.x(bar.from) - 2 && x <= plot.x(bar.to) + 2 ? Math.abs(bar.y - y) : NaN);
    return `${lane.name}\n` +
      (bar ?
         `${describeRequest(bar.request)}\nRan from ${duration(bar.from)} to ${duration(bar.to)}` :
         `${counted(lane.calls, "placement")}, ${counted(lane.tokens, "token")}\nLast ended at ${duration(lane.done)}`);
  });
}

/* Without step records, the batch is the count of placements that were open. */
function batchFromBars(wave, lane) {
  const weight = lane.calls ? lane.calls / lane.bars.length : wave.requests / wave.rows.length;
  return Array.from({length: 201}, (_, i) => {
    const time = wave.seconds * i / 200;
    return {time, running: weight * total(lane.bars, bar => bar.from <= time + 0.001 && time < bar.to), measured: {}};
  });
}

/* An estimate cannot see a preemption, so next to measurements it would only make the line jump to and fro. */
function preferMeasured({points, field}, nearSeconds) {
  const given = points.filter(point => known(point[field]));
  const measured = given.filter(point => point.measured[field]);
  let passed = 0;
  return given.filter(point => {
    if (point.measured[field]) return ++passed;
    return !(measured[passed]?.time - measured[passed - 1]?.time < nearSeconds);
  });
}

/* Each series is {name, points, field, tone}. A stretch is solid if the value that it leads to was measured. */
function drawSeries(id, wave, series, {label, least, legend, note}) {
  series = series.map(one => ({...one, points: preferMeasured(one, wave.seconds / 10)}))
    .filter(one => one.points.length).sort((a, b) => (a.tone !== "data") - (b.tone !== "data"));
  if (!series.length)
    return resetFigure(
      id, [],
      wave.lanes_dropped ? "The steps of this older wave were left out. Filter by its name to see them." :
                           "No step records give this.");
  const estimates = series.some(one => one.points.some(point => !point.measured[one.field]));
  const figure = resetFigure(id, [...legend, estimates && ["estimated (solid is measured)", "soft", "dashed"]], note);
  const high =
    greatest(series, one => greatest(one.points, point => point.time <= wave.seconds && point[one.field]), least);
  const plot = new Plot(figure, {height: 190, x: timeScale(wave.seconds), y: linearScale(high * 1.04, label)});
  plot.clip();
  for (const {points, field, tone} of series) {
    const place = point => [plot.x(point.time), plot.y(point[field])];
    const solid = [], dashed = [];
    let current;
    points.forEach((point, i) => {
      const paths = point.measured[field] ? solid : dashed;
      if (paths !== current) paths.push(i ? [place(points[i - 1])] : []);
      paths.at(-1).push(place(point));
      current = paths;
    });
    const look =
      tone === "data" ? {alpha: Math.max(Math.min(2 / Math.sqrt(series.length), 0.8), 0.15), width: 1.2} : {width: 1.8};
    plot.lines(solid, tone, look);
    plot.lines(dashed, tone, {...look, dashed: true});
    if (points.length === 1) plot.dot(...place(points[0]), 3, tone, 1, !points[0].measured[field]);
  }
  plot.hover((x, y) => {
    const nearest = series.map(one => ({one, point: best(one.points, point => Math.abs(plot.x(point.time) - x))}));
    const {one, point} = best(nearest, ({one, point}) => point && Math.abs(plot.y(point[one.field]) - y)) ?? {};
    return point && `${one.name}\n${label(point[one.field])} at ${duration(point.time)}, ` +
      (point.exact ? "exact" : point.measured[one.field] ? "measured" : "estimated");
  });
}

function drawSteps(wave, detail) {
  const {lanes, stragglerLane, hasSteps, hasExactSteps} = detail;
  const perReplica = (field, points = lane => lane.points) => lanes.map(
    lane => ({name: lane.name, points: points(lane), field, tone: lane === stragglerLane ? "straggler" : "data"}));
  const legend = [["a replica", "data"], stragglerLane && ["the straggler's", "straggler"]];
  const thinned = wave.bucket_seconds > Math.max(wave.seconds / 100, 0.01) ?
    ` Thinned to one step in ${duration(wave.bucket_seconds)}.` :
    "";
  byId("step-time").hidden = byId("prefill").hidden = !hasExactSteps;
  const fromBars = lane => lane.bars.length && wave.seconds > 0 ? batchFromBars(wave, lane) : [];
  drawSeries("batch", wave, perReplica("running", hasSteps ? undefined : fromBars), {
    label: whole,
    least: 5,
    legend,
    note: hasSteps ? `Requests that each engine was decoding.${thinned}` :
                     `No step records: counted from the placements above${
                       wave.summary ? "" : ", so unfinished requests are missing"}.`,
  });
  const sized = lanes.some(lane => lane.points.some(point => known(point.kv)));
  drawSeries("kv", wave, perReplica(sized ? "kv" : "context"), sized
    ? {label: percent, least: 1, legend, note: `The share of each engine's KV memory in use.${thinned}`}
    : {label: brief, least: 5, legend, note: `Context tokens, since the size of the KV memory is unknown.${thinned}`});
  const held = {
    name: "In tailgate",
    points: lanes.flatMap(lane => lane.points).sort((a, b) => a.time - b.time),
    field: "held",
    tone: "ink"
  };
  drawSeries("waiting", wave, [...perReplica("waiting"), held], {
    label: whole, least: 5, legend: [["in tailgate", "ink"], ...legend],
    note: `Requests in tailgate's queue, and in each engine's own.${thinned}`,
  });
  if (!hasExactSteps) return;
  const source = `Exact, from inside the engine. Each point is the mean over ${duration(wave.bucket_seconds)}.`;
  const stepTime = ms => ms < 1000 ? `${+ms.toPrecision(3)} ms` : duration(ms / 1000);
  drawSeries("step-time", wave, perReplica("stepTime"),
             {label: stepTime, least: 0.5, legend, note: `The time of a model step. ${source}`});
  drawSeries("prefill", wave, perReplica("prefill"),
             {label: brief, least: 5, legend, note: `Tokens prefilled in a model step. ${source}`});
}

function drawLengths(wave, {requests, straggler}) {
  const shown = requests.filter(request => request.tokens > 0 && request.predicted > 0);
  if (!shown.length) return resetFigure("lengths", [], "No ended request has a prediction.");
  const figure = resetFigure("lengths", [
    ["a request", "data", "dot"], straggler && ["the straggler", "straggler", "dot"],
    shown.some(request => request.estimated) && ["count estimated", "data", "ring"],
  ], `${sampleNote(wave)}Output tokens, predicted across and actual upwards. Above the line is longer than predicted.`);
  const low = 0.8 / greatest(shown, request => 1 / Math.min(request.tokens, request.predicted));
  const high = Math.max(1.25 * greatest(shown, request => Math.max(request.tokens, request.predicted)), 4 * low);
  const plot = new Plot(figure, {height: 190, x: logScale(low, high), y: logScale(low, high)});
  const place = request => [plot.x(request.predicted), plot.y(request.tokens)];
  const alpha = Math.max(Math.min(9 / Math.sqrt(shown.length), 0.7), 0.08), radius = shown.length > 2000 ? 1.5 : 2.4;
  for (const request of shown)
    plot.dot(...place(request), radius, "data", alpha * (request.estimated ? 1.4 : 1), request.estimated);
  plot.lines([[[0, plot.height], [plot.width, 0]]], "soft");
  if (shown.includes(straggler)) plot.dot(...place(straggler), 4.5, "straggler", 1, straggler.estimated);
  plot.hover((x, y) => {
    const distance = request => Math.hypot(plot.x(request.predicted) - x, plot.y(request.tokens) - y);
    const request = best(shown, distance);
    return distance(request) < 12 ? describeRequest(request) : undefined;
  });
}

function drawTrend(report, selected, choose) {
  const waves = report.trend, left = report.waves.length - waves.length, causes = new Set(waves.map(wave => wave.cause));
  const failed = sync => sync.outcome !== "committed";
  const figure = resetFigure(
    "trend",
    [
      ...Object.entries(CAUSES).map(([key, cause]) => causes.has(key) && [`bound by ${cause.label}`, key]),
      causes.has("unknown") && ["no verdict", "unknown"],
      waves.some(wave => wave.summary) && ["lower bound (estimated)", "ink"],
      report.syncs.length && ["sync", "sync", "dot"],
      report.syncs.some(failed) && ["sync not committed", "slow_replica", "ring"],
      report.starts.length > 1 && ["daemon restarted", "soft", "dashed"],
    ],
    "Wall time of each wave. Click one to open it." +
      (left ? ` This leaves out ${counted(left, "evaluation wave")}, which the list above has.` : "") +
      (report.waves_seen > report.waves.length ?
         ` These are ${whole(waves.length)} of ${whole(report.waves_seen)}: the slowest and the latest.` :
         ""));
  const plot =
    new Plot(figure, {height: 150, y: timeScale(1.05 * greatest(waves, wave => wave.seconds)), left: 70, top: 20});
  const slot = Math.min(plot.width / waves.length, 110), width = slot > 4 ? slot * 0.64 : slot,
        stride = Math.ceil(80 / slot);
  waves.forEach((wave, i) => {
    const x = (i + 0.5) * slot, top = Math.min(plot.y(wave.seconds || 0), plot.height - 1);
    if (wave === selected) plot.box(x - Math.max(slot, 5) / 2, 0, Math.max(slot, 5), plot.height, "soft", 0.16);
    plot.box(x - width / 2, top, width, plot.height - top, wave.cause, wave === selected ? 1 : 0.7);
    if (wave.summary?.lower_bound_basis !== "wall")
      plot.box(x - width / 2, plot.y(wave.summary?.lower_bound_seconds) - 1, width, 2, "ink");
    if (i % stride === 0) plot.text(wave.name, x, plot.height + 14, "center", wave === selected ? "ink" : "soft", 72);
    if (i && wave.instance !== waves[i - 1].instance)
      plot.lines([[[i * slot, 0], [i * slot, plot.height]]], "soft", {dashed: true});
  });
  const marks = report.syncs.map(sync => ({sync, x: slot * total(waves, wave => wave.began <= sync.began)}));
  for (const {sync, x} of marks) {
    if (slot > 12) plot.box(x - 0.5, -8, 1, plot.height + 8, "sync", 0.35);
    plot.dot(x, -10, failed(sync) || slot > 12 ? 3.5 : 1.5, failed(sync) ? "slow_replica" : "sync", 1, failed(sync));
  }
  plot.hover((x, y) => {
    if (y < 0)
      return marks.filter(mark => Math.abs(mark.x - x) < 6).slice(-4).map(mark => describeSync(mark.sync)).join("\n");
    const wave = waves[Math.floor(x / slot)];
    return wave &&
      `${wave.name}: ${duration(wave.seconds)}${CAUSES[wave.cause] ? `\nBound by ${CAUSES[wave.cause].label}` : ""}`;
  });
  plot.canvas.onclick = event => choose(waves[Math.floor((event.offsetX - plot.left) / slot)]);
}
