// Whatever comes from a run enters the page as a text node, through `element`.
const { runs, settings, reload_sec: reloadSec } = JSON.parse(document.getElementById("data").textContent);
const COLOURS = ["#3470d8", "#e07b1a", "#1f9d68", "#c4458f", "#8460d6", "#16a0b5", "#a98a12", "#7b8494"];
// Further runs, as in a large sweep, get hues a golden angle apart.
while (COLOURS.length < runs.length) COLOURS.push(`hsl(${COLOURS.length * 137.5} 60% ${38 + 12 * (COLOURS.length % 3)}%)`);
const several = runs.length > 1;

// Escape codes, and characters that reorder text, are shown and not obeyed.
function visible(text) {
  return String(text).replaceAll("\r\n", "\n").replace(/[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g, (character) => {
    const code = character.charCodeAt(0);
    return code < 32 ? String.fromCharCode(0x2400 + code) : `\\u${code.toString(16).padStart(4, "0")}`;
  });
}

function element(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const drawn = ["svg", "line", "polyline", "circle", "text"].includes(tag);
  const node = document.createElementNS(`http://www.w3.org/${drawn ? "2000/svg" : "1999/xhtml"}`, tag);
  node.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) {
    if (child !== false && child != null) node.append(child instanceof Node ? child : visible(child));
  }
  return node;
}

const h = (selector, ...children) => element(selector, {}, ...children);
const sum = (values) => values.reduce((total, value) => total + value, 0);
const key = (index) => element("span.key", { style: `background:${COLOURS[index]}` });
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

function number(value) {
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e7)) return Number(value.toPrecision(3)).toExponential();
  return size >= 1000 ? Math.round(value).toLocaleString("en") : String(Number(value.toPrecision(3)));
}

function duration(seconds) {
  const [size, unit] = seconds < 120 ? [1, "s"] : seconds < 7200 ? [60, "min"] : [3600, "h"];
  return `${(seconds / size).toFixed(seconds < 1 ? 2 : 1)} ${unit}`;
}

function table(heads, rows) {
  return h("table", h("tr", heads.map((head) => h("th", head))), rows.map((row) => h("tr", row.map((cell) => h("td", cell)))));
}

function section(id, title, note, ...content) {
  return element("section", { id }, h("h2", title, h("small", note)), content);
}

function forEachRun(content) {
  return h("div.grid", runs.map((run, index) => h("div.card", several && h("h3", key(index), run.name), content(run, index))));
}

function overview(run, index) {
  const figure = (value, label) => h("div", h("b", value), h("span.soft", label));
  const scores = Object.entries(run.scores).map(([name, { value, low, high }]) => {
    const interval = low == null ? "" : `, 95%: ${low.toFixed(2)} to ${high.toFixed(2)}`;
    return figure(value.toFixed(2), name.replace("_at_", "@").replace("_", " ") + interval);
  });
  const [steps, rewards] = [0, 1].map((part) => run.validation.map((point) => point[part]));
  return h("div.card.run",
    h("div",
      h("h1", several && key(index), run.name),
      h("p.soft", run.model, " · ", element("b", { class: run.status }, run.status), `: ${run.reason}`),
      run.validation.map(([step, , missing]) => h("p.soft", `${scores.length ? "Scores" : `Validation at step ${step}`}: ${missing}`)),
      run.spikes.length > 0 && h("p.error.spikes", "Gradient spikes, kept in batches/ for skyrl-core replay: ",
        run.spikes.map(([name, factor]) => `${name} (${factor == null ? "not finite" : `${number(factor)} times the usual norm`})`).join(", ")),
      run.damaged > 0 && h("p.error", `${counted(run.damaged, "damaged line")} left out`)),
    h("div.row.figures", scores.length ? scores : [
      steps.length > 0 && figure(rewards.map((reward) => reward?.toFixed(2) ?? "unknown").join(" → "), `validation, step ${steps.join(" → ")}`),
      figure(number(run.steps), "steps"), figure(number(run.episodes), "episodes"), figure(duration(run.seconds), "in steps"),
    ]));
}

// Round values that span the range, about `count` steps apart.
function ticks(low, high, count, least = 0) {
  const rough = Math.max((high - low || 1) / count, least), power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => power * factor >= rough * 0.999);
  const first = Math.floor(low / step), last = Math.max(Math.ceil(high / step - 1e-9), first + 1);
  return Array.from({ length: last - first + 1 }, (_, index) => (first + index) * step);
}

function chart(title, linesOf = (run) => run.charts[title]) {
  const lines = runs.flatMap((run, index) => linesOf(run).map((line, order) => ({ ...line, index, dashed: order > 0 })))
    .filter((line) => line.points.length);
  if (!lines.length) return null;
  const values = lines.flatMap((line) => line.points.map((point) => point[1]));
  const lastStep = Math.max(1, ...runs.map((run) => run.steps));
  const levels = ticks(Math.min(0, ...values), Math.max(0, ...values), 5);
  const [left, right, top, bottom] = [40, 296, 6, 128];
  const x = (step) => left + (step / lastStep) * (right - left);
  const y = (value) => bottom - ((value - levels[0]) / (levels.at(-1) - levels[0])) * (bottom - top);
  const readout = h("div.row.readout.soft"), cursor = element("line", { y1: top, y2: bottom, style: "stroke:var(--soft)" });

  function point(at) {
    const nearest = lines.map((line) => line.points.reduce((a, b) => (Math.abs(b[0] - at) < Math.abs(a[0] - at) ? b : a)));
    const together = nearest.every(([step]) => step === nearest[0][0]);
    readout.replaceChildren(...lines.map((line, order) => h("span",
      several && key(line.index), line.label && `${line.dashed ? "┄" : "─"} ${line.label} `, h("b", number(nearest[order][1])),
      (!together || order === lines.length - 1) && ` at step ${nearest[order][0]}`)));
    for (const end of ["x1", "x2"]) cursor.setAttribute(end, x(Math.min(Math.max(at, 0), lastStep)));
    cursor.setAttribute("opacity", at >= 0 && at < lastStep ? 1 : 0);
  }

  function onpointermove({ clientX, currentTarget }) {
    const box = currentTarget.getBoundingClientRect();
    point(Math.round(((((clientX - box.left) / box.width) * 300 - left) / (right - left)) * lastStep));
  }

  point(lastStep);
  const attributes = { viewBox: "0 0 300 144", role: "img", "aria-label": title, onpointermove, onpointerleave: () => point(lastStep) };
  return h("div.card.chart", h("h3", title), element("svg", attributes,
    levels.map((level) => [
      element("line", { x1: left, x2: right, y1: y(level), y2: y(level) }),
      element("text", { x: left - 6, y: y(level) + 3, "text-anchor": "end" }, number(level)),
    ]),
    ticks(0, lastStep, 5, 1).filter((step) => step <= lastStep)
      .map((step) => element("text", { x: x(step), y: bottom + 14, "text-anchor": "middle" }, number(step))),
    cursor,
    lines.map(({ points, index, dashed }) => [
      element("polyline", { points: points.map(([step, value]) => [x(step), y(value)]).join(" "), stroke: COLOURS[index], "stroke-dasharray": dashed ? "3 3" : "none" }),
      points.length <= 24 && points.map(([step, value]) => element("circle", { cx: x(step), cy: y(value), r: dashed ? 1.2 : 2.2, fill: COLOURS[index] })),
    ])), readout);
}

function shares(title, parts, format, colours = parts.map((_, index) => index)) {
  const total = sum(parts.map((part) => part[1]));
  return total > 0 && h("div.share",
    h("div.row.apart", h("span", title), h("b", format(total))),
    h("div.bar", parts.map(([label, value], index) =>
      value > 0 && element("div", { title: label, style: `flex:${(100 * value) / total};background:${COLOURS[colours[index] % COLOURS.length]}` }))),
    h("div.row.soft", parts.map(([label, value], index) => h("span", key(colours[index] % COLOURS.length), `${label} ${format(value)}`))));
}

function time(run) {
  const bars = Object.entries(run.time).map(([title, parts]) => shares(title, parts, duration)).filter(Boolean);
  return bars.length ? bars : h("p.soft", "Nothing has been timed.");
}

function errors(run) {
  const heads = ["passthrough", "zero", "mask", "retried", "in validation"];
  const rows = run.errors.map(([name, counts]) => [name, ...heads.map((head) => (counts[head] ? number(counts[head]) : "·"))]);
  return [
    shares("Groups", run.fates.map(([fate, count]) => [fate === "trained" ? fate : `dropped (${fate})`, count]), number),
    h("div.share.scroll", rows.length ? table(["Error", ...heads], rows) : h("p.soft", "No episode ended in an error.")),
  ];
}

function sources() {
  const names = [...new Set(runs.flatMap((run) => run.sources.map((source) => source.name)))];
  const curves = names.map((name) => chart(name, (run) => run.sources.find((source) => source.name === name)?.lines ?? []));
  const groups = runs.map((run, index) => {
    const trained = sum(run.sources.map((source) => source.trained));
    return trained > 0 && h("div.card", h("h3", several && key(index), "Groups"), table(["Source", "trained", "share", "dropped"],
      run.sources.map((source) => [source.name, number(source.trained), `${number((100 * source.trained) / trained)}%`, number(source.dropped)])));
  });
  return names.length > 0 && section("sources", "Sources", "each one's reward by step, and its share of the trained groups", h("div.grid", groups, curves));
}

// A page from `--watch` reloads itself, until its reader turns to an episode.
function follow() {
  const box = element("input", { type: "checkbox", checked: "" });
  setInterval(() => box.checked && location.reload(), 1000 * reloadSec);
  for (const kind of ["pointerdown", "keydown"]) viewer.node.addEventListener(kind, () => { box.checked = false; });
  return h("label.follow.soft", box, `Follow the run: reload every ${duration(reloadSec)}`);
}

function tasks(run, index) {
  const viewable = new Set(run.groups.listed.map((group) => group.task));
  const name = (task) => (viewable.has(task) ? element("button", { onclick: () => viewer.find(index, task) }, task) : task);
  return element("div.grid", { style: "--width:240px;gap:12px 28px" }, Object.entries(run.tasks).map(([kind, { count, listed }]) =>
    element("div", { "data-kind": kind }, h("h3", `${number(count)} ${kind} solved`), h("div.scroll",
      count > 0 && table(["Task", "solved"], listed.map(([task, solved, attempts]) => [name(task), `${solved} of ${attempts}`])),
      count > listed.length && h("p.soft", `and ${number(count - listed.length)} more`)))));
}

const clipped = (parts) => parts.map((part) => (typeof part === "number" ? h("span.note", `${counted(part, "character")} left out`) : part));
const distinctRewards = (group) => new Set(group.rewards.filter((reward) => reward != null)).size;
const fateOf = (group) => (group.fate === "dropped" ? `dropped (${group.reason})` : `${group.fate}, step ${group.step}`);

function attempt(episode, group, promptIsShared) {
  const trained = group.fate === "trained" && episode.trained;
  const facts = [counted(episode.turns.length, "turn"), counted(episode.tokens, "token")];
  if (episode.versions.length) facts.push(`weights ${episode.versions.join(", ")}`);
  if (episode.retried.length) facts.push(`retried after ${episode.retried.join(", ")}`);
  return element("article.attempt", { "aria-label": episode.trial },
    h("div.row.apart",
      h(episode.reward > 0 ? "b.solved" : "b", episode.reward == null ? "masked" : `reward ${number(episode.reward)}`),
      (episode.error || episode.treatment === "zero") && h("span.error", `${episode.error ?? "treatment"}: ${episode.treatment}`)),
    h("div.soft", facts.join(" · ")),
    episode.message[0] !== "" && h("pre.error.message", clipped(episode.message)),
    episode.traceback[0] !== "" && h("details.soft.traceback", h("summary", "Traceback"), h("pre", clipped(episode.traceback))),
    h("pre", episode.turns.map((turn, index) => [
      index > 0 && turn.branch !== episode.turns[index - 1].branch && h("span.note", "another token sequence"),
      !(promptIsShared && index === 0) && clipped(turn.context),
      h(trained ? "mark.trained" : "mark", clipped(turn.sampled)),
      turn.cut && h("span.note", "cut at the length limit"),
    ])),
    h("details.soft", h("summary", "Trial and verifier"), h("pre", `${episode.trial}\n`, clipped(episode.verifier))));
}

async function attempts(group) {
  const bytes = Uint8Array.from(atob(group.packed), (character) => character.charCodeAt(0));
  const episodes = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
  const prompts = episodes.filter((episode) => episode.turns.length).map((episode) => episode.turns[0].context);
  const shared = new Set(prompts.map((prompt) => JSON.stringify(prompt))).size === 1;
  const width = episodes.some((episode) => episode.tokens > 200) ? 440 : 230;
  const level = group.fate === "trained" && distinctRewards(group) === 1;
  return [
    h("div.row.apart", h("h3", group.task),
      h("div.row.soft", h("span", "context"), h("mark.trained", "trained"), h("mark", "sampled, not trained"))),
    h("div.soft", fateOf(group), level && ". The rewards are equal, so they favour no attempt."),
    h("div.prompt", shared && h("pre", clipped(prompts[0]))),
    element("div.attempts", { style: `--width:${width}px` }, episodes.map((episode) => attempt(episode, group, shared))),
  ];
}

function makeViewer() {
  const list = h("div.groups"), shown = h("div.card.shown"), count = h("p.soft");
  const choice = element("select", { "aria-label": "Run", onchange: () => fill() }, runs.map((run) => h("option", run.name)));
  const filter = element("input", { type: "search", placeholder: "Task, error or fate", "aria-label": "Filter", oninput: () => fill() });

  async function open(group, button) {
    list.querySelector("[aria-current]")?.removeAttribute("aria-current");
    button.setAttribute("aria-current", "true");
    const content = await attempts(group);
    if (list.contains(button) && button.hasAttribute("aria-current")) shown.replaceChildren(...content);
  }

  function fill(task) {
    const { listed, count: all } = runs[choice.selectedIndex].groups, text = filter.value.toLowerCase();
    const found = listed.filter((group) =>
      task ? group.task === task : [group.task, fateOf(group), ...group.errors].join(" ").toLowerCase().includes(text));
    list.replaceChildren(...found.map((group) => element("button", { onclick: (event) => open(group, event.currentTarget) },
      h("div", group.task), h("div.row.apart.soft", fateOf(group), h("span.dots", group.rewards.map((reward) =>
        (reward == null ? h("span.error", "×") : reward > 0 ? h("span.solved", "●") : "○")))))));
    count.replaceChildren(`This file holds ${number(listed.length)} of the run's ${counted(all, "group")}, validation included.`);
    shown.replaceChildren(h("p.soft", all ? "No group matches." : "The run has no transcripts."));
    // A group whose attempts differ shows most.
    const first = list.children[Math.max(0, found.findIndex((group) => distinctRewards(group) > 1))];
    first?.click();
    list.scrollTop = first ? first.offsetTop - list.offsetTop : 0;
  }

  const node = h("div.viewer", h("div.card", several && choice, filter, list, count), shown);

  function find(index, task) {
    [choice.selectedIndex, filter.value] = [index, task];
    fill(task);
    node.scrollIntoView();
  }

  return { node, fill, find };
}

const viewer = makeViewer();
const charts = Object.keys(runs[0].charts).map((title) => chart(title)).filter(Boolean);
const health = [
  section("time", "Where time goes", "means over the steps", forEachRun(time)),
  section("errors", "Drops and errors", "episodes, by class and treatment", forEachRun(errors)),
];
document.title = `${runs.map((run) => run.name).join(", ")}: report`;
document.body.append(h("main",
  reloadSec && follow(),
  element("header.grid", { style: "--width:100%" }, runs.map(overview)),
  runs.some((run) => run.steps) && section("curves", "Curves", "by step", h("div.grid", charts)),
  sources(),
  several ? health : h("div.grid", health),
  section("episodes", "Episodes", "the attempts at one task, together", viewer.node),
  section("tasks", "Tasks", "solved means a reward above 0; masked episodes do not count", forEachRun(tasks)),
  section("settings", several ? "Settings that differ" : "Settings", "",
    element("details.card", several ? { open: "" } : {}, h("summary", counted(settings.length, "setting")),
      table(["Key", ...runs.map((run) => run.name)], settings)))));
viewer.fill();
