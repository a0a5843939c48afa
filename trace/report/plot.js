/* A figure: its legend, a canvas with axes, a note, and a tip that follows the pointer. */
const color = name => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

/* A scale maps values to 0..1, and offers about `count` ticks. */
function linearScale(high, label, steps = [1, 2, 5].map(n => n * 10 ** Math.floor(Math.log10(high / 5)))) {
  const ticks = count => {
    const step = [...steps, steps.at(-1) * 2].find(step => high / step <= count) ?? high;
    return Array.from({length: Math.floor(high / step + 1e-9) + 1 || 0}, (_, i) => i * step);
  };
  return {at: value => value / high, label, ticks};
}

function timeScale(seconds) {
  const steps = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200];
  return linearScale(seconds > 0 ? seconds : 1, duration, seconds > 5 ? steps : undefined);
}

function logScale(low, high) {
  const ticks = [1, 10, 100, 1e3, 1e4, 1e5, 1e6].flatMap(n => high / low > 3000 ? [n] : [n, 3 * n]);
  return {at: value => Math.log(value / low) / Math.log(high / low), label: brief,
          ticks: () => ticks.filter(tick => tick >= low && tick <= high)};
}

/* Each entry of `legend` is [text, colour, shape], or false. */
function resetFigure(id, legend, note) {
  const figure = byId(id);
  const entries = legend.filter(Boolean).map(([text, tone, className = ""]) =>
    element("span", {}, element("i", {className, style: `color: var(--${tone})`}), text));
  figure.replaceChildren(
    figure.firstElementChild, element("div", {className: "legend"}, ...entries), element("p", {}, note));
  return figure;
}

function showTip(event, text) {
  const tip = byId("tip");
  tip.hidden = !text;
  tip.textContent = text ?? "";
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 24))}px`;
  tip.style.top =
    `${event.clientY + (event.clientY + tip.offsetHeight + 20 < innerHeight ? 16 : -tip.offsetHeight - 10)}px`;
}

class Plot {
  constructor(figure, {height, x, y, left = 52, right = 20, top = 10}) {
    this.canvas = element("canvas", {role: "img", ariaLabel: figure.firstElementChild.textContent});
    this.canvas.style.height = `${top + height + 24}px`;
    figure.lastElementChild.before(this.canvas);
    const outer = this.canvas.clientWidth, density = Math.min(devicePixelRatio, 2);
    Object.assign(this.canvas, {width: outer * density, height: (top + height + 24) * density});
    Object.assign(
      this, {left, top, height, width: Math.max(outer - left - right, 1), pen: this.canvas.getContext("2d")});
    this.colors = {};
    this.pen.scale(density, density);
    this.pen.translate(left, top);
    this.pen.font = "11px system-ui, sans-serif";
    this.pen.textBaseline = "middle";
    this.x = value => x.at(value) * this.width;
    this.y = value => (1 - y.at(value)) * height;
    for (const tick of x?.ticks(this.width / 75) ?? []) {
      this.box(this.x(tick), 0, 1, height + 4, "rule");
      this.text(x.label(tick), this.x(tick), height + 14, "center");
    }
    for (const tick of y?.ticks(6) ?? []) {
      this.box(0, this.y(tick), this.width, 1, "rule");
      this.text(y.label(tick), -8, this.y(tick), "right");
    }
  }

  use(tone, alpha = 1) {
    this.pen.fillStyle = this.pen.strokeStyle = this.colors[tone] ??= color(tone);
    this.pen.globalAlpha = alpha;
  }

  box(x, y, width, height, tone, alpha) {
    this.use(tone, alpha);
    this.pen.fillRect(x, y, width, height);
  }

  /* Too long a text loses its beginning, since names differ at their end. */
  text(text, x, y, align, tone = "soft", room = Infinity) {
    this.use(tone);
    this.pen.textAlign = align;
    for (let kept = Math.min(text.length, 60); kept > 1 && this.pen.measureText(text).width > room;)
      text = `…${text.slice(-(--kept))}`;
    this.pen.fillText(text, x, y);
  }

  /* Each of `paths` is a list of [x, y]. */
  lines(paths, tone, {alpha = 1, width = 1, dashed = false} = {}) {
    this.use(tone, alpha);
    this.pen.lineWidth = width;
    this.pen.setLineDash(dashed ? [4, 3] : []);
    this.pen.beginPath();
    for (const path of paths) path.forEach(([x, y], i) => i ? this.pen.lineTo(x, y) : this.pen.moveTo(x, y));
    this.pen.stroke();
    this.pen.setLineDash([]);
  }

  dot(x, y, radius, tone, alpha, hollow) {
    this.use(tone, alpha);
    this.pen.lineWidth = 1;
    this.pen.beginPath();
    this.pen.arc(x, y, radius, 0, 2 * Math.PI);
    if (hollow) this.pen.stroke();
    else this.pen.fill();
  }

  /* What is drawn from here on stays between the two ends of the x axis. */
  clip() {
    this.pen.beginPath();
    this.pen.rect(0, -this.top, this.width + 1, this.top + this.height + 2);
    this.pen.clip();
  }

  /* `describe(x, y)` gives the tip's text, if there is any. */
  hover(describe) {
    this.canvas.onpointermove = event => showTip(event, describe(event.offsetX - this.left, event.offsetY - this.top));
    this.canvas.onpointerleave = event => showTip(event);
  }
}
