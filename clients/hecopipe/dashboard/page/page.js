import { lossChart, sparkline } from "./charts.js";
import { showChat } from "./chat.js";
import { byId, bytes, count, duration, element, fill, isolated, number, prose } from "./text.js";

const TONES = {
  training: "good", done: "good", busy: "good",
  waiting: "warn", stopped: "warn", silent: "warn",
  failed: "bad", stuck: "bad", lost: "bad",
};

const folderName = (model) => model.replace(/^\/.*\//, "");
const chosenJob = () => location.hash.slice(1);
let lastState = null;

function figuresOf(job) {
  const first = job.evaluations[0]?.[1];
  const evaluated = job.eval_loss === null ? "–" : job.evaluations.length < 2
    ? number(job.eval_loss, 3) : `${number(first, 2)} → ${number(job.eval_loss, 2)}`;
  const time = job.has_ended
    ? ["Trained for", job.step ? duration(job.seconds) : "–"]
    : ["Time left", job.left_s ? duration(job.left_s) : "–"];
  const last = job.exported_step
    ? ["Exported", `step ${number(job.exported_step)}`]
    : ["A lost device would cost", job.is_running && job.step ? duration(job.at_risk_s) : "–"];
  return [
    ["Step", job.steps ? `${number(job.step)} / ${number(job.steps)}` : "–"],
    time,
    ["Training loss", job.loss === null ? "–" : number(job.loss, 3)],
    [job.loss_name[0].toUpperCase() + job.loss_name.slice(1), evaluated],
    [`${job.counts_images ? "Images" : "Tokens"} a second`, job.tokens_per_s ? number(job.tokens_per_s) : "–"],
    last,
  ];
}

function showJob(job, isStale) {
  const state = isStale && job && !job.has_ended ? "unknown" : job?.state;
  document.title = job ? `${job.step}/${job.steps} ${state} · HeCoPipe` : "HeCoPipe";
  byId("state").hidden = byId("progress").hidden = !job;
  if (!job) {
    for (const id of ["model", "job", "figures", "legend"]) fill(id);
    fill("cause-title", "No job yet");
    fill("cause", ...prose("Start one with `hecopipe train --scheduler HOST:PORT`."));
    return;
  }
  fill("model", folderName(job.model));
  byId("model").title = job.model;
  fill("state", state);
  byId("state").className = `badge ${(!isStale && TONES[state]) || "quiet"}`;
  fill("job", `job ${job.id}`, ...(job.data ? [", on ", isolated(job.data)] : []));
  byId("progress").value = job.steps ? job.step / job.steps : 0;
  fill("figures", ...figuresOf(job).map(([name, value]) =>
    element("div", "", element("dt", "", name), element("dd", "", value))));
  fill("legend", "by step: ", element("span", "trained", "training"), " and ", element("span", "evaluated", job.loss_name));
  const ending = { done: "The job is done", failed: "The job failed", stopped: "The job was stopped" };
  fill("cause-title", job.is_running ? "What holds it back" : ending[job.state] ?? "The job is queued");
  fill("cause", ...prose(job.cause));
}

function row(first, cells) {
  return element("tr", "", first, ...Object.entries(cells).map(([label, content]) => {
    const cell = element("td", "", content);
    cell.dataset.label = label;
    return cell;
  }));
}

function jobRow(job, shown, isStale) {
  const link = element("a", "", isolated(folderName(job.model)));
  link.href = `#${job.id === chosenJob() ? "" : job.id}`;
  if (job.id === shown.id) link.setAttribute("aria-current", true);
  return row(element("td", "", link), {
    "Data": isolated(job.data),
    "State": element("span", `badge ${(!isStale && TONES[job.state]) || "quiet"}`, job.state),
    "Step": job.steps ? `${number(job.step)} / ${number(job.steps)}` : "–",
    "Evaluated loss": job.eval_loss === null ? "–" : number(job.eval_loss, 3),
    "Id": job.id,
  });
}

function nodeCard(node, job, isStale) {
  const card = element(
    "li", "node",
    element("p", "", element("b", "", isolated(node.name)),
      element("span", `badge ${(!isStale && TONES[node.state]) || "quiet"}`, node.state)),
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
  const name = element("td", "", isolated(link.sender), " → ", isolated(link.peer),
    link.trouble && element("p", "quiet warn", ...prose(link.trouble)));
  return row(name, cells);
}

function eventItem({ time, text }) {
  const when = new Date(1e3 * time);
  const day = when.toDateString() === new Date().toDateString() ? "" : `${when.toLocaleDateString("en-CA")} `;
  return element("li", "", time && element("time", "", day + when.toLocaleTimeString("en-GB")), ...prose(text));
}

function show({ job, jobs, nodes, links, adding, chat }, trouble) {
  const orElse = (items, tag, text) => (items?.length ? items : [element(tag, "quiet", text)]);
  const isStale = Boolean(trouble);
  showJob(job, isStale);
  fill("nodes", ...orElse(nodes.map((node) => nodeCard(node, job, isStale)), "li", "No node has joined."));
  fill("adding", ...prose(adding));
  fill("events", ...orElse(job?.events.map(eventItem), "li", "None yet."));
  fill("loss", job?.losses.length
    ? lossChart(job.losses, job.evaluations, byId("loss").clientWidth) : element("p", "quiet", "No step yet."));
  fill("jobs", ...jobs.map((each) => jobRow(each, job, isStale)));
  fill("links", ...links.map(linkRow));
  const why = job?.precision ? `Why these bits: ${job.precision}` : "";
  fill("precision", ...prose(links.length ? why : "No tensors travel at present."));
  showChat(chat);
}

async function refresh() {
  const asked = chosenJob();
  const state = await fetch(`state.json?job=${encodeURIComponent(asked)}`, { signal: AbortSignal.timeout(5000) })
    .then((response) => response.json())
    .catch(() => null);
  if (asked !== chosenJob()) return;
  const trouble = state ? state.trouble : "The dashboard has stopped, or is out of reach. This is what it last knew.";
  fill("trouble", ...prose(trouble));
  byId("trouble").hidden = !trouble;
  document.body.classList.toggle("stale", Boolean(trouble));
  lastState = state ?? lastState;
  if (lastState) show(lastState, trouble);
}

addEventListener("hashchange", refresh);
for (;;) {
  await refresh();
  await new Promise((wake) => setTimeout(wake, 1000));
}
