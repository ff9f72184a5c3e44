// Names come from users and nodes, so they only ever enter the page as text nodes.
import { lossChart, sparkline } from "./charts.js";

const TONES = {
  training: "good", done: "good", busy: "good",
  waiting: "warn", stopped: "warn", silent: "warn",
  failed: "bad", stuck: "bad", lost: "bad",
};

const byId = (id) => document.getElementById(id);
const number = (value, digits = 0) =>
  value.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits });
const bytes = (size) => (size < 1e6 ? `${number(size / 1e3)} kB` : `${number(size / 1e6, 1)} MB`);
const count = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;

function duration(seconds) {
  if (seconds < 120) return `${number(seconds)} s`;
  return seconds < 7200 ? `${number(seconds / 60)} min` : `${number(seconds / 3600, 1)} h`;
}

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

// What has not changed is left alone, and so keeps its selection and scroll position.
function fill(id, ...children) {
  const old = byId(id);
  const fresh = old.cloneNode();
  fresh.append(...children);
  if (!fresh.isEqualNode(old)) old.replaceChildren(...fresh.childNodes);
}

function showJob(job, queued) {
  document.title = job ? `${job.step}/${job.steps} ${job.state} · HeCoPipe` : "HeCoPipe";
  byId("state").hidden = byId("progress").hidden = !job;
  if (!job) {
    fill("cause-title", "No job yet");
    fill("cause", "Start one with hecopipe train --scheduler.");
    return;
  }
  fill("model", job.model.replace(/^\/.*\//, ""));  // of a folder, only its name
  byId("model").title = job.model;
  fill("state", job.state);
  byId("state").className = `badge ${TONES[job.state] ?? "quiet"}`;
  fill("job", `job ${job.id}${queued ? `, and ${queued} queued` : ""}`);
  byId("progress").value = job.steps ? job.step / job.steps : 0;
  const figures = [
    ["Step", job.steps ? `${number(job.step)} / ${number(job.steps)}` : "–"],
    ["Loss", job.loss === null ? "–" : number(job.loss, 3)],
    [`${job.counts_images ? "Images" : "Tokens"} a second`, job.tokens_per_s ? number(job.tokens_per_s) : "–"],
    ["A lost device would cost", job.is_running && job.step ? duration(job.at_risk_s) : "–"],
  ];
  fill("figures", ...figures.map(([name, value]) =>
    element("div", "", element("dt", "", name), element("dd", "", value))));
  fill("cause-title", job.is_running ? "What holds it back" : "The job has ended");
  fill("cause", job.cause);
}

function nodeCard(node, job) {
  const card = element(
    "li", "node",
    element("p", "", element("b", "", node.name),
      element("span", `badge ${TONES[node.state] ?? "quiet"}`, node.state)),
    element("p", "layers", node.layers || "not in use"),
    element("p", "quiet", [node.device, node.address, node.weight_bytes && bytes(node.weight_bytes)]
      .filter(Boolean).join(" · ")),
  );
  if (node.busy_share !== null) {
    const bar = element("progress");
    bar.value = node.busy_share;
    bar.setAttribute("aria-hidden", true);
    card.append(bar, element("p", "quiet", `computing ${number(100 * node.busy_share)}% of the time`));
  }
  if (node.straggled_steps) {
    const isLate = job?.stragglers.includes(node.name);
    const text = `${isLate ? "straggling; " : ""}not waited for in ${count(node.straggled_steps, "step")}`;
    card.append(element("p", `straggler quiet ${isLate ? "warn" : ""}`, text));
  }
  return card;
}

function linkRow(link) {
  const cells = {
    "Rate": `${number(link.rate_mbit, 1)} Mbit/s`,
    "Last 90 s": sparkline(link.rates_mbit),
    "Queue": bytes(link.queue_bytes),
    "Precision": link.tensors.map(({ kind, bits }) => `${number(bits, 1)}-bit ${kind}`).join(", "),
    "Loss": `${number(100 * link.loss, 1)}%`,
    "Round trip": `${number(1e3 * link.rtt_s)} ms`,
    "Carrier": link.carrier,
  };
  const name = element("td", "", `${link.sender} → ${link.peer}`,
    link.trouble && element("p", "quiet warn", link.trouble));
  return element("tr", "", name, ...Object.entries(cells).map(([label, content]) => {
    const cell = element("td", "", content);
    cell.dataset.label = label;
    return cell;
  }));
}

function eventItem({ time, text }) {
  const clock = time && element("time", "", new Date(1e3 * time).toLocaleTimeString("en-GB"));
  return element("li", "", clock, text);
}

function show({ job, queued, nodes, links }) {
  const orElse = (items, tag, text) => (items?.length ? items : [element(tag, "quiet", text)]);
  showJob(job, queued);
  fill("nodes", ...orElse(nodes.map((node) => nodeCard(node, job)), "li", "No node has joined."));
  fill("events", ...orElse(job?.events.map(eventItem), "li", "None yet."));
  fill("loss", job?.losses.length
    ? lossChart(job.losses, byId("loss").clientWidth) : element("p", "quiet", "No step yet."));
  fill("links", ...links.map(linkRow));
  const why = job?.precision ? `Why these bits: ${job.precision}` : "";
  fill("precision", links.length ? why : "No tensors travel at present.");
}

function showTrouble(text) {
  fill("trouble", text);
  byId("trouble").hidden = !text;
  document.body.classList.toggle("stale", Boolean(text));
}

async function refresh() {
  const state = await fetch("state.json", { signal: AbortSignal.timeout(5000) })
    .then((response) => response.json())
    .catch(() => null);
  setTimeout(refresh, 1000);
  showTrouble(state ? state.trouble : "The dashboard has stopped, or is out of reach. This is what it last knew.");
  if (state) show(state);
}

refresh();
