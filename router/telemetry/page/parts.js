// Text only ever enters the page as text nodes and attribute values, so nothing from a client or an engine is markup.
const $ = (id) => document.getElementById(id);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") for (const rule of Object.entries(value)) element.style.setProperty(...rule);
    else element.setAttribute(name, value);
  }
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.className = classes.join(" ");
  return fill(element, children[0]?.constructor === Object ? children.shift() : {}, children);
}

const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const orDash = (format) => (value) => (value == null ? "–" : format(value));
const percent = orDash((frac) => `${(frac * 100).toFixed(frac > 0 && frac < 0.01 ? 1 : 0)}%`);
const count = orDash((n) => (n >= 10000 ? `${Math.round(n / 1000)}k` : Math.round(n).toLocaleString("en")));
const seconds = orDash((s) => (s >= 1 ? `${s.toFixed(s < 10 ? 2 : 0)} s` : `${(s * 1000).toFixed(s < 0.01 ? 1 : 0)} ms`));
const words = (name) => (name ?? "").replaceAll("_", " ").replace(/\bkv\b/, "KV");
const width = (frac) => `${Math.min(frac, 1) * 100}%`;
const badge = (tone, text) => h(`span.badge.${tone}`, text);

class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

async function get(path) {
  const key = sessionStorage.getItem("adminKey");
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  const reply = await fetch(path, { headers, signal: AbortSignal.timeout(10000) });
  const body = await reply.json();
  if (!reply.ok) throw new Refusal(reply.status, body.error.message);
  return body;
}
