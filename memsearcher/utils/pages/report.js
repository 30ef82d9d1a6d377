// The report. memsearcher/report/ gathers its data.
const COLOURS = ["#1f62c4", "#e07b00", "#17693a", "#a8261d", "#7a4fb5", "#0f8b9b"];
const CAUSES = {
  never_retrieved: ["never retrieved", "#8a94a3"],
  not_written: ["retrieved, not written", "#e07b00"],
  forgotten: ["written, then forgotten", "#a8261d"],
  answered_wrongly: ["had it, answered wrongly", "#1f62c4"],
  bad_format: ["bad format", "#7a4fb5"],
  out_of_turns: ["out of turns", "#0f8b9b"],
  yes_no: ["yes or no", "#c9ced6"],
};
const PAGE_SIZE = 20;
const drawings = [];

const plain = (text) => text.replace(/[&<>%]/g, (sign) => `&#${sign.charCodeAt(0)};`); // Plotly reads tags in labels.
const short = (text) => (text.length > 18 ? `${text.slice(0, 11)}…${text.slice(-6)}` : text);
const percent = (value) => (value == null ? "–" : (100 * value).toFixed(1));
const bounded = (value, bounds) => [percent(value), bounds && make("span.note", ` [${bounds.map(percent).join(", ")}]`)];
const count = (value, digits = 0) => value?.toLocaleString("en", { maximumFractionDigits: digits, roundingMode: "halfEven" }) ?? "–";

function chart(title, traces, { xaxis, yaxis, height, ...layout } = {}) {
  if (!traces.length) return null;
  const canvas = make("div.chart", { role: "img", ariaLabel: title });
  if (height) canvas.style.height = `${height}px`;
  const axis = { automargin: true, fixedrange: true, gridcolor: "#edf0f4", zeroline: false };
  const usual = {
    colorway: COLOURS,
    font: { family: "system-ui, sans-serif", size: 12 },
    margin: { l: 36, r: 8, t: 6, b: 24 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
    xaxis: { ...axis, ...xaxis },
    yaxis: { ...axis, rangemode: "tozero", ...yaxis },
  };
  drawings.push(() => Plotly.newPlot(canvas, traces, { ...usual, ...layout }, { displayModeBar: false, responsive: true }));
  return make("div", make("h3", title), canvas);
}

// Each evaluation's name, and then a row for each of its datasets.
function table(head, evaluations, cellsOf) {
  const row = (tag, cells) => make("tr", cells.map((cell) => make(tag, [cell])));
  const parts = evaluations.map(({ name, results }) => [
    evaluations.length > 1 && make("tr", make("th.note", { colSpan: head.length + 1 }, name)),
    results.map(([dataset, own]) => row("td", [dataset, ...cellsOf(own)])),
  ]);
  return make("div.wide", make("table", row("th", ["Dataset", ...head]), parts));
}

function menu(label, entries, onchange) {
  return make("select", { ariaLabel: label, onchange }, entries.map(([value, text]) => make("option", { value }, text)));
}

function curves(runs) {
  const lines = (names, source = "metrics") =>
    runs.flatMap((run) =>
      Object.entries(names).flatMap(([key, label]) => {
        const { step: x, [key]: y } = run[source];
        const name = runs.length > 1 ? `${plain(run.name)}: ${label}` : label;
        return y ? [{ x, y, name, mode: x.length < 15 ? "lines+markers" : "lines", line: { width: 1.6 } }] : [];
      }),
    );
  const stacked = runs.length === 1 ? { stackgroup: "time", mode: "none" } : {};
  const phases = { time_rollout: "rollout", time_learn: "learn", time_sync: "sync", time_save: "save" };
  return make(
    "div.charts",
    chart("Reward by step", lines({ reward: "reward" })),
    chart("Exact match", [...lines({ em: "rollouts" }), ...lines({ em: "validation" }, "validation")]),
    chart("Turns", lines({ turns: "turns" })),
    chart("Mean lengths, in tokens", lines({ context_tokens: "context", sampled_tokens: "sampled", memory_tokens: "memory" })),
    chart("Seconds by phase", lines(phases).map((trace) => ({ ...trace, ...stacked }))),
    !runs.some(({ metrics }) => metrics.reward) && chart("Loss by step", lines({ loss: "loss" })),
    chart("Shares that teach little", lines({ tied_groups: "tied groups", format_failures: "format failures" })),
  );
}

function oneGroup(runs) {
  const groups = runs.flatMap((run) => run.groups.map((group) => ({ ...group, run: runs.length > 1 ? `${run.name}: ` : "" })));
  const shown = make("div");
  const choice = menu("Step", groups.map((group, index) => [index, `${group.run}step ${group.step}`]), show);
  function show() {
    const { question, golden_answers, trajectories } = groups[choice.value];
    const cards = trajectories.map(({ advantage, reward, prediction, stop_reason, events }) => {
      const tone = advantage > 0 ? ".good" : advantage < 0 ? ".bad" : "";
      const heading = make(`b${tone}`, `advantage ${advantage > 0 ? "+" : ""}${advantage.toFixed(2)}`);
      const outcome = make("p.note", `reward ${reward.toFixed(2)} · ${prediction ?? words(stop_reason)}`);
      return make("div.trajectory", heading, outcome, events.map(showEvent));
    });
    shown.replaceChildren(make("p", question, make("span.note", ` Golden: ${golden_answers.join(" | ")}`)), make("div.group", cards));
  }
  show();
  return [make("p.note", "From the highest advantage to the lowest. A tied group is shown only if the step had no other."), make("div.controls", choice), shown];
}

function scores(evaluations, differences) {
  const metrics = ["em", "f1"];
  const own = (result) => [
    ...metrics.map((metric) => bounded(result[metric], result.intervals[metric])),
    ...["n", "failed", "turns", "peak_context"].map((key) => count(result[key], key === "turns" ? 1 : 0)),
  ];
  const paired = (result) => [
    ...metrics.map((metric) => `${metric}_difference`).map((key) => bounded(result[key], [result[`${key}_low`], result[`${key}_high`]])),
    count(result.n),
  ];
  const compared = `Paired differences: ${differences.length === 1 ? differences[0].name : "each"}, less ${evaluations[0].name}`;
  return [
    table(["EM", "F1", "n", "Failed", "Turns", "Peak context"], evaluations, own),
    make("p.note", "In percent, with 95% bootstrap intervals. The scores leave out questions that failed through a server's fault."),
    differences.length > 0 && [make("h3", compared), table(["EM", "F1", "Pairs"], differences, paired)],
  ];
}

function failures(evaluations) {
  const rows = evaluations.flatMap(({ name, results }) =>
    results.filter(([dataset]) => dataset !== "mean").map(([dataset, own]) => ({
      ...own, dataset, label: [results.length > 1 && dataset, evaluations.length > 1 && name].filter(Boolean).map(short).join(": ") || short(dataset),
    })),
  );
  rows.sort((a, b) => a.dataset.localeCompare(b.dataset));
  const bars = Object.entries(CAUSES).flatMap(([cause, [name, color]]) => {
    const counts = rows.map((own) => own.diagnosis[cause]);
    const x = counts.map((wrong, row) => (100 * wrong) / (rows[row].scored || 1));
    const hover = { customdata: counts, hovertemplate: "%{customdata} questions" };
    return counts.some(Boolean) ? [{ type: "bar", orientation: "h", name, x, y: [...rows.keys()], marker: { color }, ...hover }] : [];
  });
  const labels = rows.map(({ label }) => `${plain(label)} `);
  const yaxis = { tickvals: [...rows.keys()], ticktext: labels, autorange: "reversed", showgrid: false };
  const height = Math.max(230, 130 + 24 * rows.length);
  const lengths = evaluations.map(({ name, context_by_turn: y }) => ({ name: plain(name), y, x: y.map((_, turn) => turn + 1), mode: "lines+markers" }));
  const longest = Math.max(...lengths.map(({ y }) => y.length));
  return [
    make(
      "div.charts",
      bars.length ? chart("Causes of failure, in percent of questions", bars, { barmode: "stack", showlegend: true, yaxis, height }) : make("p", rows.some(({ scored }) => scored) ? "No answer was wrong." : "No answer was scored."),
      chart("Mean context length by turn, in tokens", lengths, { xaxis: { dtick: Math.ceil(longest / 10) || 1 }, height }),
    ),
    make("p.note", "Causes come from matching the golden answers and supporting titles as strings, so read some before you rely on them. A turn that answers holds no new passages."),
  ];
}

function browser(evaluations) {
  const all = evaluations.flatMap(({ name, trajectories }) => trajectories.map((own) => ({ ...own, evaluation: name })));
  all.sort((a, b) => a.dataset.localeCompare(b.dataset) || a.row - b.row);
  for (const own of all) {
    const found = own.events.flatMap(({ text, passages }) => [text, ...passages.flatMap(({ title, text }) => [title, text])]);
    own.searched = [own.id, own.question, own.prediction, ...own.golden_answers, ...found].join("\n").toLowerCase();
  }
  const outcome = (key) => CAUSES[key]?.[0] ?? key;
  const filters = ["outcome", "evaluation", "dataset"].map((key) => {
    const values = [...new Set(all.map((own) => own[key]))];
    const entries = values.map((value) => [value, key === "outcome" ? outcome(value) : value]);
    return [key, Object.assign(menu(key, [["", `every ${key}`], ...entries], () => show()), { hidden: values.length < 2 })];
  });
  const search = make("input", { type: "search", placeholder: "Search questions, passages and memories", ariaLabel: "Search", oninput: () => show() });
  const [status, list] = [make("p.note", { role: "status" }), make("div")];
  const more = make("button", { onclick: () => show(list.children.length) }, "Show more");

  function entry(own) {
    const tone = own.outcome === "right" ? ".good" : own.outcome in CAUSES ? ".bad" : "";
    const facts = ` · answered ${own.prediction || "nothing"} · golden: ${own.golden_answers.slice(0, 3).join(" | ") || "none"} · ${own.evaluation}, ${own.dataset}`;
    const details = make("details.trajectory", make("summary", own.question, make("span.note", make(`b${tone}`, outcome(own.outcome)), facts)));
    details.addEventListener("toggle", () => details.append(...own.events.map(showEvent)), { once: true });
    return details;
  }
  function show(from = 0) {
    const wanted = search.value.trim().toLowerCase();
    const found = all.filter((own) => own.searched.includes(wanted) && filters.every(([key, { value }]) => !value || own[key] === value));
    if (!from) list.replaceChildren();
    list.append(...found.slice(from, from + PAGE_SIZE).map(entry));
    status.textContent = `${count(found.length)} of ${count(all.length)} trajectories match.`;
    more.hidden = list.children.length >= found.length;
  }
  show();
  const total = evaluations.reduce((sum, own) => sum + own.answered, 0);
  const sampled = `These trajectories and the context lengths are a random sample: ${count(all.length)} of ${count(total)}. Scores and causes count them all.`;
  return [total > all.length && make("p.note", sampled), make("div.controls", search, filters.map(([, select]) => select)), status, list, make("p", more)];
}

const { runs, evaluations } = data;
const section = (title, ...parts) => main.append(make("section", make("h2", title), parts));
main.append(...evaluations.map(({ name, about }) => make("p.note", `${name}: ${about}`)));
if (evaluations.length) section("Scores", scores(evaluations, data.differences), failures(evaluations));
if (runs.length) section("Training", curves(runs));
if (runs.some(({ groups }) => groups.length)) section("One group of rollouts", oneGroup(runs));
if (evaluations.length) section("Trajectories", browser(evaluations));
await Promise.all(drawings.map((draw) => draw()));
main.dataset.ready = "";
