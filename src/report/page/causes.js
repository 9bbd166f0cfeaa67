// @ts-check
// The causes of leaks.

const CAUSES_AT_ONCE = 25;
const MAX_DRAWN = 8;

/** The blocks stand in a column, and the last points back at the first. @param {{example: Example}} _ */
function Cycle({ example: { members, edges } }) {
  const [shown, step, height] = [members.slice(0, MAX_DRAWN), 66, 30];
  const names = shown.map((it) => shorten(it.type ?? `a block of ${size(it.bytes)}`, 44));
  const isCut = members.length > shown.length;
  const fields = shown.map((_, at) => (isCut && at === MAX_DRAWN - 1 ? "and through more blocks" : shorten(edges[at]?.field ?? "", 38)));
  const width = 7.9 * Math.max(...names.map((it) => it.length), ...fields.map((it) => it.length + 5), 10) + 24;
  const end = (shown.length - 1) * step + height;
  return html`<svg class="cycle" role="img" aria-label=${`A cycle: ${names.join(", ")}`} width=${width + 40} viewBox=${`-34 -4 ${width + 40} ${end + 40}`}>
    ${shown.map((_, at) => html`<g transform=${`translate(0 ${at * step})`}>
      <rect width=${width} height=${height} rx="6" /><text x="12" y="20">${names[at]}</text>
      <text class="field" x="42" y=${height + 22}>${fields[at]}</text>
      ${at + 1 < shown.length && html`<path d=${`M30 ${height}V${step}m-5 -7l5 7l5 -7`} />`}
    </g>`)}
    <path d=${`M30 ${end}v22q0 8 -8 8H-20q-8 0 -8 -8V23q0 -8 8 -8H0m-7 -5l7 5l-7 5`} />
  </svg>`;
}

/** @param {{source: Source}} _ */
function Excerpt({ source: { file, line, first_line, lines } }) {
  /** @param {string} text @param {number} at */
  const row = (text, at) => html`<span class=${first_line + at === line ? "site" : ""}><i>${String(first_line + at).padStart(4)}</i>  ${text}</span>`;
  return html`<figure><figcaption><code>${file}:${line}</code></figcaption><pre class="source" tabindex="0">${lines.map(row)}</pre></figure>`;
}

/** @param {{name: string, text: string}} _ */
function ToCopy({ name, text }) {
  const [code, [isCopied, setCopied]] = [useRef(), useState(false)];
  const copy = () => {
    getSelection()?.selectAllChildren(code.current);
    navigator.clipboard?.writeText(text).then(() => setCopied(true), () => {});
  };
  return html`<div class="copy"><span class="dim">${name}:</span><code ref=${code}>${text}</code><button onClick=${copy}>${isCopied ? "Copied" : "Copy"}</button></div>`;
}

/** @param {{cause: Cause, place: number}} _ */
function CauseCard({ cause: { bytes, blocks, tests, example }, place }) {
  const [heading, ...rest] = example.description.split("\n");
  const settings = rest.flatMap((line) => [...line.matchAll(/^ +(break|suppress): +(.*)/g)]);
  const details = rest.filter((line) => !settings.some((it) => it[0] === line)).map((line) => line.replace(/^ {3,5}/, ""));
  return html`<article class="cause">
    <h3>${place}. ${heading}</h3>
    <p>${size(bytes)} in ${count(blocks, "block")}${tests.length > 0 && html`, in <code>${tests.slice(0, 20).join(", ")}</code>`}${tests.length > 20 && ` and ${tests.length - 20} more`}</p>
    ${example.kind === "cycle" && html`<${Cycle} example=${example} />`}
    <pre class="path">${details.join("\n")}</pre>
    ${example.source && html`<${Excerpt} source=${example.source} />`}
    ${settings.map(([, name, text]) => html`<${ToCopy} name=${name} text=${text} />`)}
  </article>`;
}

/** @param {{causes: Cause[], total: number, filter: string}} _ */
function Causes({ causes, total, filter }) {
  const [most, setMost] = useState(CAUSES_AT_ONCE);
  const found = [...causes.entries()].filter(([, it]) => matches(filter, it.example.description, ...it.tests));
  return html`<section id="causes">
    <h2>Leaks</h2>
    ${filter && html`<p role="status">${found.length} of ${count(causes.length, "cause")} match.</p>`}
    ${found.slice(0, most).map(([at, cause]) => html`<${CauseCard} key=${at} cause=${cause} place=${at + 1} />`)}
    ${found.length > most && html`<button onClick=${() => setMost(most * 4)}>Show more of the other ${found.length - most}</button>`}
    ${total > causes.length && html`<p class="dim">Left out: the ${count(total - causes.length, "smallest cause")}. The JSON format has them all.</p>`}
  </section>`;
}
