// The report's charts, and the labels and colours that tell its folders apart.
const COLOURS = ["#1f62c4", "#e07b00", "#17693a", "#a8261d", "#7a4fb5", "#0f9fb0", "#d356a6", "#7d5a2b", "#8c9b16", "#3c4452"];
const LABEL_LENGTH = 22;
const drawings = [];

const colour = (place) => COLOURS[place] ?? `hsl(${Math.round((place * 137.5) % 360)}, 65%, ${35 + 12 * (place % 3)}%)`;
const plain = (text) => text.replace(/[&<>%]/g, (sign) => `&#${sign.charCodeAt(0)};`); // Plotly reads tags in labels.
const wrapped = (text) => (text.match(new RegExp(`.{1,${LABEL_LENGTH}}(?:$|(?<=[ _/-]))|.{${LABEL_LENGTH}}`, "gsu")) ?? []).map(plain).join("<br>");

// Long names lose the start and the end that they all share, but not the word in which they differ.
function distinguished(names) {
  if (names.length < 2 || names.every((name) => name.length <= LABEL_LENGTH)) return names;
  const withoutStart = (lists) => {
    let shared = 0;
    while (lists.every((own) => shared < own.length && own[shared] === lists[0][shared])) shared++;
    const boundary = lists[0].slice(0, shared).findLastIndex((sign) => /[ _/,-]/.test(sign)) + 1;
    const cut = shared - boundary > 12 ? shared - 4 : boundary;
    return lists.map((own) => (cut > 2 && lists.every(({ length }) => length > cut) ? ["…", ...own.slice(cut)] : own).toReversed());
  };
  return withoutStart(withoutStart(names.map((name) => [...name]))).map((own) => own.join(""));
}

function chart(title, traces, { xaxis, yaxis, height = 230, ...layout } = {}) {
  if (!traces.length) return null;
  const canvas = make("div.chart", { role: "img", ariaLabel: title });
  canvas.style.height = `${height + 10 * Math.max(traces.length - 2, 0)}px`; // For the legend.
  const axis = { automargin: true, fixedrange: true, gridcolor: "#edf0f4", zeroline: false };
  const usual = {
    colorway: traces.map((_, place) => colour(place)),
    font: { family: "system-ui, sans-serif", size: 12 },
    margin: { l: 36, r: 8, t: 6, b: 24 },
    legend: { orientation: "h", x: 0, xref: "container", y: 1, yanchor: "bottom", traceorder: "normal" },
    xaxis: { ...axis, ...xaxis },
    yaxis: { ...axis, rangemode: "tozero", ...yaxis },
  };
  drawings.push(() => Plotly.newPlot(canvas, traces, { ...usual, ...layout }, { displayModeBar: false, responsive: true }));
  const filename = title.toLowerCase().replace(/[^\p{L}\p{N}]+/gu, "-");
  const save = () => Plotly.downloadImage(canvas, { format: "svg", filename, width: 640, height: Math.max(360, canvas.clientHeight) });
  return make("div", make("div.heading", make("h3", title), make("button.quiet", { onclick: save }, "Save as SVG")), canvas);
}

// One run's related measures share a chart. Several runs get a chart for each measure, and keep one colour in all.
function curves(runs) {
  const labels = distinguished(runs.map(({ name }) => name));
  const line = (run, [key, , source = "metrics"], name, more) => {
    const { step: x, [key]: y } = run[source];
    const mode = x?.length < 15 ? "lines+markers" : "lines";
    return y?.some((value) => value != null) ? [{ x, y, name: wrapped(name), mode, line: { width: 1.6 }, ...more }] : [];
  };
  const steps = Math.max(...runs.map(({ metrics }) => metrics.step?.at(-1) ?? 0));
  const xaxis = steps < 6 ? { dtick: 1 } : {};
  const charts = (title, measures, more) =>
    runs.length === 1
      ? chart(title, measures.flatMap((own) => line(runs[0], own, own[1], more)), { xaxis, showlegend: measures.some(([, label]) => label) })
      : measures.map((own) => {
          const traces = runs.flatMap((run, place) => line(run, own, labels[place], { line: { width: 1.6, color: colour(place) } }));
          return chart(own[1] ? `${title}: ${own[1]}` : title, traces, { xaxis, showlegend: true });
        });
  const names = [...new Set(runs.flatMap(({ metrics }) => Object.keys(metrics)))];
  const under = (prefix) => names.filter((name) => name.startsWith(prefix)).map((name) => [name, name.slice(prefix.length)]);
  const alone = (title, key) => charts(title, [[key, ""]]);
  return make(
    "div.charts",
    alone("Reward by step", "reward"),
    charts("Parts of the reward", under("reward/")),
    charts("Exact match", [["em", "rollouts"], ["em", "validation", "validation"]]),
    alone("Turns", "turns"),
    charts("Mean lengths, in tokens", ["context", "sampled", "memory"].map((name) => [`${name}_tokens`, name])),
    charts("Seconds by phase", ["rollout", "learn", "sync", "save"].map((name) => [`time_${name}`, name]), { stackgroup: "time", mode: "none" }),
    !runs.some(({ metrics }) => metrics.reward?.some((value) => value != null)) && alone("Loss by step", "loss"),
    charts("Shares that teach little", ["tied_groups", "format_failures"].map((name) => [name, words(name)])),
    under("objective/").map(([key, name]) => alone(`Objective: ${name}`, key)),
  );
}
