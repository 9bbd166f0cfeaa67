// @ts-check
// A flame graph, with callers above what they call. Each frame is a button that zooms in on it.

/** Frames that are narrower than this share of the width are not drawn. */
const NARROWEST = 0.004;

/** @param {Flames} flames @returns {Call} */
function callTree({ names, stacks }) {
  /** @type {Call} */
  const root = { name: "all", bytes: 0, calls: new Map() };
  for (const [bytes, ...places] of stacks) {
    let call = root;
    root.bytes += bytes;
    for (const place of places) {
      const next = call.calls.get(place) ?? { name: names[place], bytes: 0, calls: new Map(), caller: call };
      call.calls.set(place, next);
      next.bytes += bytes;
      call = next;
    }
  }
  return root;
}

/** @param {{title: string, flames: Flames, filter: string}} _ */
function FlameGraph({ title, flames, filter }) {
  const root = useMemo(() => callTree(flames), []);
  const [[top, zoom], [pointed, point]] = [useState(root), useState(root)];
  /** @param {Call} call @param {number} whole @returns {unknown} */
  const draw = (call, whole) => {
    const wide = [...call.calls.values()].filter((it) => it.bytes >= NARROWEST * top.bytes).sort((a, b) => b.bytes - a.bytes);
    const hue = 15 + ([...call.name.split("::")[0]].reduce((sum, it) => sum * 7 + it.charCodeAt(0), 0) % 45);
    return html`<div key=${call.name} style=${{ width: `${(100 * call.bytes) / whole}%` }}>
      <button style=${{ "--hue": hue }} class=${filter && matches(filter, call.name) ? "found" : ""} title=${`${call.name}: ${size(call.bytes)}`}
        onClick=${() => zoom(call === top ? (call.caller ?? root) : call)} onFocus=${() => point(call)} onMouseEnter=${() => point(call)}>${call.name}</button>
      <div class="calls">${wide.map((it) => draw(it, call.bytes))}</div>
    </div>`;
  };
  if (root.bytes === 0) return html`<h3>${title}</h3><p class="dim">Nothing.</p>`;
  return html`
    <h3>${title} ${top !== root && html`<button onClick=${() => zoom(root)}>Zoom out</button>`}</h3>
    <p class="pointed"><b>${size(pointed.bytes)}</b> <code>${pointed.name}</code></p>
    <div class="flames">${draw(top, top.bytes)}</div>
    ${flames.left_out_stacks > 0 && html`<p class="dim">Left out: ${count(flames.left_out_stacks, "smaller stack")}, with ${size(flames.left_out_bytes)}.</p>`}`;
}
