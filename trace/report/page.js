/* Puts the page together. The reader's choice of wave is in the address, so it outlasts a refresh and can be shared. */
const REFRESH_MS = 3000;
const FETCH_TIMEOUT_MS = 60000;
const SYNCS_LISTED = 8;

let report = readReport(document);

/* A wave that was chosen before any of its requests ended had no serial yet. */
function chosenWave() {
  const key = new URLSearchParams(location.hash.slice(1)).get("wave");
  return report.waves.find(wave => wave.key === key) ??
    report.waves.findLast(wave => JSON.stringify([wave.instance, wave.name, null]) === key);
}

function choose(wave) {
  if (wave) location.hash = new URLSearchParams({wave: wave.key});
}

function waveTitle(wave) {
  const start = report.starts.length > 1 && `start ${report.starts.indexOf(wave.instance) + 1}`;
  const notes = [wave.evaluation && "evaluation", start].filter(Boolean);
  return notes.length ? `${wave.name} (${notes.join(", ")})` : wave.name;
}

function drawPicker(wave) {
  const {waves, slowest} = report, index = waves.indexOf(wave), select = byId("wave");
  select.replaceChildren(
    new Option("Latest wave", ""),
    ...waves
      .map(
        one => new Option(
          `${waveTitle(one)} · ${duration(one.seconds)}${one === slowest ? " · slowest" : ""}${
            one.running ? " · running" : ""}`,
          one.key))
      .reverse());
  select.value = chosenWave()?.key ?? "";
  select.onchange = () => select.value ? choose(waves.find(one => one.key === select.value)) : location.hash = "";
  for (const [id, target] of [["earlier", waves[index - 1]], ["later", waves[index + 1]], ["slowest", slowest]])
    Object.assign(byId(id), {disabled: !target || target === wave, onclick: () => choose(target)});
  byId("slowest").hidden = !slowest || waves.length < 2;
  if (slowest) byId("slowest").textContent = `Slowest: wave ${waveTitle(slowest)} (${duration(slowest.seconds)})`;
}

function drawVerdict(wave, verdict) {
  const s = wave?.summary;
  byId("verdict").style.setProperty("--cause", `var(--${wave?.cause ?? "unknown"})`);
  byId("about").textContent = !wave ? "" : [
    `Wave ${waveTitle(wave)}`,
    moment(wave.began),
    s && counted(s.replicas, "replica"),
    s?.policy && `policy ${s.policy}`,
    s?.version && `version ${s.version}`,
  ].filter(Boolean).join(" · ");
  byId("headline").textContent = verdict.headline;
  byId("reason").textContent = verdict.reason;
  drawSavings(wave);
  byId("details").replaceChildren(...verdict.details.filter(Boolean).flatMap(([term, text]) =>
    [element("dt", {}, term), element("dd", {}, text)]));
  byId("figures").replaceChildren(...verdict.figures.map(([term, value, note]) =>
    element("div", {}, element("dt", {}, term), element("dd", {}, element("b", {}, value), note))));
}

function drawSyncs() {
  const row = (tag, cells, className = "") => element("tr", {className}, ...cells.map(text => element(tag, {}, text)));
  byId("syncs").hidden = !report.syncs.length;
  byId("syncs").lastElementChild.replaceChildren(
    row("th", ["Began", "Version", "Mode", "Outcome", "Admission closed", "Phases"]),
    ...report.syncs.slice(-SYNCS_LISTED)
      .reverse()
      .map(
        sync => row(
          "td",
          [
            moment(sync.began),
            sync.version,
            sync.mode,
            sync.error ? `${sync.outcome}: ${sync.error}` : sync.outcome,
            duration(sync.closed_seconds),
            sync.phases.map(([name, seconds]) => `${name ?? UNKNOWN} ${duration(seconds)}`).join(", "),
          ],
          sync.outcome === "committed" ? "" : "failed")));
}

function draw() {
  const wave = chosenWave() ?? report.trend.at(-1), main = document.querySelector("main");
  main.style.minHeight = `${main.offsetHeight}px`; /* or the page would shrink for a moment, and lose its scroll */
  byId("tip").hidden = true;
  byId("picker").hidden = byId("charts").hidden = !wave;
  if (wave) {
    const detail = readDetail(report, wave);
    drawPicker(wave);
    drawVerdict(wave, wave.summary ? judgeFinished(wave, detail) : judgeOpen(report, wave, detail));
    drawTimeline(report, wave, detail);
    drawEpisodes(wave, detail);
    drawSteps(wave, detail);
    drawLengths(wave, detail);
    drawTrend(report, wave, choose);
  } else {
    drawVerdict(wave, judgeNothing(report));
  }
  drawSyncs();
  main.style.minHeight = "";
  byId("footer").textContent = `tailgate ${report.release} · ${counted(report.records, "record")}` +
    `${report.filtered ? ", filtered" : ""}${
                                 known(report.last_time) ? ` · the last at ${moment(report.last_time)}` : ""}`;
}

/* Each refresh makes the daemon read its whole store, so a slow one is followed by a longer pause. */
async function refresh() {
  const began = performance.now();
  if (!document.hidden) {
    try {
      const reply = await fetch(location.href, {cache: "no-store", signal: AbortSignal.timeout(FETCH_TIMEOUT_MS)});
      if (!reply.ok) throw new Error(`status ${reply.status}`);
      const fresh = readReport(new DOMParser().parseFromString(await reply.text(), "text/html"));
      if (stateOf(fresh) !== stateOf(report) && !pickerIsOpen()) {
        report = fresh;
        draw();
      }
      showLive("● Live", "");
    } catch (error) {
      showLive(`○ Not updating (${error.message}); trying again`, "lost");
    }
  }
  setTimeout(refresh, Math.max(REFRESH_MS, Math.min(4 * (performance.now() - began), FETCH_TIMEOUT_MS)));
}

/* The daemon judges a few more of the older waves with each refresh. */
function stateOf({records, last_time, waves}) {
  return `${records} ${last_time} ${total(waves, wave => !!wave.verdict)}`;
}

function pickerIsOpen() {
  return CSS.supports("selector(:open)") && byId("wave").matches(":open");
}

function showLive(textContent, className) {
  Object.assign(byId("live"), {hidden: false, textContent, className});
}

draw();
addEventListener("hashchange", draw);
let drawnWidth = innerWidth;
addEventListener("resize", () => requestAnimationFrame(() => {
  if (drawnWidth !== innerWidth) draw();
  drawnWidth = innerWidth;
}));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
if (location.protocol.startsWith("http") && location.pathname.endsWith("/tailgate/")) {
  showLive("● Live", "");
  setTimeout(refresh, REFRESH_MS);
}
