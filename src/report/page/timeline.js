// @ts-check
// The levels of a watched run on one time axis, and the holders that the heap is stacked by.

const COLOURS = ["#d55e00", "#0072b2", "#009e73", "#e69f00", "#cc79a7", "#56b4e9", "#8c6bb1", "#a6a600", "#a0522d"];
const RESIDENT = "Resident memory, less what the reports took";
const REST_COLOUR = "#8a919c";

/** @param {string} name */
function cssColour(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(name);
}

/** @param {number} seconds */
function duration(seconds) {
  const [unit, length] = seconds >= 7200 ? ["h", 3600] : seconds >= 300 ? ["min", 60] : ["s", 1];
  return `${+(seconds / length).toFixed(2)} ${unit}`;
}

/** @param {{title: string, watch: Watch, layers: Layer[], isInBytes: boolean, height: number, at: number, onMove: (at: number) => void}} _ */
function Chart({ title, watch, layers, isInBytes, height, at, onMove }) {
  const [place, plot] = [useRef(), useRef()];
  useEffect(() => {
    const axis = { stroke: () => cssColour("--dim"), grid: { stroke: () => cssColour("--line"), width: 1 }, ticks: { show: false } };
    const powers = Array.from({ length: 44 }, (_, power) => 2 ** power);
    /** @param {(value: number) => string} format @returns {(plot: unknown, ticks: number[]) => string[]} */
    const labels = (format) => (_, ticks) => ticks.map(format);
    const chart = new uPlot(
      {
        width: place.current.clientWidth,
        height,
        legend: { show: false },
        cursor: { y: false, points: { show: false }, drag: { x: false } },
        padding: [8, 18, 0, 0],
        scales: { x: { time: false }, y: { range: (/** @type {unknown} */ _, /** @type {number} */ __, /** @type {number} */ most) => [0, most * 1.05 || 1] } },
        axes: [
          { ...axis, size: 28, values: labels(duration) },
          { ...axis, size: 84, space: 26, incrs: powers, values: labels(isInBytes ? size : String) },
        ],
        series: [{}, ...layers.map(({ colour, fill }) => ({ stroke: colour, fill, width: 1.5, points: { show: false } }))],
        hooks: { setCursor: [() => chart.cursor.event && chart.cursor.idx != null && onMove(chart.cursor.idx)] },
      },
      [watch.seconds, ...layers.map((layer) => layer.levels)],
      place.current,
    );
    plot.current = chart;
    const resizing = new ResizeObserver(() => chart.setSize({ width: place.current.clientWidth, height }));
    resizing.observe(place.current);
    const [scheme, redraw] = [matchMedia("(prefers-color-scheme: dark)"), () => chart.redraw()];
    scheme.addEventListener("change", redraw);
    return () => {
      scheme.removeEventListener("change", redraw);
      resizing.disconnect();
      chart.destroy();
    };
  }, [layers]);
  useEffect(() => plot.current.setCursor({ left: plot.current.valToPos(watch.seconds[at], "x"), top: 0 }, false), [at, layers]);
  const level = layers[0].levels[at];
  const shown = level == null ? "not known" : isInBytes ? size(level) : level.toLocaleString("en");
  return html`<figure><figcaption>${title} <b>${shown}</b></figcaption><div class="plot" ref=${place} /></figure>`;
}

/**
 * The whole heap, and then each running total from the top down, so that the first holder is drawn last.
 * @param {Watch} watch @param {number} chosen @returns {Layer[]}
 */
function stackedLayers(watch, chosen) {
  let below = watch.heap.map(() => 0);
  const layers = watch.holders.map((holder, place) => {
    below = below.map((level, at) => Math.min(level + holder.series[at], watch.heap[at]));
    const colour = COLOURS[place];
    return { levels: below, colour, fill: place === chosen ? colour : `color-mix(in srgb, ${colour} 55%, #999)` };
  });
  return [{ levels: watch.heap, colour: REST_COLOUR, fill: `${REST_COLOUR}55` }, ...layers.reverse()];
}

/** @param {{watch: Watch, filter: string}} _ */
function Timeline({ watch, filter }) {
  const last = watch.seconds.length - 1;
  const [[at, setAt], [chosen, choose]] = [useState(last), useState(0)];
  const heap = useMemo(() => stackedLayers(watch, chosen), [chosen]);
  /** @type {[string, Layer[]][]} */
  const others = useMemo(() => {
    const all = { [RESIDENT]: watch.resident, Descriptors: watch.descriptors, Threads: watch.threads, "Async tasks": watch.tasks };
    const known = Object.entries(all).filter(([, levels]) => levels.some((level) => level != null));
    return known.map(([title, levels]) => [title, [{ levels, colour: COLOURS[1], fill: `${COLOURS[1]}22` }]]);
  }, []);
  /** @param {Holder} holder @param {number} place */
  const row = (holder, place) => html`
    <button class="holder" aria-pressed=${place === chosen} onClick=${() => choose(place)}>
      <svg width="12" height="12" aria-hidden="true"><rect width="12" height="12" rx="2" fill=${COLOURS[place]} /></svg>
      <code>${holder.label}</code>
      <span>${size(holder.series[at])} <span class="dim">(${change(holder.series[at] - holder.series[0])})</span></span>
      <span class=${holder.is_rising ? "bad" : "dim"}>${holder.is_rising ? "still rising" : holder.is_rising == null ? "steady" : "levelled off"}</span>
    </button>
    ${place === chosen && html`<pre class="path">${holder.description}</pre>`}`;
  const shared = { watch, at, onMove: setAt };
  return html`
    <${Chart} ...${shared} title="Live heap, by holder" layers=${heap} isInBytes height=${240} />
    <label class="time">At ${duration(watch.seconds[at])}
      <input type="range" min="0" max=${last} value=${at} onInput=${(/** @type {Typed} */ event) => setAt(+event.target.value)} />
    </label>
    <div class="holders">${watch.holders.map((it, place) => matches(filter, it.label, it.description) && row(it, place))}</div>
    <p class="dim">Grey is the rest of the heap. ${watch.reports > last + 1 && `The ${count(watch.reports, "report")} were thinned evenly to ${last + 1}.`}</p>
    ${others.map(([title, layers]) => html`<${Chart} ...${shared} title=${title} layers=${layers} isInBytes=${title === RESIDENT} height=${104} />`)}`;
}
