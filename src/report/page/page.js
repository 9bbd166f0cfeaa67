// @ts-check
// The whole page: the verdict, what was not checked, what grew, and what leaked.

/** @param {Data} data @returns {[string, string]} Its class, and its words. */
function verdict({ summary, watches }) {
  const gaps = Object.keys(summary.not_checked).filter((name) => !summary.allowed?.includes(name));
  const faults = [
    summary.cause_count > 0 && `${count(summary.cause_count, "cause")} of leaks, with ${size(summary.leaked_bytes)}`,
    summary.with_heap_errors.length > 0 && `heap errors in ${count(summary.with_heap_errors.length, "program")}`,
    gaps.length > 0 && `${count(gaps.length, "program")} not checked`,
    ...(summary.failures ?? []),
  ].filter(Boolean);
  if (faults.length > 0) return ["bad", faults.join("; ")];
  if (summary.live) return ["plain", `${size(summary.live.bytes)} live in ${count(summary.live.blocks, "block")}`];
  const keepsRising = watches.some((watch) => watch.holders[0]?.is_rising);
  if (keepsRising && summary.checked.length > 0) return ["plain", "no leaks, but memory was still rising"];
  return summary.checked.length > 0 ? ["good", "no leaks in the checked programs"] : ["plain", "nothing was checked"];
}

/** @param {{title: string, lines: string[], total?: number}} _ */
function List({ title, lines, total = 0 }) {
  const more = total > lines.length && html`<p class="dim">Left out: ${total - lines.length} more.</p>`;
  return lines.length > 0 && html`<section><h2>${title}</h2>${lines.map((line) => html`<pre class="path">${line}</pre>`)}${more}</section>`;
}

/** @param {{watch: Watch, filter: string}} _ */
function Watched({ watch, filter }) {
  const hasCurve = watch.seconds.length > 1;
  return html`<section class="watch">
    <h2>What grew in <code>${watch.program}</code></h2>
    ${hasCurve && html`<${Timeline} watch=${watch} filter=${filter} />`}
    <details open=${!hasCurve || /never be woken/.test(watch.summary)}><summary>The summary, with tasks and descriptors</summary><pre class="path">${watch.summary}</pre></details>
    ${hasCurve && html`
      <${FlameGraph} title="Where the growth was allocated" flames=${watch.grown} filter=${filter} />
      <${FlameGraph} title="What was live at the highest point" flames=${watch.peak} filter=${filter} />`}
  </section>`;
}

/** @param {Data} data */
function Page(data) {
  const { summary, causes, watches } = data;
  const [typed, setTyped] = useState("");
  const [filter, [mood, words]] = [typed.trim().toLowerCase(), verdict(data)];
  const rising = watches.flatMap((it) => it.holders.filter((holder) => holder.is_rising));
  const notes = [
    summary.checked.length > 0 && `Checked ${count(summary.checked_count ?? summary.checked.length, "program")}: ${shorten(summary.checked.join("; "), 300)}.`,
    summary.known && `Passed over ${count(summary.known, "known leak")}.`,
    summary.status === 130 ? "The run was ended by Ctrl-C." : summary.status && `The run itself ended with status ${summary.status}.`,
  ];
  /** @param {string[]} lines */
  const filtered = (lines) => lines.filter((line) => matches(filter, line));
  const gaps = Object.entries(summary.not_checked).map(([name, why]) => `${name}: ${why}${summary.allowed?.includes(name) ? " (allowed)" : ""}`);
  return html`<main>
    <header class=${mood}>
      <p class="dim">leakhound · <code>${summary.title}</code></p>
      <h1>${words}</h1>
      ${rising.length > 0 && html`<p><b class="bad">Still rising:</b> <code>${rising[0].label}</code>, by ${size(rising[0].growth_bytes_since_first)}</p>`}
      <p class="dim">${notes.filter(Boolean).join(" ")}</p>
    </header>
    <${List} title="Not checked" lines=${gaps} />
    <input type="search" aria-label="Filter" placeholder="Filter by a test, a type, a field or a function" onInput=${(/** @type {Typed} */ event) => setTyped(event.target.value)} />
    <${List} title="Heap errors" total=${filter ? 0 : summary.heap_errors_count}
      lines=${filtered(summary.heap_errors?.map((it) => `${it.report}\nin: ${it.tests.join(", ")}`) ?? summary.with_heap_errors.map((it) => `${it} has printed them to stderr.`))} />
    ${watches.map((watch) => html`<${Watched} watch=${watch} filter=${filter} />`)}
    ${summary.cause_count > 0 && html`<${Causes} causes=${causes} total=${summary.cause_count} filter=${filter} />`}
    <${List} title="Holders" lines=${filtered((summary.retainers ?? []).map((it) => it.description))} />
    <${List} title="Unused rules" lines=${summary.unused_rules ?? []} total=${summary.unused_rules_count} />
    <${List} title="Unused baseline entries" lines=${summary.unused_entries ?? []} total=${summary.unused_entries_count} />
  </main>`;
}

/** @type {Data} */
const DATA = JSON.parse(document.getElementById("data")?.textContent ?? "");
document.title = `leakhound: ${DATA.summary.title}`;
render(html`<${Page} ...${DATA} />`, document.body.appendChild(document.createElement("div")));
