const SPARK_POINTS = 90;
const sparks = new Map();

function figure(label, value, text, tone = "") {
  const points = [...(sparks.get(label) ?? []), value ?? 0].slice(-SPARK_POINTS);
  sparks.set(label, points);
  const top = Math.max(...points) || 1;
  const line = points.map((y, x) => `${(100 * x) / Math.max(points.length - 1, 1)},${21 - (18 * y) / top}`).join(" ");
  const area = svg("path", { d: `M0,22 ${line} 100,22` });
  const spark = svg("svg", { viewBox: "0 0 100 22", preserveAspectRatio: "none" });
  if (points.length > 1) spark.append(area, svg("polyline", { points: line }));
  return h(`div.panel.figure.${tone}`, h("span.faint", label), h("b", text), spark);
}

function showFigures({ figures: f, active, queued, state_mode }) {
  const tiles = [
    figure("Requests a second", f.requests_per_s, f.requests_per_s < 100 ? f.requests_per_s.toFixed(1) : count(f.requests_per_s)),
    figure("In flight", active + queued, queued ? `${active} + ${queued} queued` : `${active}`),
    figure("First token, median", f.first_token_p50_s, seconds(f.first_token_p50_s)),
    figure("First token, p99", f.first_token_p99_s, seconds(f.first_token_p99_s)),
    figure("Prompt cached", f.cache_hit_frac, percent(f.cache_hit_frac)),
    figure("Failed", f.failed_frac, percent(f.failed_frac), f.failed_frac ? "bad" : ""),
  ];
  if (state_mode === "compare") tiles.push(figure("Live state disagrees", f.disagreed_frac, percent(f.disagreed_frac)));
  $("figures").replaceChildren(...tiles);
}

function meter(label, text, frac, { over = false, limit = null } = {}) {
  const mark = limit && h("u", { style: { left: width(limit) } });
  return h(
    "div.meter",
    h("div.top", h("span.faint.clip", label), h("span.last", text)),
    h(over ? "div.track.over" : "div.track", h("i", { style: { width: width(frac) } }), mark),
  );
}

function engineCard(e, status, busiest) {
  const tone = e.health === "down" ? "bad" : e.health !== "up" || e.stalled || e.full ? "warn" : "good";
  const alone = status.flows.find((flow) => flow.prefill === null && flow.decode === e.name);
  const source = e.source === "ledger" ? "by ledger" : `${e.source === "feed" ? "live" : "scraped"}, ${seconds(e.age_s)} old`;
  const top = h(
    "div.top",
    h("b.clip", { title: e.name }, e.name),
    h("span.faint.clip", { title: e.models.join(", ") }, e.models.join(", ")),
    e.health !== "up" && badge(tone, e.health),
    e.health !== "down" && [e.stalled && badge("warn", "stalled"), e.full && badge("warn", "KV wall")],
    e.draining && badge("plain", "draining"),
    alone && status.prefill.total > 0 && badge("plain", `${percent(alone.share)} local`),
    h("span.faint.last", source),
  );
  const stall = e.max_prefill_remaining;
  const meters = h(
    "div.meters",
    meter("Run + wait", `${e.running} + ${e.waiting}`, (e.running + e.waiting) / busiest),
    meter("KV", percent(e.kv_used_frac), e.kv_used_frac ?? 0, { over: e.full, limit: status.kv_wall_frac }),
    meter("Prefill left", count(stall), stall / status.big_prefill_tokens / 2, { over: e.stalled, limit: 0.5 }),
  );
  return h(`div.panel.engine.${tone}`, top, e.health !== "up" && h("p.clip", { title: e.cause }, e.cause), e.health !== "down" && meters);
}

function showSide(id, title, status) {
  const { total, engines } = status[id];
  const busiest = Math.max(16, ...engines.map((e) => e.running + e.waiting));
  const cards = new Map(engines.map((e) => [e.name, engineCard(e, status, busiest)]));
  const note = total > engines.length ? `the ${engines.length} busiest or least healthy of ${total}` : `${total}`;
  $(id).replaceChildren(h("h2", title, h("span.faint", note)), ...cards.values());
  return cards;
}

// Where each ribbon meets a card: they stack there in order, around the card's middle.
function anchors(flows, side, cards, scale) {
  const origin = $("flows").getBoundingClientRect().top;
  const tops = new Map();
  for (const [name, card] of cards) {
    const own = flows.filter((flow) => flow[side] === name);
    const box = card.getBoundingClientRect();
    let y = box.top - origin + (box.height - scale * own.reduce((sum, flow) => sum + flow.share, 0)) / 2;
    for (const flow of own) {
      tops.set(flow, y);
      y += scale * flow.share;
    }
  }
  return tops;
}

function showFleet(status) {
  $("fleet").classList.toggle("flat", status.prefill.total === 0);
  const left = showSide("prefill", "Prefill", status);
  const right = showSide("decode", status.prefill.total ? "Decode" : "Engines", status);
  const flows = [...left.keys()].flatMap((prefill) =>
    [...right.keys()].flatMap((decode) => status.flows.filter((f) => f.prefill === prefill && f.decode === decode)),
  );
  const through = (side) => flows.map((a) => flows.reduce((sum, b) => sum + (a[side] === b[side] ? b.share : 0), 0));
  const scale = 50 / Math.max(...through("prefill"), ...through("decode"));
  const [starts, ends] = [anchors(flows, "prefill", left, scale), anchors(flows, "decode", right, scale)];
  const x = $("flows").getBoundingClientRect().width;
  const ribbon = (flow) => {
    const [a, b, thick] = [starts.get(flow), ends.get(flow), Math.max(scale * flow.share, 1)];
    const d = `M0,${a} C${x / 2},${a} ${x / 2},${b} ${x},${b} v${thick} C${x / 2},${b + thick} ${x / 2},${a + thick} 0,${a + thick}`;
    return svg("path", { d }, svg("title", {}, `${flow.prefill} → ${flow.decode}: ${percent(flow.share)} of requests`));
  };
  $("flows").replaceChildren(...flows.map(ribbon));
}
