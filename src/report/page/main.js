// Puts the page together.

function outcome(run) {
  const text = run.end_reason.replaceAll("_", " ") || "unfinished";
  const resumed = run.resumedAt.length > 0 && html("span", { class: "muted" }, `, resumed ${run.resumedAt.length}×`);
  return html("span", { class: run.end_reason === "error" ? "failed" : "" }, text, resumed);
}

// The figures by which runs are judged, each with the sign of a gain.
const FINAL_FIGURES = [["loss", -1], ["mse", -1], ["accuracy", 1], ["reward_accuracy", 1], ["reward", 1]];

// A column of the runs' last values of a figure. With `gain`, the best stands out.
function figureColumn(runs, heading, figure, fieldsOf, gain = 0) {
  const valueOf = (run) => fieldsOf(run)?.get(figure)?.last;
  const values = runs.map(valueOf).filter(Number.isFinite);
  const best = values.length > 1 && gain !== 0 ? gain * Math.max(...values.map((value) => gain * value)) : null;
  const format = FIGURES.get(figure)?.format ?? plain;
  const cell = (value) => Number.isFinite(value) && html("span", { class: value === best ? "best" : "" }, format(value));
  return [heading, (run) => cell(valueOf(run))];
}

function finalColumns(runs) {
  const sets = [...new Set(runs.flatMap((run) => [...run.evaluation.keys()]))];
  const evaluation = sets.flatMap((set) => FINAL_FIGURES.map(([figure, gain]) => {
    const name = figure.replace("_", " ");
    const heading = set ? `${name[0].toUpperCase()}${name.slice(1)} on ${set}` : `Evaluation ${name}`;
    return figureColumn(runs, heading, figure, (run) => run.evaluation.get(set), gain);
  }));
  const training = ["loss", "reward"].map((figure) => figureColumn(runs, `Last ${figure}`, figure, (run) => run.training));
  return [...evaluation, ...training];
}

// Each run has the same list: the keys in which any differ.
function settingColumns(runs) {
  const cell = ({ value }) => value && html("span", { class: "setting", title: value }, value);
  return runs[0].settings.map(({ name }, index) => [name, (run) => cell(run.settings[index])]);
}

function runsTable(view) {
  const launch = (run) => run.launches.at(-1) ?? {};
  const written = (value, digits) => (Number.isFinite(value) ? plain(value, digits) : null);
  const last = (fields, name, digits) => written(fields?.get(name)?.last, digits);
  const mean = (series) => written(series?.sum / series?.count, 3);

  const toggle = (run) => {
    const onchange = ({ target }) => {
      view.hiddenRuns[target.checked ? "delete" : "add"](run);
      view.change({});
    };
    return html("label", { style: run.style }, keyed(html("input", { type: "checkbox", checked: "", onchange }), run.name));
  };
  const hardware = ({ world_size, device, precision }) => device && `${world_size ?? 1} × ${device}, ${precision}`;

  const columns = [
    ["Run", toggle],
    ...settingColumns(view.runs),
    ...finalColumns(view.runs),
    ["State", outcome],
    ["Steps", (run) => [run.last_step, launch(run).total_steps].filter(Number.isFinite).map(whole).join(" / ")],
    ["Parameters", (run) => written(launch(run).parameters, 3)],
    ["Ranks", (run) => hardware(launch(run))],
    ["Tokens", (run) => last(run.training, "tokens", 3)],
    ["Tokens/s", (run) => mean(run.training.get("tokens_per_s"))],
    ["Samples/s", (run) => mean(run.training.get("samples_per_s"))],
  ].filter(([, cell]) => view.runs.some(cell));
  const rows = view.runs.map((run) => columns.map(([, cell]) => cell(run) || NO_VALUE));
  return html("section", { class: "card scrolls" }, table(columns.map(([heading]) => heading), rows));
}

function pageHeader(view, title) {
  const setTheme = (theme) => document.documentElement.classList.toggle("dark", theme === "dark");
  const theme = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  setTheme(theme);
  const plotted = view.runs.filter((run) => run.training.size + run.evaluation.size > 0);
  const axes = ["step", ...COUNTS.filter((name) => plotted.every((run) => run.hasCount(name)))];
  return html("header", {}, html("h1", {}, title),
    choice(axes, view.axis, (axis) => view.change({ axis, zoom: null })),
    choice(["light", "dark"], theme, setTheme));
}

function showReport() {
  const runs = JSON.parse(document.getElementById("runs").textContent).map((data, index) => new Run(data, index));
  const view = new View(runs);
  const charts = curveCharts(runs);
  const cardsOf = (list) => list.map((chart) => new Chart(view, chart).card);
  const section = (heading, cards, kind = "") =>
    cards.length > 0 && [html("h2", {}, heading), html("div", { class: `cards ${kind}` }, cards)];
  const title = runs.length === 1 ? runs[0].name : `${runs.length} runs`;
  const help = "Drag across a chart to zoom, and double-click to go back. A band spans the lowest and highest values " +
    "around their mean. Dotted uprights show where a run resumed, and ticks on the floor where a value is null.";

  document.title = `${title} · training report`;
  fill(document.body, {}, [
    pageHeader(view, title),
    runsTable(view),
    section("Progress", cardsOf(charts.lead), "lead"),
    section("Evaluation", cardsOf(charts.evaluation)),
    section("Training", cardsOf(charts.training)),
    section("Samples", runs.filter((run) => run.samples.length > 0).map(sampleCard), "lead"),
    section("Rollouts", runs.filter((run) => run.rollouts.length > 0).map(rolloutCard), "lead"),
    section("Speed", cardsOf(charts.speed)),
    section("Spans", runs.filter((run) => run.spans.size > 0).flatMap((run) => spanCards(view, run)), "lead"),
    html("footer", { class: "muted" }, view.charts.length > 0 ? help : "No step has been recorded yet."),
    view.readout,
  ]);
}

showReport();
